"""Which of Hopper's parts a GEMM needs, in either kernel."""

from typing import Any

from tvm import ir

from ....intrinsics.layouts import SWIZZLE_BYTES
from ...core.scheduler import WorkTile
from ...core.tensors import Tensors, ceil_div
from ...sm90.epilogue import Output
from ...sm90.loader import BatchedTmaLoader, Box, InsideTmaLoader, TmaLoader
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


def a_loader(gemm: Gemm, tensors: Tensors, tile_rows: int) -> TmaLoader:
    kind = InsideTmaLoader if gemm.groups else BatchedTmaLoader if gemm.is_batched else TmaLoader
    return kind(tensors, gemm.a, (tensors.m, gemm.k), tile_rows)


def b_loader(gemm: Gemm, tensors: Tensors, tile_rows: int) -> TmaLoader:
    """The tiles of a gated GEMM's second half may start at any row."""
    kind = BatchedTmaLoader if gemm.is_batched or gemm.groups else TmaLoader
    return kind(tensors, gemm.b, (gemm.n, gemm.k), tile_rows // gemm.parts_of_b, fills_edges=gemm.is_gated)


def rows_of_scales(gemm: Gemm, tensors: Tensors, tile: WorkTile) -> list[tuple[Any, Any]]:
    """For A and for B: the tile's first row in the grid of scales, and the end of its matrix there."""
    start = tile.batch * gemm.n if gemm.groups else 0
    return [(tile.row, tensors.m), (start + tile.column, start + gemm.n)]


def b_boxes(gemm: Gemm, loader: TmaLoader, tiles: ir.Var, stage: Any, tile: WorkTile, k: Any) -> list[Box]:
    """They fill a stage of `tiles`, which is (stages, rows, 128 bytes)."""
    rows = int(tiles.shape[1]) // gemm.parts_of_b
    return [
        Box(loader, tiles.ptr_to([stage, part * rows, 0]), tile.column + part * gemm.out_columns, k)
        for part in range(gemm.parts_of_b)
    ]


def output(gemm: Gemm, tensors: Tensors) -> Output:
    batches = gemm.batch_count(tensors) if gemm.is_batched else None
    return Output(
        gemm.epilogue, tensors, tensors.m, gemm.out_columns, batches, gemm.is_gated, bool(gemm.groups)
    )
