"""A warp's accumulators, which stay in its registers for the whole of K."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics import mma, widen
from ....intrinsics.layouts import PAIRS
from ....intrinsics.ptx import assign
from .operand import Operand
from .plan import Plan, folds_scale

# The steps of each term, for one tile of 16 rows.
Terms = Sequence[Sequence[mma.Step]]
# Gives the operand's row, from a tile and a row of its fragment.
RowOf = Callable[[Any, Any], Any]


class Accumulator:
    def __init__(self, plan: Plan, down: int, across: int) -> None:
        self._plan, self._shape = plan, (down, across, 8)
        self.total = self._zeros()
        self._running = self.total

    def _zeros(self) -> ir.Var:
        buffer = T.alloc_local(self._shape, "float32")
        for at in itertools.product(*map(range, self._shape)):
            assign(buffer[at], T.float32(0))
        return buffer

    def add(self, a: Sequence[Terms], b: Sequence[Terms]) -> None:
        # The smallest terms go first, so that the tensor core's truncation costs the least.
        for a_term, b_term in sorted(
            itertools.product(range(len(a[0])), range(len(b[0]))), key=sum, reverse=True
        ):
            for step in range(len(a[0][0])):
                left = [_finite(tile[a_term][step]) if b_term else tile[a_term][step] for tile in a]
                right = [_finite(tile[b_term][step]) if a_term else tile[b_term][step] for tile in b]
                for i, j in itertools.product(range(len(a)), range(len(b))):
                    sums = [self._running[i, j, index] for index in range(8)]
                    mma.multiply(self._plan.instruction, sums, left[i], right[j])

    @contextlib.contextmanager
    def period(
        self, a: tuple[Operand, RowOf], b: tuple[Operand, RowOf], k: Any, lane: ir.Expr
    ) -> Iterator[None]:
        """What is added inside it shares the scales at `k`."""
        if self._plan.period is None:
            yield
            return
        firsts = [PAIRS.position(lane, index) for index in range(8)]
        row_scales = _scales(*a, self._shape[0], [firsts[index][0] for index in (0, 2)], k)
        column_scales = _scales(*b, self._shape[1], [firsts[index][1] for index in (0, 1, 4, 5)], k)
        self._running = self._zeros()
        yield
        for i, j, index in itertools.product(*map(range, self._shape)):
            value = self._running[i, j, index]
            if row_scales:
                value = value * row_scales[i][index // 2 % 2]
            if column_scales:
                value = value * column_scales[j][index // 4 * 2 + index % 2]
            assign(self.total[i, j, index], self.total[i, j, index] + value)


def _finite(step: mma.Step) -> mma.Step:
    return [widen.clamp_bfloat16_pair(pair) for pair in step]


def _scales(operand: Operand, row_of: RowOf, tiles: int, rows: Sequence[Any], k: Any) -> list[list[ir.Expr]]:
    if not operand.matrix.scale_span or folds_scale(operand.matrix):
        return []
    return [[operand.scale(row_of(tile, row), k) for row in rows] for tile in range(tiles)]
