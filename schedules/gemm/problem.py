"""The one description of a GEMM, for a linear layer and for a user's matmul alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tvm import ir

from ...lowering.paths import Path
from ..core.epilogue import Epilogue, Load
from ..core.matrix import Matrix
from ..core.tensors import Tensors

Accumulate = Literal["float32", "fast"]


class Unquantized(NamedTuple):
    """The floats that an A of one row stands for."""

    name: str  # of their tensor
    scale_load: Load  # by which the epilogue gets the row's scale
    # From the bits of the row's largest magnitude. Without it, the scale is given in that load's tensor.
    find_scale: Callable[[ir.Expr], ir.Expr] | None


@dataclass(frozen=True, eq=False)
class Gemm:
    """out[batch, row, column] = epilogue(the sum over k of a[batch, row, k] * b[batch, column, k]).

    M is its operator's first free size.
    """

    a: Matrix
    b: Matrix
    n: int
    k: int
    epilogue: Epilogue
    batches: int | None = 1  # None is the operator's second free size
    accumulate: Accumulate = "float32"
    cast: Path | None = None
    # Whether a kernel may start while the one before it ends. The compiler could move a plain load
    # ahead of the wait for that kernel, so the epilogue must read nothing that it does not list.
    dependent_launch: bool = False
    # Whether the epilogue combines the sums of B's rows j and N / 2 + j. Only Hopper's kernels can.
    is_gated: bool = False
    unquantized_a: Unquantized | None = None  # where M is 1, for the one kernel that quantizes it too

    @property
    def parts_of_b(self) -> int:
        return 2 if self.is_gated else 1

    @property
    def out_columns(self) -> int:
        return self.n // self.parts_of_b

    @property
    def is_batched(self) -> bool:
        return self.batches != 1

    def batch_count(self, tensors: Tensors) -> Any:
        return tensors.sizes[1] if self.batches is None else self.batches
