"""Scales that change too often along K to be applied to sums, so that each value is multiplied by its own.

Each stage holds those of its K tile. A producer warp copies them with cp.async, since their rows are too
short and too loosely aligned for TMA. The four lanes that hold a row share the work of widening its scales.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics import ptx, widen
from ...intrinsics.layouts import SWIZZLE_BYTES as LINE_BYTES
from ...intrinsics.mma import CHUNK_BYTES
from ...intrinsics.ptx import WARP, bind, emit, permute_bytes, register
from ...lowering.casts import decode
from ...numerics.formats import E4M3
from ..core.matrix import ScaleGrid
from ..core.tensors import Tensors, ceil_div, item_bytes, offset
from .pipeline import Pipeline

_QUAD, _LEAST_COPY = 4, 4
RowOf = Callable[[ir.Expr], ir.Expr]  # from a row of the tile to one that lies within the scaled matrix


class FoldedScales:
    """For tiles of so many `rows`. Past the matrix's last column, the last scales repeat."""

    def __init__(self, grid: ScaleGrid, rows: int, tile_k: int) -> None:
        encoding = grid.encoding
        self._grid, self._format, self._rows = grid, encoding.scale_format, rows
        self._span, self._is_ragged = min(encoding.block[1] or tile_k, tile_k), bool(grid.k % tile_k)
        self._item, self._across = item_bytes(encoding.scale_dtype), encoding.grid(1, grid.k)[1]
        self._in_a_tile = tile_k // self._span  # of a row
        self._count = ceil_div(self._in_a_tile, _QUAD)  # the scales that a lane widens
        self._per_word = math.gcd(self._count, self._across, 4 // self._item)
        size = self._in_a_tile * self._item
        alignment = math.gcd(size, self._across * self._item, CHUNK_BYTES)
        # A row that is not aligned is copied with the bytes around it.
        self._unit, self._is_loose = max(alignment, _LEAST_COPY), alignment < _LEAST_COPY
        self._pitch = ceil_div(size + self._unit - alignment, self._unit) * self._unit

    @property
    def stage_bytes(self) -> int:
        return self._rows * self._pitch

    def allocate(self, tensors: Tensors, pool: SMEMPool, stages: int) -> None:
        self._source = tensors[self._grid.name]
        self._stages = pool.alloc((stages, self.stage_bytes), "uint8", align=CHUNK_BYTES)

    def prefetch(self, row_of: RowOf, k: Any, length: int, lane: ir.Expr) -> None:
        """A warp asks L2 for the scales of this `length` of K."""
        per_line = LINE_BYTES // self._item
        lines = ceil_div(self._grid.encoding.grid(1, length)[1], per_line)
        with T.serial(self._rows * lines // WARP, unroll=False) as turn:
            line = turn * WARP + lane
            across = T.min(self._grid.encoding.block_of(0, k)[1] + line % lines * per_line, self._across - 1)
            emit(
                "prefetch.global.L2",
                self._source.ptr_to([self._grid.index(row_of(line // lines), 0) + across]),
            )

    def produce(self, pipeline: Pipeline, row_of: RowOf, k: Any, lane: ir.Expr) -> None:
        """Each lane of a warp counts as a producer of the stage."""
        units, per_unit, end = self._pitch // self._unit, self._unit // self._item, self._source.shape[0]
        for first in range(0, self._rows * units, WARP):
            row, unit = (first + lane) // units, (first + lane) % units
            start = self._grid.index(row_of(row), k)
            at = bind((start // per_unit * per_unit if self._is_loose else start) + offset(unit, per_unit))
            operands: list[Any] = [self._source.ptr_to([at]), self._unit]
            if self._is_loose or self._is_ragged:  # the copy may reach past the end of the tensor
                operands.append((T.min(T.max(end - at, 0), per_unit) * self._item).astype("uint32"))
            into = self._stages.ptr_to([pipeline.stage, (first + lane) * self._unit])
            emit("cp.async.ca.shared.global", into, *operands)
        emit("cp.async.mbarrier.arrive.noinc.shared.b64", pipeline.barrier)

    def begin(self, rows: Sequence[ir.Expr], row_of: RowOf, lane: ir.Expr) -> None:
        """A consumer calls this for each tile of the output, with its two rows there."""
        self._own = bind(lane % min(_QUAD, self._in_a_tile) * self._count)
        self._starts = [bind(row * self._pitch) for row in rows]
        self._skews = [
            bind((self._grid.index(row_of(row), 0) % 4).astype("int32")) for row in rows if self._is_loose
        ]

    def read(self, stage: ir.Expr, k: Any) -> None:
        """Takes the scales of the K tile that starts at k."""
        first, self._made = self._grid.encoding.block_of(0, k)[1], dict[tuple, Any]()
        self._words = [
            [register("uint32") for _ in range(self._count // self._per_word)] for _ in self._starts
        ]
        for nth, (start, words) in enumerate(zip(self._starts, self._words, strict=True)):
            start = start + (self._skews[nth] + first) % 4 if self._is_loose else start
            for index, word in enumerate(words):
                own = self._own + index * self._per_word
                own = T.min(own, self._across - self._per_word - first) if self._is_ragged else own
                pointer = self._stages.ptr_to([stage, start + own * self._item])
                emit(f"ld.shared.u{8 * self._per_word * self._item}", word, pointer)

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
