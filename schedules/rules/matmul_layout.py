"""Lays a recognised matmul out as a `Gemm`: a batch, M, N and K."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tvm import ir

from ...intrinsics.mma import CHUNK_BYTES
from ...lowering.paths import Path
from ..core.matrix import BatchAxis, ComputedScales, Matrix
from ..core.tensors import Tensors, item_bytes
from ..gemm.problem import Gemm
from .matmul_pattern import Factor, matrices_in, span_of
from .sum_layout import SumLayout, size_of
from .sums import Sum, has


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _place(factor: Factor, axis: ir.Var) -> int:
    return next(place for place, index in enumerate(factor.axes) if index.same_as(axis))


def _stride(factor: Factor, axis: ir.Var) -> Any:
    return (
        size_of(list(factor.load.source.shape)[_place(factor, axis) + 1 :]) if has(factor.axes, axis) else 0
    )


class MatmulLayout(SumLayout):
    def __init__(self, found: Sum) -> None:
        (a, b), (*batch, column), rows = matrices_in(found), found.axes, list[ir.Var]()
        # Axes that are next to each other in a, and that b lacks, count as one.
        while batch and has(a.axes, batch[-1]) and not has(b.axes, batch[-1]):
            if rows and _place(a, batch[-1]) + 1 != _place(a, rows[0]):
                break
            rows.insert(0, batch.pop())
        super().__init__(
            found, (batch, rows, column), {"x": a.load.source, "w": b.load.source}, a.scales + b.scales
        )
        self._a, self._b, (self._k,) = a, b, found.reduced

    def _matrix(self, name: str, factor: Factor, own: Sequence[ir.Var]) -> Matrix:
        along, rows = _stride(factor, self._k), self._size(own)
        across = _stride(factor, own[-1]) if own else 0
        if _is_one(rows) and _is_one(along):  # a single row may have any stride, but TMA needs a whole line
            across = self.k
        # Every stride is a multiple of a line's length.
        line = self.k if _is_one(along) else rows if _is_one(across) and isinstance(rows, int) else 1
        alignment = math.gcd(CHUNK_BYTES, line * (item_bytes(factor.format.storage) if factor.format else 4))
        axes = [axis for axis in self.batch if not _is_one(self._size([axis]))]
        batch = tuple(BatchAxis(self._size([axis]), _stride(factor, axis)) for axis in axes)

        def scale(tensors: Tensors, batch: Any, row: Any, k: Any) -> ir.Expr:
            values = self._values(self.batch, batch) | self._values(own, row) | {self._k: k}
            return functools.reduce(
                operator.mul, (self._evaluate(each, tensors, values) for each in factor.scales)
            )

        span = math.gcd(*(span_of(each, self._k) for each in factor.scales))
        scales = ComputedScales(span, scale) if span else None
        return Matrix(name, factor.format, (across, along), alignment, scales, batch)

    def gemm(self, cast: Path | None) -> Gemm:
        a, b = self._matrix("x", self._a, self.rows), self._matrix("w", self._b, [self.column])
        batches = self.batches if isinstance(self.batches, int) else None
        return Gemm(a, b, self.n, self.k, self._epilogue(), batches, cast=cast)
