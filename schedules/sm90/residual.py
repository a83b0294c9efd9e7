"""Brings a residual to the epilogue by TMA, as a few more stages of the operands' pipeline after a tile's K.

It then needs no shared memory of its own, and no consumer waits for global memory.
"""

import itertools
from collections.abc import Iterator, Sequence

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.layouts import SWIZZLE_BYTES, accumulator_position, swizzled
from ...intrinsics.mma import CHUNK_BYTES, ldmatrix, ldmatrix_source, load_words
from ...intrinsics.mma import ROWS as WARP_ROWS
from ...intrinsics.ptx import WARP, emit, register
from ...numerics.formats import BUILT_IN
from ..core.epilogue import Load
from ..core.matrix import Matrix
from ..core.scheduler import WorkTile
from ..core.tensors import item_bytes
from .epilogue import Output
from .loader import Box, TmaLoader, load_stage
from .pipeline import Pipeline


class ResidualLoader:
    """Made on the host. Each box is as tall as the tile, and 128 bytes wide."""

    def __init__(self, output: Output, load: Load, tile: tuple[int, int]) -> None:
        self.load, self._tile, self._dtype = load, tile, str(output.tensors[load.name].dtype)
        matrix = Matrix(load.name, BUILT_IN.get(self._dtype), (output.n, 1), CHUNK_BYTES)
        self._loader = TmaLoader(output.tensors, matrix, (output.m, output.n), tile[0])
        self._columns = range(0, tile[1], SWIZZLE_BYTES // item_bytes(self._dtype))

    @classmethod
    def of(cls, output: Output, tile: tuple[int, int]) -> "ResidualLoader | None":
        """A loader for the first auxiliary tensor that TMA can read, if there is one."""
        for load in output.epilogue.of_kind("auxiliary"):
            row_bytes = output.n * item_bytes(str(output.tensors[load.name].dtype))
            if load.is_dense and output.batches is None and row_bytes % CHUNK_BYTES == 0:
                return cls(output, load, tile)
        return None

    def borrow(self, pipeline: Pipeline, buffers: Sequence[ir.Var]) -> None:
        """Each buffer is (stages, rows, 128 bytes), and takes one box of a stage if it has the rows."""
        tall = [buffer for buffer in buffers if int(buffer.shape[1]) >= self._tile[0]]
        self._pipeline, starts = pipeline, range(0, len(self._columns), len(tall))
        self._stages = [list(zip(tall, self._columns[start:], strict=False)) for start in starts]

    def prefetch(self, tile: WorkTile) -> None:
        """Prefetches to L2 while the tile is multiplied.

        Otherwise all blocks would ask the memory at once.
        """
        with ptx.in_one_lane():
            for column in self._columns:
                self._loader.prefetch_to_l2(0, tile.row, tile.column + column)

    def produce(self, tile: WorkTile) -> None:
        pipeline = self._pipeline
        for stage in self._stages:
            pipeline.producer_acquire()
            with ptx.in_one_lane():
                boxes = [
                    Box(self._loader, buffer.ptr_to([pipeline.stage, 0, 0]), tile.row, tile.column + column)
                    for buffer, column in stage
                ]
                load_stage(pipeline, 0, boxes)
            pipeline.advance()

    def values(self, warp: ir.Expr, lane: ir.Expr) -> Iterator[ir.Expr]:
        """A consumer's values, in the order of its sums. It must ask for one from every stage."""
        pipeline = self._pipeline
        for stage in self._stages:
            pipeline.consumer_wait()
            words = [self._read(buffer, warp * WARP_ROWS, lane) for buffer, _ in stage]
            emit("fence.proxy.async.shared::cta")
            T.evaluate(T.cuda.warp_sync())
            pipeline.consumer_release_for_warp(pipeline.stage, lane)
            pipeline.advance()
            for word in itertools.chain(*words):
                yield from floats.unpack(word, self._dtype)

    def _read(self, buffer: ir.Var, top: ir.Expr, lane: ir.Expr) -> list[ir.Expr]:
        def pointer(row: ir.Expr, byte: ir.Expr) -> ir.Expr:
            return buffer.ptr_to([self._pipeline.stage, top + row, swizzled(row, byte)])

        if self._dtype != "float32":
            row, byte = ldmatrix_source(lane, is_b=False)
            starts = range(0, SWIZZLE_BYTES, 2 * CHUNK_BYTES)
            return [word for start in starts for word in ldmatrix(pointer(row, start + byte), is_b=False)]
        words = [register("uint32") for _ in range(WARP_ROWS * SWIZZLE_BYTES // 4 // WARP)]
        for index in range(0, len(words), 2):
            row, column = accumulator_position(lane, index)
            load_words("shared", words[index : index + 2], pointer(row, column * 4))
        return words
