"""The linear layer, as an operator and as the GEMM that computes it."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from tvm import ir, tirx
from tvm.target import Target

from ..intrinsics.mma import CHUNK_BYTES
from ..lowering.paths import Path
from ..lowering.targets import is_cuda
from ..numerics.formats import BUILT_IN, E8M0, Format
from ..numerics.scaling import Encoding
from ..schedules.core.epilogue import Element, Epilogue, Load
from ..schedules.core.formula import Formula, Source, Step
from ..schedules.core.matrix import Matrix, ScaleGrid
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import FLOAT_DTYPES, Tensors, item_bytes
from ..schedules.core.variant import Variant
from ..schedules.core.windows import PixelScales
from ..schedules.gemm import selection
from ..schedules.gemm.problem import Accumulate, Gemm
from .graph_operator import GraphOperator
from .operands import (
    HeldAs,
    float_dtype,
    formats_of,
    held_key,
    out_dtype_in,
    source_operands,
    static_columns,
    tensor_operands,
)


@dataclasses.dataclass(frozen=True)
class Linear(GraphOperator):
    """out = epilogue(x @ w.T + bias). A gated epilogue gives half as many columns."""

    name = "linear"
    arities: ClassVar[tuple[int, ...]] = 5, 4, 3

    n: int
    k: int
    x: HeldAs
    w: HeldAs
    bias_dtype: str | None
    out_dtype: str
    accumulate: Accumulate = "float32"
    cast: Path | None = None
    epilogue: Formula | None = None

    def __str__(self) -> str:
        after = f", then {self.epilogue}{' of its halves' * self.is_gated}" if self.epilogue else ""
        return f"linear N={self.n} K={self.k}, {self.x} x {self.w}{after}"

    @property
    def title(self) -> str:
        details = [
            f"to {self.out_dtype}",
            self.bias_dtype and f"{self.bias_dtype} bias",
            "fast accumulation" if self.accumulate == "fast" else "",
            self.cast and f"{self.cast} path",
        ]
        return ", ".join([str(self), *filter(None, details)])

    @property
    def key(self) -> str:
        return make_key(
            "linear",
            n=self.n,
            k=self.k,
            x=held_key(self.x),
            w=held_key(self.w),
            out=self.out_dtype,
            bias=self.bias_dtype,
            epilogue=self.epilogue and self.epilogue.key,
            fast=self.accumulate == "fast",
            cast=self.cast,
            gated=self.is_gated,
        )

    @property
    def is_gated(self) -> bool:
        return bool(self.epilogue and self.epilogue.is_gated)

    @property
    def encodings(self) -> dict[str, Encoding]:
        return {name: each for name, each in (("x", self.x), ("w", self.w)) if isinstance(each, Encoding)}

    @property
    def formats(self) -> Mapping[str, Format]:
        return formats_of(self.encodings)

    def operands(self, m: Any) -> dict[str, Operand]:
        operands = tensor_operands("x", self.x, (m, self.k)) | tensor_operands("w", self.w, (self.n, self.k))
        if self.bias_dtype:
            operands["bias"] = Operand((self.n,), self.bias_dtype)
        out = Operand((m, self.n // 2 if self.is_gated else self.n), self.out_dtype)
        return operands | source_operands(self.epilogue, m) | {"out": out}

    def has_output(self, tensors: Tensors) -> ir.Expr:
        return super().has_output(tensors) if self.n else tirx.const(False)

    @property
    def headroom(self) -> float:
        """A power of two that the codes are divided by.

        They are summed before they are scaled, and a large activation would otherwise overflow.
        """
        w = self.encodings.get("w")
        if (
            self.x not in ("bfloat16", "float32")
            or not w
            or not w.multiplies_unscaled
            or w.scale_format == E8M0
        ):
            return 1
        return 2.0 ** max(
            0, math.ceil(math.log2(w.format.max * (w.scale_format.max if w.scale_format else 1)))
        )

    def input_matrix(self, columns: int) -> Matrix:
        return dataclasses.replace(_matrix("x", self.x, columns), factor=1 / self.headroom)

    @property
    def a(self) -> Matrix:
        return self.input_matrix(self.k)

    @property
    def gemm(self) -> Gemm:
        a, b = self.a, _matrix("w", self.w, self.k)
        options: dict[str, Any] = {"accumulate": self.accumulate, "cast": self.cast, "dependent_launch": True}
        return Gemm(a, b, self.n, self.k, _epilogue(self), is_gated=self.is_gated, **options)

    @property
    def rows_of_a_batch(self) -> int:
        """The rows from one batch to the next in w, its scales and the bias."""
        return 0

    def variants(self, target: Target) -> list[Variant]:
        return selection.variants(self.gemm, target)

    def candidates(self, target: Target) -> list[Variant]:
        return selection.candidates(self.gemm, target)

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        """The arguments are x, its scales if it is quantized, w as (N, K), and its scales."""
        w_as, out_dtype = Encoding.from_json(attributes["w"]), out_dtype_in(attributes)
        x, w = arguments[0], arguments[-len(w_as.parts)]
        n = w.shape[0] if w.shape and isinstance(w.shape[0], int) else 0
        held_as = Encoding.from_json(attributes["x"]) if attributes["x"] else float_dtype(x)
        return cls(n, static_columns(x), held_as, w_as, None, out_dtype)

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [Operand((*arguments[0].shape[:-1], self.n), self.out_dtype)]

    def with_cast(self, cast: Path | None) -> Self:
        return dataclasses.replace(self, cast=cast)

    def with_bias(self, bias: Operand) -> Self | None:
        fits = bias.dtype in FLOAT_DTYPES and len(bias.shape) == 1 and isinstance(bias.shape[0], int)
        return dataclasses.replace(self, bias_dtype=bias.dtype) if fits and bias.shape[0] == self.n else None

    def with_epilogue(self, formula: Formula, target: Target) -> Self | None:
        """A CPU's kernels finish one element at a time, which is slower than a loop of its own."""
        fused = dataclasses.replace(self, epilogue=formula, out_dtype=formula.steps[-1].dtype)
        if not is_cuda(target) or fused.out_dtype not in FLOAT_DTYPES:
            return None
        return None if fused.is_gated and selection.without_wgmma(fused.gemm, target) else fused


