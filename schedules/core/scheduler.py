"""Tile schedulers, which give each block its tiles of the output."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics.ptx import assign, bind
from .groups import GroupTable, most_tiles
from .tensors import Tensors, ceil_div

Raster = Callable[[ir.Expr, Any, int], tuple[ir.Expr, ir.Expr]]  # one of those in core/raster.py


class WorkTile(NamedTuple):
    """A tile of the output, by its first element."""

    batch: Any
    row: Any
    column: Any
    # In a grouped GEMM the batch is the group, and the tile owns only the rows from `first` up to `end`.
    first: Any = None
    end: Any = None

    def owns(self, row: ir.Expr, m: Any) -> ir.Expr:
        """Whether the tile writes this row, in an output that has m rows."""
        return row < m if self.end is None else tirx.all(row >= self.first, row < self.end)


class TileScheduler:
    """Schedules the tiles of one matrix of M rows and N columns."""

    def __init__(self, shape: tuple[Any, int], tile: tuple[int, int], raster: Raster) -> None:
        self._tile, self._raster = tile, raster
        self._tiles_m, self._tiles_n = ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1])

    @property
    def tiles(self) -> Any:
        return self._tiles_m * self._tiles_n

    @property
    def most_tiles(self) -> Any:
        """The most tiles that there can be, as far as the host knows."""
        return self.tiles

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
    """Takes a batch's matrices one after another, so that the blocks at work share their operands in L2."""

    def __init__(self, batches: Any, shape: tuple[Any, int], tile: tuple[int, int], raster: Raster) -> None:
        super().__init__(shape, tile, raster)
        self._batches = batches

    @property
    def tiles(self) -> Any:
        return self._batches * super().tiles

    def work_tile(self, index: ir.Expr) -> WorkTile:
        batch = bind(T.truncdiv(index, super().tiles))
        return super().work_tile(index - batch * super().tiles)._replace(batch=batch)


class GroupedTileScheduler(TileScheduler):
    """For groups of rows, each with a matrix of its own to multiply by. A group with no rows has no tiles.

    A tile starts early enough to end within the M rows, since TMA is slow to fill rows past an edge.
    """

    def __init__(self, tensors: Tensors, groups: int, n: int, tile: tuple[int, int], raster: Raster) -> None:
        super().__init__((tensors.m, n), tile, raster)
        self._tensors, self._groups, self._n = tensors, groups, n

    @property
    def most_tiles(self) -> Any:
        return most_tiles(self._tensors.m, self._groups, self._tile[0]) * self._tiles_n

    def start(self, memory: ir.Var, block: ir.Expr, blocks: Any, thread: ir.Expr, threads: int) -> None:
        """The whole block calls this before what follows. `memory` is for a `GroupTable`."""
        self._table = GroupTable(self._tensors, self._groups, self._tile[0], memory)
        self._table.fill(thread)
        self._table.clear_the_rest(self._n, block, blocks, thread, threads)

    @property
    def tiles(self) -> Any:
        return self._table.tiles * self._tiles_n

    def work_tile(self, index: ir.Expr) -> WorkTile:
        group, (height, width) = self._table.group_of(bind(index // self._tiles_n)), self._tile
        own, tiles_m = index - group.first_tile * self._tiles_n, ceil_div(group.end - group.start, height)
        down, across = self._raster(bind(own), bind(tiles_m), self._tiles_n)
        first = bind(group.start + down * height)
        row = bind(T.min(first, T.max(self._tensors.m - height, 0)))
        return WorkTile(group.number, row, bind(across * width), first, group.end)
