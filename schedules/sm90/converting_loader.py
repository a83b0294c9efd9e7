"""The loader of a wide operand that wgmma cannot take as it is: float32, or codes and their scales.

A producer warpgroup converts each K tile to bfloat16 terms, on its way to shared memory.
"""

from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, widen
from ...intrinsics.layouts import swizzled
from ...intrinsics.mma import load_words, store_words
from ...intrinsics.ptx import WARPGROUP, bind, emit, register, when
from ...lowering.casts import decode
from ...numerics.formats import NATIVE
from ..core.matrix import Matrix, ScaleGrid
from ..core.tensors import FLOAT_DTYPES, Tensors, ceil_div
from .widening import PANEL_K

_RUN, _WORDS_IN_FLIGHT = 8, 16  # in one thread


class ConvertingLoader:
    """For a matrix of this `shape`. Past its last row a tile keeps what it held, and past K it gets zeros."""

    def __init__(self, tensors: Tensors, matrix: Matrix, shape: tuple[Any, int], tile_k: int) -> None:
        self._tensors, self._matrix, self._shape, self._tile_k = tensors, matrix, shape, tile_k

    def load(
        self, tiles: ir.Var, stage: ir.Expr, corner: tuple[Any, ir.Expr, ir.Expr], thread: ir.Expr
    ) -> None:
        """The tile starts at a batch, a row and k. `tiles` is (stages, panels, rows, 128 bytes)."""
        (batch, top, left), (rows, columns), height = corner, self._shape, int(tiles.shape[2])
        across, terms = self._tile_k // _RUN, self._matrix.scaled_terms
        at_once, inner = WARPGROUP // across, bind(thread % across * _RUN)
        in_flight = min(_WORDS_IN_FLIGHT // (2 * self._matrix.item_bytes), ceil_div(height, at_once))
        own, k = bind(T.min(rows - top, height)), bind(T.min(left + inner, columns - _RUN))
        with T.serial(ceil_div(own, at_once * in_flight), unroll=False) as turn:
            lines = [
                (turn * in_flight + nth) * at_once + thread % WARPGROUP // across for nth in range(in_flight)
            ]
            loaded = [self._read(batch, top + T.min(line, own - 1), k) for line in lines]
            for line, (words, scale) in zip(lines, loaded, strict=True):
                with when(line < own):
                    for term, pairs in enumerate(self._terms(words, scale, terms)):
                        if columns % self._tile_k:
                            pairs = [bind(tirx.Select(left + inner < columns, x, T.uint32(0))) for x in pairs]
                        panel = term * (self._tile_k // PANEL_K) + inner // PANEL_K
                        into = tiles.ptr_to([stage, panel, line, swizzled(line, inner % PANEL_K * 2)])
                        store_words("shared", into, pairs)
        emit("fence.proxy.async.shared::cta")

    def _read(self, batch: Any, row: ir.Expr, k: ir.Expr) -> tuple[list[ir.Expr], ir.Expr | None]:
        matrix, scale = self._matrix, None
        words, index = [register("uint32") for _ in range(2 * matrix.item_bytes)], matrix.index(batch, row, k)
        for first in range(0, len(words), 4):
            pointer = self._tensors[matrix.name].ptr_to([index + first * 4 // matrix.item_bytes])
            load_words("global", words[first : first + 4], pointer)
        if isinstance(grid := matrix.scales, ScaleGrid):
            emit(
                "ld.global.u8",
                scale := register("uint32"),
                self._tensors[grid.name].ptr_to([grid.index(row, k)]),
            )
        return words, scale

    def _terms(self, words: list[ir.Expr], code: ir.Expr | None, count: int) -> list[list[ir.Expr]]:
        """The bfloat16 terms of a run of values. `code` is the code of their scale."""
        matrix, fmt, scale = self._matrix, self._matrix.format, None
        if isinstance(grid := matrix.scales, ScaleGrid) and grid.encoding.scale_format and code is not None:
            scale = bind(decode(code.astype("uint8"), grid.encoding.scale_format))
        if fmt and fmt.bits == 8 and count == 1 and widen.by_bits(fmt, "bfloat16"):
            if fmt in NATIVE:
                pairs = [
                    x for word in words for x in widen.widen_quad(word, fmt.name, "bfloat16", has_cvt=True)
                ]
            else:
                pairs = [widen.widen_bytes(word, half, fmt, "bfloat16") for word in words for half in (0, 1)]
            both = None if scale is None else widen.pack_pair([scale, scale], "bfloat16")
            return [pairs if both is None else [widen.scale_pair(pair, both, "bfloat16") for pair in pairs]]
        if fmt is None or fmt.name in FLOAT_DTYPES:
            values = [value for word in words for value in floats.unpack(word, matrix.dtype)]
        else:
            shifts = range(0, 32, matrix.bits)
            values = [decode((word >> shift).astype(fmt.storage), fmt) for word in words for shift in shifts]
        return widen.bfloat16_terms([bind(x if scale is None else x * scale) for x in values], count)
