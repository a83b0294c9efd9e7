"""Tile schedulers, which give each block its tiles of the output."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics.ptx import assign, bind
from ..core.tensors import ceil_div

Raster = Callable[[ir.Expr, Any, int], tuple[ir.Expr, ir.Expr]]  # one of those in core/raster.py


class WorkTile(NamedTuple):
    """A tile of the output, by its first element."""

    batch: Any
    row: Any
    column: Any


class TileScheduler:
    """For one matrix of M rows and N columns."""

    def __init__(self, shape: tuple[Any, int], tile: tuple[int, int], raster: Raster) -> None:
        self._tile, self._raster = tile, raster
        self._tiles_m, self._tiles_n = ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1])

    @property
    def tiles(self) -> Any:
        return self._tiles_m * self._tiles_n

    def work_tile(self, index: ir.Expr) -> WorkTile:
        down, across = self._raster(index, self._tiles_m, self._tiles_n)
        return WorkTile(0, bind(down * self._tile[0]), bind(across * self._tile[1]))

    @contextlib.contextmanager
    def persistent_loop(self, index: ir.Expr, blocks: Any) -> Iterator[None]:
        """Runs its body for each of a block's tiles. `index` is a register, at first the block's number."""
        with T.While(index < self.tiles):
            yield
            assign(index, index + blocks)


class BatchedTileScheduler(TileScheduler):
    """For several such matrices, one after another, so that the blocks at work share their operands in L2."""

    def __init__(self, batches: Any, shape: tuple[Any, int], tile: tuple[int, int], raster: Raster) -> None:
        super().__init__(shape, tile, raster)
        self._batches = batches

    @property
    def tiles(self) -> Any:
        return self._batches * super().tiles

    def work_tile(self, index: ir.Expr) -> WorkTile:
        batch = bind(T.truncdiv(index, super().tiles))
        return super().work_tile(index - batch * super().tiles)._replace(batch=batch)
