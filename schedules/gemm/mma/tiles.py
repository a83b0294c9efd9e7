"""The tiles of an mma kernel's output, each of which has a block to itself."""

from collections.abc import Callable

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics.ptx import when
from ...core.scheduler import GroupedTileScheduler, Raster, WorkTile
from ...core.tensors import Tensors
from ..problem import Gemm


class Tiles:
    def __init__(
        self, gemm: Gemm, tensors: Tensors, tile: tuple[int, int], raster: Raster, threads: int
    ) -> None:
        self._gemm, self._scheduler, self._threads = gemm, gemm.scheduler(tensors, tile, raster), threads
        self.blocks = self._scheduler.most_tiles

    def run(self, block: ir.Expr, thread: ir.Expr, body: Callable[[WorkTile, ir.Expr], None]) -> None:
        """`body` gets the block's tile and the thread, unless the groups leave no tile for this block."""
        if isinstance(self._scheduler, GroupedTileScheduler):
            table = T.alloc_shared((self._gemm.scheduler_words,), "int32")
            self._scheduler.start(table, block, self.blocks, thread, self._threads)
            with when(block < self._scheduler.tiles):
                body(self._scheduler.work_tile(block), thread)
        else:
            body(self._scheduler.work_tile(block), thread)
