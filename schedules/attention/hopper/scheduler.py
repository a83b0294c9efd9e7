"""Gives persistent blocks their tiles of queries, and each tile its keys.

Tiles of both are counted back from the end of the sequence. So no tile reaches past a length, where a value
may be NaN, and a causal diagonal crosses few tiles. TMA fills what lies before the start with zeros.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics.ptx import assign, bind, count_in_warp, register, when
from ...core.tensors import ceil_div
from ..sequences import Sequence, Sequences
from .operands import element_bytes, staged, tile_keys

# Heads whose causal tiles are ordered together: as many as have their keys in L2, and enough for a balance.
_SECTION_BYTES, _LEAST_SECTION = 24 * 2**20, 32


class WorkTile(NamedTuple):
    sequence: Sequence
    head: ir.Expr
    first_query: ir.Expr  # which may be negative
    end: ir.Expr  # of its keys
    key_tiles: ir.Expr  # at least one


class QueryScheduler:
    """Packed queries count as one long sequence, with room for each real one to round its tiles up."""

    def __init__(self, sequences: Sequences, tile_m: int) -> None:
        self._sequences, self._tile_m, problem = sequences, tile_m, sequences.problem
        self._heads, self._down = sequences.batch * problem.heads, ceil_div(sequences.tensors.m, tile_m)
        if problem.page_tokens:
            self._heads, self._down = problem.heads, self._first_tile(sequences.batch, sequences.tensors.m)
        key_bytes = 2 * problem.width * element_bytes(problem)
        in_l2 = T.truncdiv(_SECTION_BYTES // key_bytes, sequences.most_keys) * problem.group
        self._section = T.min(T.max(in_l2, _LEAST_SECTION), self._heads)
        self.tiles = self._heads * self._down

    def _first_tile(self, batch: ir.Expr, first_query: ir.Expr) -> ir.Expr:
        """The first tile of a sequence of packed queries."""
        return (first_query + batch * (self._tile_m - 1)) // self._tile_m

    def _position(self, index: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """A head of the batch, and a tile from the end. In a causal section, the longest tiles come first."""
        if not self._sequences.problem.is_causal:
            return T.truncdiv(index, self._down), T.truncmod(index, self._down)
        first = bind(T.truncdiv(index, self._section * self._down) * self._section)
        inner, heads = index - first * self._down, T.min(self._section, self._heads - first)
        return first + T.truncmod(inner, heads), T.truncdiv(inner, heads)

    def _find_packed(self, tile: ir.Expr, lane: ir.Expr) -> tuple[Sequence, ir.Expr]:
        """The last sequence that starts at or before a tile, and how far that is from the sequence's end."""
        sequences = self._sequences
        started = count_in_warp(
            sequences.batch, lane, lambda batch: self._first_tile(batch, sequences.end(batch - 1)) <= tile
        )
        sequence = sequences.at(bind(started - 1))
        own = tile - self._first_tile(sequence.batch, sequence.first_query)
        return sequence, bind(ceil_div(sequence.queries, self._tile_m) - 1 - own)

    def _work_tile(self, sequence: Sequence, head: ir.Expr, from_end: ir.Expr) -> WorkTile:
        sequences, keys = self._sequences, tile_keys(self._sequences.problem)
        first_query = bind(sequence.queries - (from_end + 1) * self._tile_m)
        begin = sequences.visible(sequence, T.max(first_query, 0))[0]
        end = sequences.visible(sequence, first_query + self._tile_m - 1)[1]
        if staged(sequences.problem):
            end = sequence.shown - (sequence.shown - end) // keys * keys
        end = bind(end)
        return WorkTile(sequence, head, first_query, end, bind(T.max(ceil_div(end - begin, keys), 1)))

    @contextlib.contextmanager
    def persistent_loop(self, block: ir.Expr, blocks: Any, lane: ir.Expr) -> Iterator[WorkTile]:
        """A whole warp walks a block's tiles. Every other wave runs backwards, to even the work."""
        index, problem = register("int32", block), self._sequences.problem
        with T.While(index < self.tiles):
            head, from_end = map(bind, self._position(index))
            if problem.page_tokens:
                sequence, from_end = self._find_packed(self._down - 1 - from_end, lane)
                with when(T.And(from_end >= 0, from_end * self._tile_m < sequence.queries)):
                    yield self._work_tile(sequence, head, from_end)
            else:
                yield self._work_tile(
                    self._sequences.at(head // problem.heads), head % problem.heads, from_end
                )
            assign(index, 2 * blocks * (T.truncdiv(index, blocks) + 1) - 1 - index)
