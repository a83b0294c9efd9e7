"""How the mma kernel shares out its work, and how the shares are merged, always in the same order.

A tile is 16 rows, which run through the heads of a group and then the queries, so that a group reads its
keys once. A block takes one tile, one slice of the output's columns, and one split of the keys.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import floats, ptx
from ....intrinsics.floats import exp2
from ....intrinsics.mma import ROWS
from ....intrinsics.ptx import WARP, assign, bind, named, when
from ...core.tensors import ceil_div, offset
from ..problem import NO_KEY_YET
from ..sequences import Sequence as KeySequence
from ..sequences import Sequences
from ..softmax import normalizer

_MOST_COLUMNS = 128
_MERGING_WARPS, _SPLITS_PER_WARP = 8, 8
MOST_SPLITS = _MERGING_WARPS * _SPLITS_PER_WARP
MOST_SPLIT_BLOCKS = 4 * 132
# The scratch tensor "partials" has a row's columns, then its top logit and its total, for each block.
PARTIAL_FLOATS = MOST_SPLIT_BLOCKS * ROWS * (_MOST_COLUMNS + 2)


class Partial(NamedTuple):
    """One row's softmax over some of its keys, whose weights are 2^(logit - top)."""

    top: ir.Expr
    total: ir.Expr
    sums: Sequence[ir.Expr]


def merged(parts: Sequence[Partial]) -> Partial:
    top = bind(functools.reduce(T.max, (part.top for part in parts)))
    weights = [exp2(part.top - top) for part in parts]

    def weighted(values: Sequence[ir.Expr]) -> ir.Expr:
        return bind(functools.reduce(operator.add, map(operator.mul, weights, values)))

    sums = [weighted(each) for each in zip(*(part.sums for part in parts), strict=True)]
    return Partial(top, weighted([part.total for part in parts]), sums)


def slice_columns(width: int) -> int:
    return min(_MOST_COLUMNS, ceil_div(width, 64) * 64)


