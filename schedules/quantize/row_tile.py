"""A thread's share of a row in registers, as vectors of neighbours, and a formula that is computed on it."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.ptx import WARP, assign, bind, emit, when
from ..core.formula import GPU_OPERATIONS, Formula, Source
from ..core.tensors import Tensors, offset

LANES = 8

Values = list[ir.Expr]  # one for each of the thread's elements, or one for them all


@dataclass(frozen=True)
class Team:
    """The whole warps that hold a row, or a segment of one."""

    threads: int
    vectors: int  # for each thread

    @property
    def span(self) -> int:
        return self.threads * self.vectors * LANES


def _rounded(values: Values, dtype: str) -> Values:
    if dtype == "float32":
        return values
    words = floats.pack(values * 2 if len(values) == 1 else values, dtype)
    return [value for word in words for value in floats.unpack(word, dtype)][: len(values)]


def largest_of(values: Values) -> ir.Expr:
    return functools.reduce(floats.maximum, (T.abs(value) for value in values))


class RowTile:
    """A team of more than one warp must have its block to itself."""

    def __init__(
        self, tensors: Tensors, k: int, team: Team, thread: ir.Expr, row: ir.Expr, segment: ir.Expr | int
    ) -> None:
        self.tensors, self.k, self.team, self.thread, self.row = tensors, k, team, thread, row
        step, first = team.threads * LANES, bind(segment * team.span + thread * LANES)
        self.columns = [first + nth * step for nth in range(team.vectors)]
        self._whole = (k % team.span or team.span) // step  # the vectors that no thread lacks

    def _inside(self, nth: int) -> ir.Expr:
        """Past the end of the row it repeats the last vector, which changes no maximum."""
        return self.columns[nth] if nth < self._whole else T.min(self.columns[nth], self.k - LANES)

    def vectors(self, values: Values) -> Iterator[tuple[ir.Expr, Values]]:
        """Gives each vector with its offset in a matrix. A loop over them runs only for those that exist."""
        for nth, column in enumerate(self.columns):
            with contextlib.nullcontext() if nth < self._whole else when(column < self.k):
                own = [values[(nth * LANES + lane) % len(values)] for lane in range(LANES)]
                yield offset(self.row, self.k, column), own

    def _load(self, source: Source, start: int) -> Values:
        buffer = self.tensors[source.name]
        if source.width == 1:
            return floats.load(buffer, source.index(self.row, 0))
        indices = (source.index(self.row, start + self._inside(nth)) for nth in range(self.team.vectors))
        return [value for index in indices for value in floats.load(buffer, index, LANES)]

    def prefetch_shared(self, formula: Formula) -> None:
        """Brings to L2 what all rows share, such as a norm's weights."""
        for step in formula.steps:
            if (source := step.source) and source.is_shared:
                for nth in range(self.team.vectors):
                    index = source.index(self.row, step.start + self._inside(nth))
                    emit("prefetch.global.L2", self.tensors[source.name].ptr_to([index]))

    def evaluate(self, formula: Formula) -> Values:
        steps = formula.steps_with(GPU_OPERATIONS)
        done = {index: self._load(step.source, step.start) for index, step in steps.items() if step.source}
        for index, step in steps.items():
            if step.source:
                continue
            args = [done[arg] for arg in step.args]
            if step.op == "mean":
                values = [bind(self._sum(args[0]) / T.float32(self.k))]
            else:
                values = [
                    bind(step.unrounded([arg[nth % len(arg)] for arg in args], GPU_OPERATIONS))
                    for nth in range(max(map(len, args), default=1))
                ]
            is_exact = step.op == "astype" and steps[step.args[0]].dtype == step.dtype
            done[index] = values if is_exact else _rounded(values, step.dtype)
        return done[len(formula.steps) - 1]

    def _sum(self, values: Values) -> ir.Expr:
        shares = []
        for nth, column in enumerate(self.columns):
            own = (values[(nth * LANES + lane) % len(values)] for lane in range(LANES))
            share = functools.reduce(operator.add, own)
            shares.append(share if nth < self._whole else T.Select(column < self.k, share, 0.0))
        total = ptx.among_lanes(bind(functools.reduce(operator.add, shares)), operator.add, WARP)
        return self._across_warps(total, lambda each, lanes: ptx.among_lanes(each, operator.add, lanes))

    def largest(self, values: Values) -> ir.Expr:
        """The greatest magnitude in the row, or NaN."""
        return self._across_warps(
            floats.largest_in_warp(largest_of(values)), lambda each, _: floats.largest_in_warp(each)
        )

    def _across_warps(self, value: ir.Expr, among_lanes: Callable[[ir.Expr, int], ir.Expr]) -> ir.Expr:
        """Zero must change nothing when it is combined."""
        warps, lane = self.team.threads // WARP, self.thread % WARP
        if warps == 1:
            return value
        of_warps, lanes = T.alloc_shared((warps,), "float32"), 1 << (warps - 1).bit_length()
        with when(lane == 0):
            assign(of_warps[self.thread // WARP], value)
        ptx.sync()
        mine = T.Select(lane % lanes < warps, of_warps[T.min(lane % lanes, warps - 1)], T.float32(0))
        return among_lanes(bind(mine), lanes)
