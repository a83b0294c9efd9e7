"""Where the groups of a grouped GEMM lie among A's rows. A GPU's blocks each read that from "ends".

An end that falls counts as the one before it, and one past the rows as the last row.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import ptx
from ...intrinsics.mma import load_words
from ...intrinsics.ptx import WARP, assign, bind, register, when
from .tensors import Tensors, ceil_div, offset

MOST_GROUPS = 1024


class Group(NamedTuple):
    number: ir.Expr
    start: ir.Expr  # its first row
    end: ir.Expr
    first_tile: ir.Expr  # among the tiles that cover all groups' rows


def most_tiles(rows: Any, groups: int, tile_m: int) -> Any:
    """The most tiles that any grouping of the rows needs. Each group's last tile may hold a single row."""
    filled = min(rows, groups) if isinstance(rows, int) else T.min(rows, groups)
    return filled + (rows - filled) // tile_m


def _from_lanes_before(value: ir.Expr, combine: Callable[..., ir.Expr], lane: ir.Expr) -> ir.Expr:
    """Combines the values of the lower lanes. Zero must change nothing when it is combined."""

    def from_below(own: ir.Expr, distance: int) -> ir.Expr:
        return T.Select(lane >= distance, ptx.from_lane(own, lane - distance & WARP - 1), 0)

    value = bind(from_below(bind(value), 1))
    for power in range(WARP.bit_length() - 1):
        value = bind(combine(value, from_below(value, 1 << power)))
    return value


class GroupTable:
    """For each group, its first row and its first tile. `memory` is shared, of `words` int32."""

    def __init__(self, tensors: Tensors, groups: int, tile_m: int, memory: ir.Var) -> None:
        self._tensors, self._groups, self._tile_m, self._memory = tensors, groups, tile_m, memory

    @staticmethod
    def words(groups: int) -> int:
        return 2 * (groups + 1)

    def _row(self, group: Any) -> ir.Expr:
        return self._memory[2 * group]

    def _tile(self, group: Any) -> ir.Expr:
        return self._memory[2 * group + 1]

    @property
    def tiles(self) -> ir.Expr:
        return self._tile(self._groups)

    def fill(self, thread: ir.Expr) -> None:
        """The whole block calls this, and it ends in a barrier."""
        with when(thread < WARP):
            self._scan(thread)
        ptx.sync()

    def _scan(self, lane: ir.Expr) -> None:
        share = ceil_div(self._groups, WARP)
        groups, words = (
            [lane * share + nth for nth in range(share)],
            [register("uint32") for _ in range(share)],
        )
        for group, word in zip(groups, words, strict=True):
            load_words("global", [word], self._tensors["ends"].ptr_to([T.min(group, self._groups - 1)]))
        given = [T.max(T.min(T.reinterpret("int32", word), self._tensors.m), 0) for word in words]
        rising = list(itertools.accumulate(given, lambda before, end: bind(T.max(before, end))))
        start = _from_lanes_before(rising[-1], T.max, lane)
        ends = [bind(T.max(start, end)) for end in rising]
        counts = (ceil_div(end - before, self._tile_m) for before, end in itertools.pairwise([start, *ends]))
        sums = list(itertools.accumulate(counts, lambda before, count: bind(before + count)))
        tiles_before = _from_lanes_before(sums[-1], operator.add, lane)
        with when(lane == 0):
            assign(self._row(0), T.int32(0))
            assign(self._tile(0), T.int32(0))
        for group, end, tiles in zip(groups, ends, sums, strict=True):
            with when(group < self._groups):
                assign(self._row(group + 1), end)
                assign(self._tile(group + 1), tiles_before + tiles)

    def group_of(self, tile: ir.Expr) -> Group:
        """Finds the group of one of the `tiles` by bisection."""
        found = register("int32", T.int32(0))
        for power in reversed(range((self._groups - 1).bit_length())):
            later = bind(T.min(found + (1 << power), self._groups))
            assign(found, T.Select(self._tile(later) <= tile, later, found))
        return Group(found, bind(self._row(found)), bind(self._row(found + 1)), bind(self._tile(found)))

    def clear_the_rest(
        self, columns: int, block: ir.Expr, blocks: Any, thread: ir.Expr, threads: int
    ) -> None:
        """All blocks share the work of zeroing the output's rows that are in no group."""
        out, step = self._tensors["out"], offset(blocks, threads)
        at = bind(offset(self._row(self._groups), columns, offset(block, threads, thread)))
        with T.While(at < offset(self._tensors.m, columns)):
            assign(out[at], T.float32(0).astype(out.dtype))
            assign(at, at + step)