class Tile(NamedTuple):
    sequence: KeySequence
    kv_head: ir.Expr
    first_row: ir.Expr
    rows: ir.Expr  # that exist, which may be none
    first_column: Any
    split: Any  # of the keys

    def row(self, row: Any) -> ir.Expr:
        """Among the sequence's. Rows that do not exist repeat the last."""
        return self.first_row + T.min(row, self.rows - 1)

    def query_row(self, sequences: Sequences, row: Any) -> ir.Expr:
        return sequences.query_row(self.sequence, self.kv_head, self.row(row))

    def visible(self, sequences: Sequences, row: Any) -> tuple[Any, Any]:
        return sequences.visible(self.sequence, self.row(row) // sequences.problem.group)

    def bias_row(self, sequences: Sequences, row: Any) -> ir.Expr:
        own, group = self.row(row), sequences.problem.group
        return sequences.bias_row(self.sequence, self.kv_head * group + own % group, own // group)


class Tiles:
    def __init__(self, sequences: Sequences) -> None:
        self.sequences, self.problem, tensors = sequences, sequences.problem, sequences.tensors
        self.columns = slice_columns(self.problem.width)
        self._slices, self._down = (
            ceil_div(self.problem.width, self.columns),
            ceil_div(tensors.m * self.problem.group, ROWS),
        )
        down = (
            self._first_tile(sequences.batch, tensors.m)
            if self.problem.page_tokens
            else self._down * sequences.batch
        )
        self.count = down * (self._slices * self.problem.kv_heads)

    def _first_tile(self, batch: ir.Expr, first_query: ir.Expr) -> ir.Expr:
        """Of a sequence of packed queries. It leaves room for each one before to round its rows up."""
        group = self.problem.group
        return (first_query * group + batch * (ROWS - math.gcd(group, ROWS))) // ROWS

    def _find_packed(self, tile: ir.Expr, lane: ir.Expr) -> ir.Expr:
        """The last sequence that starts at or before a tile."""
        sequences = self.sequences
        started = ptx.count_in_warp(
            sequences.batch, lane, lambda batch: self._first_tile(batch, sequences.end(batch - 1)) <= tile
        )
        return started - 1

    def at(self, index: ir.Expr, lane: ir.Expr, split: Any = 0) -> Tile:
        """Heads come first, since they are neighbours in memory."""
        problem, heads = self.problem, self.problem.kv_heads
        tile = bind(index // (heads * self._slices))
        if problem.page_tokens:
            sequence = self.sequences.at(bind(self._find_packed(tile, lane)))
            own = T.max(tile - self._first_tile(sequence.batch, sequence.first_query), 0)
        else:
            sequence, own = (
                self.sequences.at(bind(T.truncdiv(tile, self._down))),
                T.truncmod(tile, self._down),
            )
        first_row = bind(own * ROWS)
        rows = bind(T.min(sequence.queries * problem.group - first_row, ROWS))
        return Tile(
            sequence,
            bind(index % heads),
            first_row,
            rows,
            index // heads % self._slices * self.columns,
            split,
        )

    def of_block(self, block: ir.Expr, lane: ir.Expr) -> Tile:
        return self.at(T.truncmod(block, self.count), lane, T.truncdiv(block, self.count))

    def store(self, tile: Tile, row: ir.Expr, column: ir.Expr, whole: Partial) -> None:
        """One element of the output."""
        sequences, width, out = self.sequences, self.problem.width, self.sequences.tensors["out"]
        at = bind(tile.query_row(sequences, row))
        factor = normalizer(sequences, tile.sequence, at % self.problem.heads, whole.top, whole.total)
        with when(tile.first_column + column < width):
            floats.store(out, offset(at, width, tile.first_column + column), [whole.sums[0] * factor])

    def partial_index(self, block: ir.Expr, row: ir.Expr, column: Any) -> ir.Expr:
        return (block * ROWS + row) * (self.columns + 2) + column

    def emit_merge(self, splits: ir.Expr, dependent_launch: bool) -> None:
        """The kernel that merges the splits, with a block for each row."""
        ptx.enter_device()
        block = named("block", T.cta_id([self.count * ROWS]))
        thread = named("thread", T.thread_id([_MERGING_WARPS * WARP]))
        shared = T.alloc_shared((_MERGING_WARPS, self.columns + 2), "float32")
        index, row, warp, lane = block // ROWS, block % ROWS, thread // WARP, thread % WARP
        tile, columns = self.at(index, lane), range(0, self.columns, WARP)
        if dependent_launch:  # this kernel starts only when the ends and lengths are final
            ptx.wait_for_kernel_before()
        with when(row < tile.rows):
            parts = []
            for split in (warp + nth * _MERGING_WARPS for nth in range(_SPLITS_PER_WARP)):
                first = self.partial_index(T.min(split, splits - 1) * self.count + index, row, 0)
                places = [self.columns, self.columns + 1, *(lane + start for start in columns)]
                top, *rest = (floats.load(self.sequences.tensors["partials"], first + at)[0] for at in places)
                total, *sums = (T.Select(split < splits, value, T.float32(0)) for value in rest)
                parts.append(Partial(T.Select(split < splits, top, T.float32(NO_KEY_YET)), total, sums))
            own = merged(parts)
            for start, value in zip(columns, own.sums, strict=True):
                assign(shared[warp, start + lane], value)
            with when(lane == 0):
                assign(shared[warp, self.columns], own.top)
                assign(shared[warp, self.columns + 1], own.total)
        ptx.sync()
        with when(tirx.all(row < tile.rows, thread < self.columns)):
            parts = [
                Partial(shared[each, self.columns], shared[each, self.columns + 1], [shared[each, thread]])
                for each in range(_MERGING_WARPS)
            ]
            self.store(tile, row, thread, merged(parts))
