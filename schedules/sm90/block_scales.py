"""Scales that change along K. A warp of their own brings them to shared memory, well ahead of their use."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics.mma import copy_async
from ...intrinsics.ptx import WARP, assign, bind, emit, register, when
from ...intrinsics.wgmma import TILE_K
from ..core.matrix import Matrix, ScaleGrid
from ..core.tensors import Tensors, ceil_div, offset, unravel
from ..core.windows import Corner, Patches, PixelScales
from .im2col_loader import tap_depth
from .pipeline import Pipeline

_RUN = 8  # K tiles whose scales are copied together, since they are neighbours in memory
_ROWS_AT_ONCE = WARP // _RUN
_STAGES = 2


def is_promoted(scales: object) -> TypeGuard[ScaleGrid]:
    """Whether the scales can be applied to the sums of a K tile."""
    if not isinstance(scales, ScaleGrid) or scales.encoding.scale_format:
        return False
    return scales.span % TILE_K == 0 or scales.span >= scales.k


def rows_per_scale(grid: ScaleGrid, rows: int) -> int:
    """The neighbours that are sure to share a scale, in a tile of this many rows."""
    shared = math.gcd(grid.encoding.block[0] or rows, rows, grid.row_alignment)
    return shared if shared % 8 == 0 and not isinstance(grid, PixelScales) else 1


def scale_count(matrix: Matrix, rows: int) -> int:
    """How many scales one K tile with this many rows has."""
    return rows // rows_per_scale(matrix.scales, rows) if is_promoted(matrix.scales) else 0


class BlockScales:
    """`matrices` lie along the accumulator's rows and its columns, and `tile` has the extent of each.

    The scales are copied with cp.async, which unlike TMA needs no alignment.
    """

    def __init__(
        self, tensors: Tensors, matrices: Sequence[Matrix], tile: Sequence[int], pool: SMEMPool
    ) -> None:
        self._tensors, self._matrices = tensors, matrices
        self._grids = {axis: each.scales for axis, each in enumerate(matrices) if is_promoted(each.scales)}
        self.sharing = {axis: rows_per_scale(grid, tile[axis]) for axis, grid in self._grids.items()}
        self._counts = {axis: tile[axis] // shared for axis, shared in self.sharing.items()}
        self._buffers = {  # the padding avoids bank conflicts
            axis: pool.alloc((_STAGES * _RUN, count + _ROWS_AT_ONCE), "float32", align=8)
            for axis, count in self._counts.items()
        }
        if self.sharing:
            self._pipeline, self._holds_a_run = Pipeline(pool, _STAGES), register("int32", T.int32(0))

    @staticmethod
    def shared_bytes(matrices: Sequence[Matrix], tile: Sequence[int]) -> int:
        counts = filter(None, map(scale_count, matrices, tile))
        return sum(4 * _STAGES * _RUN * (count + _ROWS_AT_ONCE) for count in counts)

    def initialize(self, consumers: int) -> None:
        if self.sharing:
            self._pipeline.initialize(producers=WARP, consumers=consumers)

    def produce(
        self, rows: Sequence[tuple[Any, Any]], first_k_tile: Any, k_tiles: Any, lane: ir.Expr
    ) -> None:
        """`rows` has each matrix's first row in the tile, and an end past which the last scales repeat."""
        with T.serial(ceil_div(k_tiles, _RUN), unroll=False) as run:
            self._pipeline.producer_acquire()
            k_tile = first_k_tile + T.min(run * _RUN + lane % _RUN, k_tiles - 1)
            for axis in self.sharing:
                if isinstance(self._matrices[axis], Patches):
                    own = first_k_tile + run * _RUN, T.min(k_tiles - run * _RUN, _RUN)
                    self._copy_taps(axis, *rows[axis], *own, lane)
                else:
                    self._copy_run(axis, *rows[axis], k_tile * TILE_K, lane)
            emit("cp.async.mbarrier.arrive.noinc.shared.b64", self._pipeline.barrier)
            self._pipeline.advance()
        emit("cp.async.wait_all")

    def _copy_run(self, axis: int, first_row: ir.Expr, rows: Any, k: ir.Expr, lane: ir.Expr) -> None:
        grid, left = self._grids[axis], bind(rows - 1 - first_row)
        across, steps = bind(grid.encoding.block_of(0, k)[1]), ceil_div(self._counts[axis], _ROWS_AT_ONCE)
        slot, in_flight = bind(self._pipeline.stage * _RUN + lane % _RUN), math.gcd(steps, 8)
        with T.serial(steps // in_flight, unroll=False) as batch, T.unroll(in_flight) as step:
            entry = (batch * in_flight + step) * _ROWS_AT_ONCE + lane // _RUN
            down = grid.encoding.block_of(first_row + T.min(entry * self.sharing[axis], left), 0)[0]
            source = self._tensors[grid.name].ptr_to([offset(down, grid.encoding.grid(1, grid.k)[1], across)])
            emit("cp.async.ca.shared.global", self._buffers[axis].ptr_to([slot, entry]), source, 4)

    def _copy_taps(
        self, axis: int, first_row: ir.Expr, rows: Any, first: ir.Expr, count: ir.Expr, lane: ir.Expr
    ) -> None:
        """A lane finds a row's window once, and follows it through so many K tiles. Padding gets a zero."""
        patches, grid = self._matrices[axis], self._grids[axis]
        assert isinstance(patches, Patches)
        with T.serial(self._counts[axis] // WARP, unroll=False) as step:
            entry = step * WARP + lane
            image, at = patches.corner(self._tensors, bind(T.min(first_row + entry, rows - 1)))
            corner = Corner(bind(image), [bind(each) for each in at])
            with T.serial(count, unroll=False) as nth:
                tap, channel = unravel((first + nth) * TILE_K, [1, tap_depth(patches)])
                pixel, is_inside = patches.pixel(self._tensors, corner, tap)
                into = self._buffers[axis].ptr_to([self._pipeline.stage * _RUN + nth, entry])
                copy_async(into, self._tensors[grid.name].ptr_to([grid.index(pixel, channel)]), 4, is_inside)

    def wait_for(self, k_tile: ir.Expr, stride: int) -> None:
        """Each consumer calls this for every `stride`-th K tile."""
        if self.sharing:
            with when(k_tile % _RUN < stride):
                with when(self._holds_a_run > 0):
                    self._pipeline.consumer_release(self._pipeline.stage)
                    self._pipeline.advance()
                assign(self._holds_a_run, T.int32(1))
                self._pipeline.consumer_wait()

    def at(self, axis: int, k_tile: ir.Expr, row: Any) -> ir.Expr:
        return self._buffers[axis][self._pipeline.stage * _RUN + k_tile % _RUN, row // self.sharing[axis]]
