"""How the mma kernel shares out its work, and how the shares are merged, always in the same order.

A tile is 16 rows, which run through the heads of a group and then the queries, so that a group reads its
keys once. A block takes one tile, one slice of the output's columns, and one split of the keys.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import floats, ptx
from ....intrinsics.floats import exp2
from ....intrinsics.mma import ROWS, load_words, store_words
from ....intrinsics.ptx import WARP, assign, bind, named, register, when
from ....lowering.lanes import float_bits
from ...core.tensors import ceil_div, offset
from ..problem import NO_KEY_YET
from ..sequences import Sequence as KeySequence
from ..sequences import Sequences
from ..softmax import normalizer

_MOST_COLUMNS = 128
_MERGING_WARPS, _SPLITS_PER_WARP = 8, 8
MOST_SPLITS = _MERGING_WARPS * _SPLITS_PER_WARP
MOST_SPLIT_BLOCKS = 4 * 132
QUAD = 4  # the neighbouring columns that a thread merges
PARTIAL_FLOATS = MOST_SPLIT_BLOCKS * ROWS * (_MOST_COLUMNS + QUAD)


class Partial(NamedTuple):
    """One row's softmax over some of its keys, whose weights are 2^(logit - top)."""

    top: ir.Expr
    total: ir.Expr
    sums: Sequence[ir.Expr]


class PartialRow(NamedTuple):
    """A `Partial` in memory: a quad that starts with the top logit and the total, and then the sums."""

    space: str
    pointer: Callable[[Any], ir.Expr]

    def read(self, column: Any, exists: Any = True) -> Partial:
        """A row that does not exist has seen no key."""
        words = [register("uint32", T.uint32(float_bits(each))) for each in (NO_KEY_YET, *[0] * (1 + QUAD))]
        with when(tirx.convert(exists)):
            load_words(self.space, words[:2], self.pointer(0))
            load_words(self.space, words[2:], self.pointer(QUAD + column))
        top, total, *sums = (T.reinterpret("float32", word) for word in words)
        return Partial(top, total, sums)

    def write(self, column: Any, part: Partial) -> None:
        store_words(self.space, self.pointer(QUAD + column), floats.pack(part.sums, "float32"))
        with when(column == 0):
            store_words(self.space, self.pointer(0), floats.pack([part.top, part.total], "float32"))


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
    rows: ir.Expr  # how many exist, which may be none
    first_column: Any

    def row(self, row: Any) -> ir.Expr:
        """A row's number among those of its sequence. Rows that do not exist repeat the last."""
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
        self._spare_rows = ROWS - math.gcd(self.problem.group, ROWS)
        down = (
            self._first_tile(sequences.batch, tensors.m)
            if self.problem.page_tokens
            else self._down * sequences.batch
        )
        self.count = down * (self._slices * self.problem.kv_heads)

    def _first_tile(self, batch: ir.Expr, first_query: ir.Expr) -> ir.Expr:
        """The first tile of a sequence of packed queries.

        Each one before it has room to round its rows up.
        """
        return (first_query * self.problem.group + batch * self._spare_rows) // ROWS

    def likely_sequence(self, index: ir.Expr) -> ir.Expr:
        """The sequence of a tile, if each sequence has one packed query."""
        tile = index // (self.problem.kv_heads * self._slices)
        return bind(
            T.min(
                (tile * ROWS + ROWS - 1) // (self.problem.group + self._spare_rows), self.sequences.batch - 1
            )
        )

    def _find_packed(self, index: ir.Expr, tile: ir.Expr, lane: ir.Expr) -> KeySequence:
        """The last sequence that starts at or before a tile. The likely one is tried first."""
        sequences = self.sequences
        found = KeySequence(*(bind(tirx.convert(each)) for each in sequences.at(self.likely_sequence(index))))
        following = self._first_tile(found.batch + 1, found.first_query + found.queries)
        with when(tirx.any(tile < self._first_tile(found.batch, found.first_query), tile >= following)):
            started = ptx.count_in_warp(
                sequences.batch, lane, lambda batch: self._first_tile(batch, sequences.end(batch - 1)) <= tile
            )
            for held, value in zip(found, sequences.at(bind(started - 1)), strict=True):
                assign(held, value)
        return found

    def kv_head(self, index: ir.Expr) -> ir.Expr:
        """Heads come first, since they are neighbours in memory."""
        return bind(index % self.problem.kv_heads)

    def at(self, index: ir.Expr, lane: ir.Expr) -> Tile:
        problem, heads = self.problem, self.problem.kv_heads
        tile = bind(index // (heads * self._slices))
        if problem.page_tokens:
            sequence = self._find_packed(index, tile, lane)
            own = T.max(tile - self._first_tile(sequence.batch, sequence.first_query), 0)
        else:
            sequence, own = (
                self.sequences.at(bind(T.truncdiv(tile, self._down))),
                T.truncmod(tile, self._down),
            )
        first_row = bind(own * ROWS)
        rows = bind(T.min(sequence.queries * problem.group - first_row, ROWS))
        return Tile(
            sequence, self.kv_head(index), first_row, rows, index // heads % self._slices * self.columns
        )

    def store(self, tile: Tile, row: ir.Expr, column: ir.Expr, whole: Partial) -> None:
        """Stores a quad of the output."""
        sequences, width, out = self.sequences, self.problem.width, self.sequences.tensors["out"]
        at, run = bind(tile.query_row(sequences, row)), math.gcd(width, QUAD)
        factor = normalizer(sequences, tile.sequence, at % self.problem.heads, whole.top, whole.total)
        for nth in range(0, QUAD, run):
            with when((own := tile.first_column + column + nth) < width):
                floats.store(
                    out, offset(at, width, own), [each * factor for each in whole.sums[nth : nth + run]]
                )

    def kept(self, index: ir.Expr, split: ir.Expr, row: ir.Expr) -> "PartialRow":
        """Where a split leaves a row for the merge."""
        first = ((split * self.count + index) * ROWS + row) * (self.columns + QUAD)
        return PartialRow("global", lambda at: self.sequences.tensors["partials"].ptr_to([first + at]))

    def emit_merge(self, splits: ir.Expr, dependent_launch: bool) -> None:
        """The kernel that merges the splits, with a block for each row."""
        ptx.enter_device()
        block = named("block", T.cta_id([self.count * ROWS]))
        thread = named("thread", T.thread_id([_MERGING_WARPS * WARP]))
        shared = T.alloc_shared((_MERGING_WARPS, self.columns + QUAD), "float32", align=16)
        index, row, warp, column = block // ROWS, block % ROWS, thread // WARP, thread % WARP * QUAD
        tile = self.at(index, thread % WARP)

        def of_warp(nth: Any) -> PartialRow:
            return PartialRow("shared", lambda at: shared.ptr_to([nth, at]))

        if dependent_launch:  # this kernel starts only when the ends and lengths are final
            ptx.wait_for_kernel_before()
        with when(tirx.all(row < tile.rows, column < self.columns)):
            own = [warp + nth * _MERGING_WARPS for nth in range(_SPLITS_PER_WARP)]
            parts = [self.kept(index, split, row).read(column, split < splits) for split in own]
            of_warp(warp).write(column, merged(parts))
        ptx.sync()
        with when(tirx.all(row < tile.rows, column < self.columns, warp == 0)):
            self.store(
                tile, row, column, merged([of_warp(nth).read(column) for nth in range(_MERGING_WARPS)])
            )
