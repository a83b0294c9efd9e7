"""One kernel for all that lies between a layer's projection and its attention over a paged cache."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics.ptx import when
from ..core.tensors import Tensors, offset
from ..core.variant import Variant, function
from .rotary import turned
from .store_heads import HeadWriter, StoreProblem, emit_for_gpu

_HALF_RUN, _WHOLE_HALVES = 8, (16, 32, 64, 128)


@dataclass(frozen=True)
class AppendProblem:
    """It stores q in "data", and appends k and v to "k_pages" and "v_pages".

    "slots" has each token's place, as its page times `page_tokens`, plus its place in the page. A token whose
    place is outside the pool is not written. With `rotated` columns, q and k first get the rotary embedding
    that `RotaryProblem` describes. The free sizes are the tokens, the rows of its tables, and the pages.
    """

    q: StoreProblem
    k: StoreProblem
    v: StoreProblem
    page_tokens: int
    rotated: int = 0
    table_dtype: str | None = None


class _Appender(HeadWriter):
    def __init__(self, whole: AppendProblem, name: str, tensors: Tensors, on_gpu: bool) -> None:
        names = name, "data" if name == "q" else f"{name}_pages"
        super().__init__(getattr(whole, name), tensors, on_gpu, names)
        self.page_tokens = 0 if name == "q" else whole.page_tokens
        self.half = 0 if name == "v" else whole.rotated // 2
        # A lane that holds the same columns of both halves needs no second read to turn them.
        self.holds_both = 2 * self.half == self.problem.width and self.half in _WHOLE_HALVES

    @property
    def run(self) -> int:
        return _HALF_RUN if self.holds_both else math.gcd(super().run, self.half)

    @property
    def lanes(self) -> int:
        return self.half // self.run if self.holds_both else super().lanes

    def _angles(self, row: ir.Expr, column: ir.Expr, count: int) -> list[list[ir.Expr]]:
        """The cosines and the sines of some columns' angles."""
        start = offset(T.truncmod(row // self.problem.heads, self.tensors.sizes[1]), 2 * self.half, column)
        return [self.neighbours(self.tensors[name], start, count) for name in ("cos", "sin")]

    def read_runs(self, row: ir.Expr, columns: Sequence[ir.Expr]) -> list[list[ir.Expr]]:
        if not self.holds_both:
            return super().read_runs(row, columns)
        run, plain = self.run, super().read
        low, high = ((plain(row, at, run), *self._angles(row, at, run)) for at in columns)
        values = turned(*map(operator.add, low, high))
        return [values[:run], values[run:]]

    def read(self, row: ir.Expr, column: ir.Expr, count: int) -> list[ir.Expr]:
        own, half = super().read(row, column, count), self.half
        if not half:
            return own
        at = self.let(T.min(column, 2 * half - count))
        others = super().read(row, T.Select(at < half, at + half, at - half), count)
        cos, sin = self._angles(row, at, count)
        sign = self.let(T.Select(at < half, T.float32(-1), T.float32(1)))
        return [
            T.Select(column < 2 * half, x * c + other * sign * s, x)
            for x, other, c, s in zip(own, others, cos, sin, strict=True)
        ]

    def destination(self, row: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        if not (tokens := self.page_tokens):
            return row, tirx.const(True)
        heads = self.problem.heads
        slot = self.let(self.load(self.tensors["slots"], row // heads))
        exists = T.And(slot >= 0, slot // tokens < self.tensors.sizes[2])
        return (slot // tokens * heads + row % heads) * tokens + slot % tokens, exists


def cpu_variant(problem: AppendProblem) -> Variant:
    def emit(tensors: Tensors) -> None:
        writers = [_Appender(problem, name, tensors, on_gpu=False) for name in "qkv"]
        with T.parallel(writers[0].rows) as row:
            for writer in writers:  # k and v have no more heads than q
                with when(row < writer.rows):
                    writer.write_on_cpu(row)

    return Variant(
        "cpu_append_heads", "scalar", lambda tensors: function(lambda: emit(tensors)), "cpu_append_heads"
    )


def gpu_variant(problem: AppendProblem, dependent_launch: bool) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        writers = [_Appender(problem, name, tensors, on_gpu=True) for name in "qkv"]
        return function(lambda: emit_for_gpu(writers, dependent_launch))

    return Variant(
        "cuda_append_heads", "shfl.bfly", build, "cuda_append_heads", dependent_launch=dependent_launch
    )
