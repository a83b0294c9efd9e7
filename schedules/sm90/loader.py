"""Loaders, which bring an operand's tiles to shared memory by TMA. They are made on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import tma
from ...intrinsics.layouts import SWIZZLE_BYTES
from ..core.matrix import BatchAxis, Matrix
from ..core.tensors import Tensors, offset
from .pipeline import Pipeline


class TmaLoader:
    """For a K-major matrix of this `shape`.

    TMA is slow to fill rows past an edge, so the last tile has a tensor map of its own, with a shorter box.
    The rest of that tile keeps what it held before. One that `fills_edges` takes tiles at any row, even a
    negative one, and gives zeros outside the matrix.
    """

    def __init__(
        self,
        tensors: Tensors,
        matrix: Matrix,
        shape: tuple[Any, Any],
        tile_rows: int,
        fills_edges: bool = False,
        row_bytes: int = SWIZZLE_BYTES,
    ) -> None:
        (rows, k), self._matrix, self._tile_rows = shape, matrix, tile_rows
        self._rows, last_rows, outer = rows, (rows - 1) % tile_rows + 1, self._outer_axes()
        self._row_bytes, extents = row_bytes, (matrix.stored(k), rows, *(axis.extent for axis in outer))
        strides = [offset(0, 0, each) for each in (matrix.strides[0], *(axis.stride for axis in outer))]
        is_whole = fills_edges or (isinstance(rows, int) and last_rows == tile_rows)
        boxes = [tile_rows] if is_whole else [tile_rows, last_rows]
        self._maps = [tma.tensor_map(tensors[matrix.name], extents, strides, box, row_bytes) for box in boxes]

    def _outer_axes(self) -> Sequence[BatchAxis]:
        return ()

    def _coordinates(self, batch: Any, row: ir.Expr, k: Any) -> list[Any]:
        return [self._matrix.stored(k), row]

    def _map(self, row: ir.Expr) -> ir.Expr:
        return (
            self._maps[0]
            if len(self._maps) == 1
            else T.Select(row + self._tile_rows <= self._rows, *self._maps)
        )

    def bytes_at(self, row: ir.Expr) -> ir.Expr:
        """The bytes of one box, in the tile that starts at this row."""
        rows = self._tile_rows if len(self._maps) == 1 else T.min(self._tile_rows, self._rows - row)
        return rows * self._row_bytes

    def prefetch_map(self, row: ir.Expr) -> None:
        tma.prefetch_map(self._map(row))

    def prefetch_to_l2(self, batch: Any, row: ir.Expr, k: Any) -> None:
        tma.prefetch_to_l2(self._map(row), self._coordinates(batch, row, k))

    def load(
        self, into: ir.Expr, batch: Any, row: ir.Expr, k: Any, barrier: ir.Expr, evict_first: bool = False
    ) -> None:
        tma.load(into, self._map(row), self._coordinates(batch, row, k), barrier, evict_first)


class BatchedTmaLoader(TmaLoader):
    """The batch's axes are further axes of the tensor map, so no tile reaches into the next matrix."""

    MOST_AXES = tma.MOST_AXES - 2

    def _outer_axes(self) -> Sequence[BatchAxis]:
        return self._matrix.own_batch_axes[::-1]

    def _coordinates(self, batch: Any, row: ir.Expr, k: Any) -> list[Any]:
        return [self._matrix.stored(k), row, *reversed(self._matrix.coordinates(batch))]


class InsideTmaLoader(TmaLoader):
    """For tiles that start at any row, and end within the matrix unless that is shorter than a tile."""

    def __init__(self, tensors: Tensors, matrix: Matrix, shape: tuple[Any, Any], tile_rows: int) -> None:
        super().__init__(tensors, matrix, shape, T.min(tile_rows, shape[0]), fills_edges=True)


class Box(NamedTuple):
    """One copy of a stage: a K tile's bytes of each of a tile's rows."""

    loader: TmaLoader
    into: ir.Expr
    row: Any
    k: Any
    evict_first: bool = False  # asks L2 to drop it first, for data that no other block reads


def load_stage(pipeline: Pipeline, batch: Any, boxes: Sequence[Box], more_bytes: int = 0) -> None:
    """One lane of the producer fills the stage that it has acquired. It may then copy `more_bytes` itself."""
    pipeline.producer_expect(sum(box.loader.bytes_at(box.row) for box in boxes) + more_bytes)
    for box in boxes:
        box.loader.load(box.into, batch, box.row, box.k, pipeline.barrier, box.evict_first)
