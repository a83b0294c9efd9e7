"""Linear layers of one shape, each for its own group of rows, as in a mixture of experts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from tvm.target import Target

from ..numerics.scaling import Encoding
from ..schedules.core.formula import Formula
from ..schedules.core.groups import MOST_GROUPS
from ..schedules.core.matrix import BatchAxis, Matrix, ScaleGrid
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.variant import Range
from ..schedules.gemm.problem import Gemm
from .linear import Linear
from .operands import float_dtype, out_dtype_in, static_columns, tensor_operands

_AVERAGE_ROWS = (0, 1), (1, 8), (8, 32), (32, 128), (128, 512)  # of a group, in each range that is tuned


@dataclasses.dataclass(frozen=True)
class GroupedLinear(Linear):
    """The rows of x up to ends[0] meet w[0], those from there up to ends[1] meet w[1], and so on.

    The rest of the output is zero. The scales of w are those of one matrix of all its rows.
    """

    name, arities = "grouped_linear", (6, 5, 4, 3)

    groups: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.groups <= MOST_GROUPS:
            raise ValueError(f"takes 1 to {MOST_GROUPS} groups, not {self.groups}")

    def __str__(self) -> str:
        return f"grouped {super().__str__()}, {self.groups} groups"

    @property
    def key(self) -> str:
        return make_key(f"grouped_{super().key}", groups=self.groups)

    def operands(self, m: Any) -> dict[str, Operand]:
        operands = tensor_operands("x", self.x, (m, self.k))
        operands |= tensor_operands("w", self.w, (self.groups, self.n, self.k))
        operands["ends"] = Operand((self.groups,), "int32")
        if self.bias_dtype:
            operands["bias"] = Operand((self.groups, self.n), self.bias_dtype)
        return operands | {"out": super().operands(m)["out"]}

    @property
    def gemm(self) -> Gemm:
        dense = super().gemm
        a = _with_grid(dense.a, row_alignment=1)
        b = _with_grid(dense.b, batch_rows=self.n, row_alignment=self.n)
        b = dataclasses.replace(b, batch=(BatchAxis(self.groups, self.n * b.strides[0]),))
        return dataclasses.replace(dense, a=a, b=b, groups=self.groups)

    @property
    def rows_of_a_batch(self) -> int:
        return self.n

    def tuning_ranges(self, target: Target) -> list[Sequence[Range]]:
        return [[(low * self.groups + 1, high * self.groups) for low, high in _AVERAGE_ROWS]]

    def sample_integers(self, name: str, points: Sequence[Sequence[int]]) -> np.ndarray:
        """Seeded ends for the most rows. Fewer rows fill fewer groups."""
        shares = np.full(self.groups, 1 / self.groups)
        return np.random.default_rng(0).multinomial(points[-1][0], shares).cumsum()

    @property
    def attributes(self) -> dict[str, str]:
        held = {name: each.to_json() for name, each in self.encodings.items()}
        return {"x": "", "w": "", **held, "out_dtype": self.out_dtype}

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        """The arguments are x, w and ends. The scales of a quantized one follow it."""
        x, w = arguments[0], arguments[2 if attributes["x"] else 1]
        if len(x.shape) != 2 or len(w.shape) != 3 or not all(isinstance(size, int) for size in w.shape):
            raise ValueError("needs x to be a matrix, and w to have a known shape (groups, N, K)")
        x_as, w_as = (
            Encoding.from_json(attributes[name]) if attributes[name] else float_dtype(operand)
            for name, operand in (("x", x), ("w", w))
        )
        return cls(
            w.shape[1], static_columns(x), x_as, w_as, None, out_dtype_in(attributes), groups=w.shape[0]
        )

    def with_bias(self, bias: Operand) -> None:
        return None

    def with_epilogue(self, formula: Formula, target: Target) -> Self | None:
        """Only a gate, which reads nothing but the product. The rows in no group still come out as zero."""
        is_a_gate = formula.is_gated and not formula.sources
        return super().with_epilogue(formula, target) if is_a_gate else None


def _with_grid(matrix: Matrix, **fields: Any) -> Matrix:
    if not isinstance(matrix.scales, ScaleGrid):
        return matrix
    return dataclasses.replace(matrix, scales=dataclasses.replace(matrix.scales, **fields))
