"""Which of Hopper's parts a GEMM needs, in either kernel."""

from typing import Any

from tvm import ir

from ....intrinsics.layouts import SWIZZLE_BYTES
from ...core.matrix import Matrix
from ...core.tensors import Tensors, ceil_div
from ...sm90.epilogue import Output
from ...sm90.loader import BatchedTmaLoader, Box, TmaLoader
from ...sm90.scheduler import BatchedTileScheduler, Raster, TileScheduler, WorkTile
from ..problem import Gemm


def is_mixed(gemm: Gemm) -> bool:
    """Whether A is wider than B, as in a weight-only layer."""
    return gemm.a.item_bytes > gemm.b.item_bytes


def tile_k(gemm: Gemm) -> int:
    return SWIZZLE_BYTES // gemm.b.item_bytes


def k_tiles(gemm: Gemm) -> int:
    return ceil_div(gemm.k, tile_k(gemm))


def promotes(gemm: Gemm) -> bool:
    """Whether each K tile's sums move to float32 registers. 16-bit products are added in float32 anyway."""
    loses_bits = gemm.a.format is None or (gemm.a.item_bytes == 1 and gemm.accumulate == "float32")
    return loses_bits or bool(gemm.a.scales or gemm.b.scales)


def output_tile(gemm: Gemm, tile: tuple[int, int]) -> tuple[int, int]:
    """Of a tile of sums. In a gated GEMM, each half of its columns comes from one half of B."""
    return tile[0], tile[1] // gemm.parts_of_b


def scheduler(gemm: Gemm, tensors: Tensors, tile: tuple[int, int], raster: Raster) -> TileScheduler:
    shape, tile = (tensors.m, gemm.out_columns), output_tile(gemm, tile)
    if gemm.is_batched:
        return BatchedTileScheduler(gemm.batch_count(tensors), shape, tile, raster)
    return TileScheduler(shape, tile, raster)


def loader(gemm: Gemm, tensors: Tensors, matrix: Matrix, rows: Any, tile_rows: int) -> TmaLoader:
    return (BatchedTmaLoader if gemm.is_batched else TmaLoader)(tensors, matrix, (rows, gemm.k), tile_rows)


def b_loader(gemm: Gemm, tensors: Tensors, tile_rows: int) -> TmaLoader:
    if gemm.is_gated:  # the second half's tiles may start at any row
        return TmaLoader(tensors, gemm.b, (gemm.n, gemm.k), tile_rows // 2, fills_edges=True)
    return loader(gemm, tensors, gemm.b, gemm.n, tile_rows)


def b_boxes(gemm: Gemm, loader: TmaLoader, tiles: ir.Var, stage: Any, tile: WorkTile, k: Any) -> list[Box]:
    """They fill a stage of `tiles`, which is (stages, rows, 128 bytes)."""
    rows = int(tiles.shape[1]) // gemm.parts_of_b
    return [
        Box(loader, tiles.ptr_to([stage, part * rows, 0]), tile.column + part * gemm.out_columns, k)
        for part in range(gemm.parts_of_b)
    ]


def output(gemm: Gemm, tensors: Tensors) -> Output:
    batches = gemm.batch_count(tensors) if gemm.is_batched else None
    return Output(gemm.epilogue, tensors, tensors.m, gemm.out_columns, batches, gemm.is_gated)
