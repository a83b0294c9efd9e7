"""Few tokens and packed weights on x86: byte shuffles look each code up as the top half of a float32.

No code leaves its half of a vector, so the activations are put in the order in which the weights come out.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import x86
from ....intrinsics.ptx import assign, when
from ....lowering.lanes import constant, reinterpret
from ....numerics import codec
from ....numerics.exact import holds
from ....numerics.formats import BUILT_IN
from ...core.matrix import ScaleGrid, scale_value
from ...core.tensors import Tensors, ceil_div, offset, spaced
from ...core.variant import function
from ...core.vectors import Vectors, prefetch, scratch, variable
from ..problem import Gemm
from .dots import Dots

_STEP, _RUN = 32, 16  # the codes in one load, and the fewest that share a scale
_LANES, _LINE_CODES = 8, 128


def takes(gemm: Gemm, vectors: Vectors) -> bool:
    b = gemm.b
    has_runs = not isinstance(b.scales, ScaleGrid) or b.scales.span % _RUN == 0
    return b.packed and vectors.name.startswith("AVX") and has_runs and holds(BUILT_IN["bfloat16"], b.format)


def _column(place: ir.Expr) -> ir.Expr:
    """The column of a step whose weight comes out at this place."""
    run, half, lane = place // _RUN, place // _LANES % 2, place % _LANES
    return run * _RUN + lane % 4 * 4 + half * 2 + lane // 4


class _Kernel:
    def __init__(self, gemm: Gemm, vectors: Vectors, config: Dots, tensors: Tensors) -> None:
        self.gemm, self.config, self.tensors, self.vectors = (
            gemm,
            config,
            tensors,
            replace(vectors, lanes=_LANES),
        )
        self.steps, self.grid = (
            gemm.k // _STEP,
            gemm.b.scales if isinstance(gemm.b.scales, ScaleGrid) else None,
        )
        self.across = self.grid.encoding.grid(1, gemm.k)[1] if self.grid else 0

    def _tables(self) -> list[ir.Expr]:
        """The low and the high byte of each code's bfloat16."""
        fmt = self.gemm.b.format
        assert fmt
        values, count = np.full(16, np.nan, np.float32), len(fmt.values) or 16
        values[:count] = codec.decode(np.arange(count), fmt)
        both = values.view(np.uint8).reshape(16, 4)[:, 2:].T.tolist()
        return [variable(tirx.Shuffle([T.uint8(x) for x in 2 * table], list(range(32)))) for table in both]

    def _widen_scales(self, into: ir.Var, start: int, row: ir.Expr) -> None:
        assert self.grid
        grid, first = self.grid, self.grid.index(self.gemm.b.first_row + row, 0)
        whole = self.across // (2 * _LANES) * 2 * _LANES
        for lanes, begin, end in ((2 * _LANES, 0, whole), (1, whole, self.across)):
            with T.serial((end - begin) // lanes) as nth:
                at = offset(nth, lanes, begin)
                values = scale_value(self.tensors[grid.name][spaced(first + at, lanes)], grid.encoding)
                T.buffer_store(into, values, [spaced(start + at, lanes)])

    def _weights(self, row: ir.Expr, step: ir.Expr) -> Iterator[ir.Expr]:
        """The vectors of a step, in the order of `_column`."""
        b = self.gemm.b
        packed = T.reinterpret(
            "uint32x4", self.tensors[b.name][spaced(b.index(0, row, step * _STEP), _STEP // 2)]
        )
        # One half of the vector gets the even columns, and the other the odd ones.
        twice, shifts = (
            tirx.Shuffle([variable(packed)] * 2, [*range(4)] * 2),
            [T.uint32(i // 4 * 4) for i in range(_LANES)],
        )
        codes = twice >> tirx.Shuffle(shifts, list(range(_LANES))) & constant(0x0F0F0F0F, "uint32", twice)
        codes = variable(T.reinterpret("uint8x32", codes))
        low, high = (variable(x86.look_up(table, codes)) for table in self.tables)
        for run in (0, 1):
            order = [half + 8 * run + i // 2 + i % 2 * 32 for half in (0, 16) for i in range(16)]
            words = variable(T.reinterpret(f"uint32x{_LANES}", tirx.Shuffle([low, high], order)))
            for bits in (
                words << constant(16, "uint32", words),
                words & constant(0xFFFF0000, "uint32", words),
            ):
                yield variable(reinterpret("float32", bits))

    def _add_step(
        self, sums: ir.Var, x: ir.Var, scales: ir.Var, tile: tuple[list, list], step: ir.Expr
    ) -> None:
        (tokens, rows), k, span = tile, self.gemm.k, self.grid.span if self.grid else _STEP
        shared = math.gcd(span, _STEP)  # so many products are summed before they are scaled
        for j, row in enumerate(rows):
            weights = list(self._weights(row, step))
            for (i, token), start in itertools.product(enumerate(tokens), range(0, _STEP, shared)):
                first, *others = (
                    x[self.vectors.at(offset(token, k, step * _STEP + at))] * weights[at // _LANES]
                    for at in range(start, start + shared, _LANES)
                )
                if self.grid:
                    scale = self.vectors.splat(scales[j * self.across + (step * _STEP + start) // span])
                    total = sum(others, start=first) * scale + sums[i, j]
                else:
                    total = sum(others, start=first + sums[i, j])
                T.buffer_store(sums, total, [i, j])

    def emit(self) -> None:
        gemm, tensors, config, m, n, k = (
            self.gemm,
            self.tensors,
            self.config,
            self.tensors.m,
            self.gemm.n,
            self.gemm.k,
        )
        x, whole = scratch(offset(m, k, 1)), self.steps * _STEP
        with T.serial(m) as i, T.serial(k) as at:
            column = T.Select(at < whole, at // _STEP * _STEP + _column(at % _STEP), at)
            assign(x[offset(i, k, at)], gemm.a.load(tensors, i, column))
        with T.parallel(ceil_div(n, config.rows)) as task:
            # Past an edge the last row or token is repeated, and its result dropped.
            rows = [T.min(task * config.rows + j, n - 1) for j in range(config.rows)]
            scales, totals = scratch(config.rows * self.across + 1), scratch(config.tokens * config.rows)
            self.tables = self._tables()
            for j, row in enumerate(rows if self.grid else ()):
                self._widen_scales(scales, j * self.across, row)
            with T.serial(ceil_div(m, config.tokens)) as group:
                tokens = [T.min(group * config.tokens + i, m - 1) for i in range(config.tokens)]
                sums = self.vectors.zeros(config.tokens, config.rows)
                with T.serial(self.steps) as step:
                    for start in range(0, config.rows * _STEP, _LINE_CODES):  # the next task's weights
                        ahead = offset(step, config.rows * _STEP, start)
                        prefetch(tensors[gemm.b.name], gemm.b.index(0, (task + 1) * config.rows, ahead))
                    self._add_step(sums, x, scales, (tokens, rows), step)
                for i, j in itertools.product(range(config.tokens), range(config.rows)):
                    assign(totals[i * config.rows + j], self.vectors.fold(operator.add, sums[i, j]))
                with T.serial(config.tokens) as i, T.serial(config.rows) as j:
                    self._finish(
                        totals[i * config.rows + j], x, group * config.tokens + i, task * config.rows + j
                    )

    def _finish(self, total: ir.Expr, x: ir.Var, token: ir.Expr, row: ir.Expr) -> None:
        gemm, tensors = self.gemm, self.tensors
        with when(tirx.all(token < tensors.m, row < gemm.n)):
            with T.serial(self.steps * _STEP, gemm.k) as k:
                assign(total, x[offset(token, gemm.k, k)] * gemm.b.load(tensors, row, k) + total)
            gemm.store(tensors, token, row, total)


def kernel_of(gemm: Gemm, vectors: Vectors, config: Dots, tensors: Tensors) -> tirx.PrimFunc:
    return function(_Kernel(gemm, vectors, config, tensors).emit)
