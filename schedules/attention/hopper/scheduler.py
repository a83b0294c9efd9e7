"""Gives persistent blocks their tiles of queries, and each tile its keys.

Tiles of both are counted back from the end of the sequence. So no tile reaches past a length, where a value
may be NaN, and a causal diagonal crosses a single tile. TMA fills what lies before the start with zeros.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics.ptx import assign, bind, register
from ...core.tensors import ceil_div
from ..sequences import Sequence, Sequences

TILE_M = 128
# Heads whose causal tiles are ordered together: as many as have their keys in L2, and enough for a balance.
_SECTION_BYTES, _LEAST_SECTION = 24 * 2**20, 32


class WorkTile(NamedTuple):
    sequence: Sequence
    head: ir.Expr
    first_query: ir.Expr  # which may be negative
    end: ir.Expr  # of its keys
    key_tiles: ir.Expr  # at least one


class QueryScheduler:
    def __init__(self, sequences: Sequences, tile_keys: int, key_bytes: int) -> None:
        self._sequences, self._tile_keys, problem = sequences, tile_keys, sequences.problem
        self._heads, self._down = sequences.batch * problem.heads, ceil_div(sequences.tensors.m, TILE_M)
        in_l2 = T.truncdiv(_SECTION_BYTES // key_bytes, sequences.most_keys) * problem.group
        self._section = T.min(T.max(in_l2, _LEAST_SECTION), self._heads)
        self.tiles = self._heads * self._down

    def _position(self, index: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """A head of the batch, and a tile from the end. In a causal section, the longest tiles come first."""
        if not self._sequences.problem.is_causal:
            return T.truncdiv(index, self._down), T.truncmod(index, self._down)
        first = bind(T.truncdiv(index, self._section * self._down) * self._section)
        inner, heads = index - first * self._down, T.min(self._section, self._heads - first)
        return first + T.truncmod(inner, heads), T.truncdiv(inner, heads)

    def work_tile(self, index: ir.Expr) -> WorkTile:
        sequences, heads = self._sequences, self._sequences.problem.heads
        head, from_end = map(bind, self._position(index))
        sequence, first_query = sequences.at(head // heads), sequences.tensors.m - (from_end + 1) * TILE_M
        begin = sequences.visible(sequence, T.max(first_query, 0))[0]
        end = bind(sequences.visible(sequence, first_query + TILE_M - 1)[1])
        return WorkTile(
            sequence, head % heads, first_query, end, bind(T.max(ceil_div(end - begin, self._tile_keys), 1))
        )

    @contextlib.contextmanager
    def persistent_loop(self, block: ir.Expr, blocks: Any) -> Iterator[ir.Expr]:
        """Gives the index of each of a block's tiles. Every other wave runs backwards, to even the work."""
        index = register("int32", block)
        with T.While(index < self.tiles):
            yield index
            assign(index, 2 * blocks * (T.truncdiv(index, blocks) + 1) - 1 - index)
