"""Scales that change too often along K to be applied to sums, so that each value is multiplied by its own.

The four lanes that hold a row share the work of reading its scales, one K tile ahead, and of widening them.
Their rows are too short and too loosely aligned for TMA.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import ptx, widen
from ...intrinsics.layouts import SWIZZLE_BYTES as LINE_BYTES
from ...intrinsics.mma import load_item
from ...intrinsics.ptx import bind, emit, permute_bytes, register
from ...lowering.casts import decode
from ...numerics.formats import E4M3
from ..core.matrix import ScaleGrid
from ..core.tensors import Tensors, ceil_div, item_bytes, offset

_QUAD = 4


class FoldedScales:
    """For a thread's two rows, which lie within the matrix. Past its last column, the last scales repeat."""

    def __init__(self, tensors: Tensors, grid: ScaleGrid, tile_k: int) -> None:
        encoding = grid.encoding
        self._buffer, self._grid, self._format = tensors[grid.name], grid, encoding.scale_format
        self._span = min(encoding.block[1] or tile_k, tile_k)
        self._item, self._across = item_bytes(encoding.scale_dtype), encoding.grid(1, grid.k)[1]
        self._in_a_tile = tile_k // self._span  # of a row
        self._count = ceil_div(self._in_a_tile, _QUAD)  # that a lane reads
        self._per_word = math.gcd(self._count, self._across, 4 // self._item)

    def prefetch(self, rows: Sequence[ir.Expr], k: Any, length: int, lane: ir.Expr) -> None:
        """To L2, for so much of K."""
        first, per_line = self._grid.encoding.block_of(0, k)[1], LINE_BYTES // self._item
        with T.serial(
            ceil_div(self._grid.encoding.grid(1, length)[1], _QUAD * per_line), unroll=False
        ) as turn:
            across = T.min(first + (turn * _QUAD + lane % _QUAD) * per_line, self._across - 1)
            for row in rows:
                emit(
                    "prefetch.global.L2",
                    self._buffer.ptr_to([self._grid.index(row, 0) + offset(0, 0, across)]),
                )

    def begin(self, rows: Sequence[ir.Expr], k: Any, lane: ir.Expr) -> None:
        self._starts, self._lane = [bind(self._grid.index(row, 0)) for row in rows], lane
        self._next = [[register("uint32") for _ in range(self._count // self._per_word)] for _ in rows]
        self._load(k)

    def _load(self, k: Any) -> None:
        first = self._grid.encoding.block_of(0, k)[1] + self._lane % min(_QUAD, self._in_a_tile) * self._count
        for start, words in zip(self._starts, self._next, strict=True):
            for nth, word in enumerate(words):
                across = T.min(first + nth * self._per_word, self._across - self._per_word)
                load_item(
                    word, self._buffer.ptr_to([start + offset(0, 0, across)]), self._per_word * self._item
                )

    def advance(self, next_k: Any) -> None:
        """The scales that were asked for last become those of the K tile at hand."""
        self._words, self._made = [[bind(word) for word in words] for words in self._next], dict[tuple, Any]()
        self._load(next_k)

    def _shared(self, k: int, kind: Any, widened: Callable[[int, int], ir.Expr]) -> ir.Expr:
        """`widened` takes a word and a place in it, and k counts from the start of the tile."""
        owner, own = divmod(k // self._span, self._count)
        if (kind, own) not in self._made:
            self._made[kind, own] = bind(widened(*divmod(own, self._per_word)))
        if (key := (kind, own, owner)) not in self._made:
            value = self._made[kind, own]
            self._made[key] = ptx.from_neighbour(value, owner, _QUAD) if self._in_a_tile > 1 else value
        return self._made[key]

    def value(self, row: int, k: int) -> ir.Expr:
        def widened(index: int, byte: int) -> ir.Expr:
            word = self._words[row][index]
            if self._format is None:
                return T.reinterpret("float32", word)
            return decode((word >> 8 * byte).astype("uint8"), self._format)

        return self._shared(k, row, widened)

    def pair(self, row: int, k: int, dtype: str, factor: float) -> ir.Expr:
        """An e8m0 scale, or an e4m3 one times the factor, in both halves of a word."""

        def of_both_rows(index: int, byte: int) -> ir.Expr:
            codes = permute_bytes(self._words[0][index], self._words[1][index], 0x40 + 0x11 * byte)
            if self._format != E4M3:
                return widen.widen_powers(codes)
            both = widen.widen_pair(codes.astype("uint16"), E4M3.name, dtype)
            return both if factor == 1 else widen.scale_pair(both, factor, dtype)

        return widen.in_both_halves(self._shared(k, dtype, of_both_rows), row)
