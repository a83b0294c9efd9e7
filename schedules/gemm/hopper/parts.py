"""Which of Hopper's parts a GEMM needs, in either kernel."""

from typing import Any

from ....intrinsics.layouts import SWIZZLE_BYTES
from ...core.matrix import Matrix
from ...core.tensors import Tensors, ceil_div
from ...sm90.epilogue import Output
from ...sm90.loader import BatchedTmaLoader, TmaLoader
from ...sm90.scheduler import BatchedTileScheduler, Raster, TileScheduler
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


def scheduler(gemm: Gemm, tensors: Tensors, tile: tuple[int, int], raster: Raster) -> TileScheduler:
    if gemm.is_batched:
        return BatchedTileScheduler(gemm.batch_count(tensors), (tensors.m, gemm.n), tile, raster)
    return TileScheduler((tensors.m, gemm.n), tile, raster)


def loader(gemm: Gemm, tensors: Tensors, matrix: Matrix, rows: Any, tile_rows: int) -> TmaLoader:
    return (BatchedTmaLoader if gemm.is_batched else TmaLoader)(tensors, matrix, (rows, gemm.k), tile_rows)


def output(gemm: Gemm, tensors: Tensors) -> Output:
    batches = gemm.batch_count(tensors) if gemm.is_batched else None
    return Output(gemm.epilogue, tensors, tensors.m, gemm.n, batches)