def _matrix(name: str, held_as: HeldAs, k: int) -> Matrix:
    if isinstance(held_as, str):
        return Matrix(name, BUILT_IN.get(held_as), (k, 1), math.gcd(CHUNK_BYTES, k * item_bytes(held_as)))
    scales = None if held_as.scales_the_sum else ScaleGrid(f"{name}_scale", held_as, k)
    (columns,) = held_as.data_shape(k)
    alignment = math.gcd(CHUNK_BYTES, columns * item_bytes(held_as.format.storage))
    return Matrix(name, held_as.format, (columns, 1), alignment, scales, packed=held_as.packed)


def _scales(held_as: HeldAs, of_each_row: Load) -> list[Load]:
    """The load of an operand's scale that spans K, and so can wait for the whole sum, if it has one."""
    if isinstance(held_as, str) or not (held_as.scales_the_sum or held_as.has_tensor_scale):
        return []
    load = dataclasses.replace(of_each_row, name=of_each_row.name + held_as.parts[-1])
    is_by_row = held_as.block_format.is_joined if held_as.has_tensor_scale else held_as.block[0]
    return [load if is_by_row else dataclasses.replace(load, index=lambda *_: 0)]


def _by_column(op: Linear, name: str, start: int) -> Load:
    return Load(name, "column", lambda batch, _, column: batch * op.rows_of_a_batch + column + start)


def _auxiliary(source: Source) -> Load:
    def index(_: Any, row: Any, column: Any) -> ir.Expr:
        return source.index(row, column)

    by_row, by_column = not source.is_shared, source.width > 1
    if not (by_row or by_column):  # a scale, which is fetched once for a tile
        return Load(source.name, "row", index)
    return Load(source.name, "auxiliary", index, by_row, by_column, is_dense=by_row and by_column)


def _epilogue(op: Linear) -> Epilogue:
    starts = (0, op.n // 2) if op.is_gated else (0,)
    of_x = _scales(op.x, Load("x", "row", lambda _, row, column: row))
    if isinstance(op.a.scales, PixelScales):  # which the sum has applied
        of_x = [each for each in of_x if each.name != op.a.scales.name]
    of_w = {start: _scales(op.w, _by_column(op, "w", start)) for start in starts}
    biases = {start: [_by_column(op, "bias", start)] if op.bias_dtype else [] for start in starts}
    sources = {source: _auxiliary(source) for source in (op.epilogue.sources if op.epilogue else ())}
    formula, divisor = op.epilogue, None
    if formula and "out" in op.formats and (last := formula.steps[-1]).op == "divide":
        # The store divides many values by one reciprocal, which is several times as fast.
        divisor = sources[formula.steps[last.args[1]].source]  # type: ignore[index]
        formula = Formula((*formula.steps[:-1], Step("astype", args=last.args[:1])))

    def compute(element: Element) -> ir.Expr:
        def product(start: int) -> ir.Expr:
            total: Any = element.second_total if start else element.total
            for scale in of_x + of_w[start]:
                total = total * element.loaded[scale]
            total = total * op.headroom if op.headroom > 1 else total
            for bias in biases[start]:
                total = total + element.loaded[bias]
            return total

        if formula is None:
            return product(0)
        return formula.evaluate(product, lambda each: element.loaded[sources[each]], element.operations)

    loads = itertools.chain(of_x, *of_w.values(), *biases.values(), sources.values())
    return Epilogue(
        op.out_dtype,
        tuple(loads),
        compute,
        is_affine=not op.epilogue,
        stores_codes="out" in op.formats,
        divisor=divisor,
    )
