"""The softmax of a warpgroup's scores, tile by tile, in their own registers. A thread has two rows."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import floats, ptx
from ....intrinsics.floats import exp2
from ....intrinsics.layouts import accumulator_position
from ....intrinsics.ptx import assign, bind, emit, register, when
from ..problem import NO_KEY_YET, AttentionProblem
from ..softmax import MINUS_INFINITY, across_quad, capped, tree

# A row's `top` follows its largest logit only once that is this far above, so the sums are seldom rescaled.
_LAG = 8.0
# Each tile's largest FP8 weight is 2 to this power, whatever other tiles hold, so that small ones survive.
_FP8_TOP = 8.0


class OnlineSoftmax:
    """`factors` turn each row's scores into logits, and must be positive."""

    def __init__(
        self, problem: AttentionProblem, scores: list[ir.Expr], factors: Sequence[ir.Expr], in_fp8: bool
    ) -> None:
        self._problem, self._scores, self._factors, self._in_fp8 = problem, scores, factors, in_fp8
        self._rows = [[each for nth, each in enumerate(scores) if nth // 2 % 2 == half] for half in (0, 1)]
        self.top = [register("float32", T.float32(NO_KEY_YET)) for _ in range(2)]
        self._total = [register("float32", T.float32(0)) for _ in range(2)]

    def scale_columns(self, address: ir.Expr) -> None:
        """Multiplies by a float32 for each key. At `address` in shared memory lie a lane's first four."""
        for first in range(0, len(self._scores), 8):
            four = [register("float32") for _ in range(4)]
            emit("ld.shared.v4.f32", *four, address + T.uint32(8 * first))
            for nth, score in enumerate(self._scores[first : first + 8]):
                assign(score, score * four[nth // 4 * 2 + nth % 2])

    def cap(self) -> None:
        if self._problem.softcap:
            for row, factor in zip(self._rows, self._factors, strict=True):
                for score in row:
                    assign(score, capped(score * factor, self._problem.largest_logit))

    def mask(self, visible: Sequence[tuple[Any, Any]], lane: ir.Expr) -> None:
        """`visible` has each row's first column that counts, and the one past its last."""
        bounds = [[bind(each - lane % 4 * 2) for each in row] for row in visible]
        for nth, score in enumerate(self._scores):
            (begin, end), column = bounds[nth // 2 % 2], accumulator_position(0, nth)[1]
            is_seen = tirx.all(begin <= column, end > column) if self._problem.is_causal else begin <= column
            assign(score, T.Select(is_seen, score, MINUS_INFINITY))

    def exponentiate(self) -> tuple[list[ir.Expr], list[ir.Expr]]:
        """Turns the scores into weights. Gives each row's factor for the sums so far, and for this tile's."""
        rescales, shares = [], []
        for row, factor, top, total in zip(self._rows, self._factors, self.top, self._total, strict=True):
            factor = T.float32(1) if self._problem.softcap else factor
            largest = bind(T.max(across_quad(tree(T.max, row), T.max) * factor, T.float32(NO_KEY_YET)))
            new_top = bind(T.Select(largest > top + T.float32(_LAG), largest, top))
            rescales.append(exp2(top - new_top))
            assign(top, new_top)
            shift = bind(T.float32(_FP8_TOP) - largest if self._in_fp8 else T.float32(0) - top)
            shares.append(exp2(T.float32(0) - shift - top) if self._in_fp8 else T.float32(1))
            for score in row:
                assign(score, exp2(floats.fused(score, factor, shift)))
            assign(total, total * rescales[-1] + tree(operator.add, row) * shares[-1])
        return rescales, shares

    def weights(self, dtype: str) -> Iterator[ir.Expr]:
        """As the registers of wgmma's A."""
        if not self._in_fp8:
            yield from floats.pack(self._scores, dtype)
            return
        for first in (start + half for start in range(0, len(self._scores), 8) for half in (0, 2)):
            word, pairs = register("uint32"), [register("uint16"), register("uint16")]
            for pair, at in zip(pairs, (first, first + 4), strict=True):
                emit("cvt.rn.satfinite.e4m3x2.f32", pair, self._scores[at + 1], self._scores[at])
            emit("mov.b32", word, *pairs)
            yield word

    def has_negative_total(self) -> ir.Expr:
        return ptx.in_any_lane(self._total[0] + self._total[1] < T.float32(0))

    def total(self, half: int) -> ir.Expr:
        return across_quad(self._total[half], operator.add)


def rescale(sums: Sequence[ir.Expr], factors: Sequence[ir.Expr]) -> None:
    with when(ptx.in_any_lane(tirx.any(*(each != T.float32(1) for each in factors)))):
        for nth, value in enumerate(sums):
            assign(value, value * factors[nth // 2 % 2])
