"""The softmax of a warpgroup's scores, tile by tile, in their own registers. A thread has two rows."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import floats, ptx
from ....intrinsics.floats import exp2
from ....intrinsics.layouts import accumulator_position
from ....intrinsics.ptx import assign, bind, emit, register, when
from ....numerics.formats import E4M3
from ..problem import NO_KEY_YET, AttentionProblem
from ..softmax import MINUS_INFINITY, NAN, across_quad, capped, in_base_2, tree
from .e4m3_powers import powers_of_2, scaled_exponent

# A row's `top` follows its largest logit only once that is this far above, so the sums are seldom rescaled.
_LAG = 8.0
# Each step's largest FP8 weight is 2 to this power, whatever other steps hold, so that small ones survive.
_FP8_TOP = 8.0
# Past this, float32 rounds a logit so coarsely that a weight could pass e4m3's largest.
_MOST_SHIFT = 2.0**21

Rows = Sequence[ir.Expr]  # a value for each of a thread's two rows


class Scores:
    """The scores of one tile. Each row's positive factor turns them into logits."""

    def __init__(self, problem: AttentionProblem, values: list[ir.Expr], factors: Rows) -> None:
        self._problem, self._values, self._factors = problem, values, [bind(each) for each in factors]
        self._rows = [[each for nth, each in enumerate(values) if nth // 2 % 2 == half] for half in (0, 1)]

    def scale_columns(self, address: ir.Expr) -> None:
        """Multiplies by a float32 for each key. At `address` in shared memory lie a lane's first four."""
        for first in range(0, len(self._values), 8):
            four = [register("float32") for _ in range(4)]
            emit("ld.shared.v4.f32", *four, address + T.uint32(8 * first))
            for nth, score in enumerate(self._values[first : first + 8]):
                assign(score, score * four[nth // 4 * 2 + nth % 2])

    def cap(self) -> None:
        if self._problem.softcap:
            for row, factor in zip(self._rows, self._factors, strict=True):
                for score in row:
                    assign(score, capped(score * factor, self._problem.largest_logit))
                assign(factor, T.float32(1))

    def add_bias(self, bias: ir.Var, starts: Sequence[ir.Expr], first_column: ir.Expr) -> None:
        """`starts` has the index of a lane's first, for each row or for both. Columns count from there."""
        loaded: dict[tuple[int, int], ir.Expr] = {}
        for nth, score in enumerate(self._values):
            half, column = nth // 2 % 2, accumulator_position(0, nth)[1]
            if (place := (half % len(starts), column)) not in loaded:
                value = register("float32", T.float32(0))
                with when(first_column <= column):
                    assign(value, floats.load(bias, starts[place[0]] + column)[0])
                loaded[place] = in_base_2(value)
            assign(score, floats.fused(score, self._factors[half], loaded[place]))
        for factor in self._factors:
            assign(factor, T.float32(1))

    def mask(self, is_seen: Callable[[int, ir.Expr], ir.Expr], bounds: Rows) -> None:
        """`is_seen` compares a column with its row's bound. Both count from the lane's first column."""
        bounds = [bind(each) for each in bounds]
        for nth, score in enumerate(self._values):
            column = accumulator_position(0, nth)[1]
            assign(score, T.Select(is_seen(column, bounds[nth // 2 % 2]), score, MINUS_INFINITY))

    def largest_logits(self) -> Rows:
        """Each row's largest logit among those that this lane holds."""
        return [
            bind(tree(T.max, row) * factor) for row, factor in zip(self._rows, self._factors, strict=True)
        ]

    def exponentiate(self, shifts: Rows) -> None:
        """Turns the scores into weights."""
        for nth, score in enumerate(self._values):
            assign(score, exp2(floats.fused(score, self._factors[nth // 2 % 2], shifts[nth // 2 % 2])))

    def totals(self) -> Rows:
        """Each row's sum of the weights that this lane holds."""
        return [tree(operator.add, row) for row in self._rows]

    def _fours(self) -> list[tuple[int, list[ir.Expr]]]:
        """The scores of each register of an FP8 wgmma's A, with their row."""
        return [
            (half, [self._values[first + 2 * half + at] for at in (0, 1, 4, 5)])
            for first in range(0, len(self._values), 8)
            for half in (0, 1)
        ]

    def packed(self, dtype: str) -> list[ir.Expr]:
        """The weights as the registers of wgmma's A."""
        if not dtype.startswith("float8"):
            return floats.pack(self._values, dtype)
        return floats.pack_fp8([each for _, four in self._fours() for each in four], dtype)

    def e4m3_weights(self, shifts: Rows) -> list[ir.Expr]:
        """Does `exponentiate` and `packed`, but the slow special-function unit takes only the second row."""
        shifts = [bind(T.Select(T.abs(each) < T.float32(_MOST_SHIFT), each, NAN)) for each in shifts]
        exponent, words = scaled_exponent(self._factors[0], shifts[0]), []
        for half, four in self._fours():
            if half:
                weights = [exp2(floats.fused(each, self._factors[1], shifts[1])) for each in four]
                words += floats.pack_fp8(weights, E4M3.name)
            else:
                words.append(powers_of_2([exponent(each) for each in four]))
        return words


class Step(NamedTuple):
    shifts: Rows  # a weight is 2^(logit + shift)
    rescales: Rows  # the factors of the sums so far
    shares: Rows  # the factors of this step's products


class OnlineSoftmax:
    """What a thread keeps from step to step: `total` is the sum of 2^(logit - top)."""

    def __init__(self, problem: AttentionProblem, in_fp8: bool) -> None:
        self._problem, self._in_fp8 = problem, in_fp8
        self.top = [register("float32", T.float32(NO_KEY_YET)) for _ in range(2)]
        self._total = [register("float32", T.float32(0)) for _ in range(2)]

    def step(self, largest_logits: Rows) -> Step:
        of_rows = [across_quad(each, T.max) for each in largest_logits]
        shifts, rescales, shares = [], [], []
        for own, top in zip(of_rows, self.top, strict=True):
            largest = bind(T.max(own, T.float32(NO_KEY_YET)))
            new_top = bind(T.Select(largest > top + T.float32(_LAG), largest, top))
            rescales.append(exp2(top - new_top))
            assign(top, new_top)
            shifts.append(bind(self._headroom(largest) - largest if self._in_fp8 else T.float32(0) - top))
            shares.append(exp2(T.float32(0) - shifts[-1] - top) if self._in_fp8 else T.float32(1))
        return Step(shifts, rescales, shares)

    def _headroom(self, largest: ir.Expr) -> ir.Expr:
        """The exponent of the largest weight.

        Beside a huge bias it is 0, or rounding could pass e4m3's largest value.
        """
        is_small = T.abs(largest) < T.float32(2**22) if self._problem.bias else True
        return T.Select(is_small, T.float32(_FP8_TOP), T.float32(0))

    def add(self, step: Step, totals: Rows) -> None:
        for total, rescale, share, more in zip(self._total, step.rescales, step.shares, totals, strict=True):
            assign(total, total * rescale + more * share)

    def has_negative_total(self) -> ir.Expr:
        return ptx.in_any_lane(self._total[0] + self._total[1] < T.float32(0))

    def total(self, half: int) -> ir.Expr:
        """NaN if the logits were too large for e4m3 weights. Those with a bias have been rounded already."""
        total, top = across_quad(self._total[half], operator.add), self.top[half]
        if not self._in_fp8 or self._problem.bias:
            return total
        return T.Select(T.Or(T.abs(top) < T.float32(_MOST_SHIFT), total == T.float32(0)), total, NAN)


def rescale(sums: Sequence[ir.Expr], factors: Rows) -> None:
    with when(ptx.in_any_lane(tirx.any(*(each != T.float32(1) for each in factors)))):
        for nth, value in enumerate(sums):
            assign(value, value * factors[nth // 2 % 2])
