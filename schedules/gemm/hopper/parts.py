"""Which of Hopper's parts a GEMM needs, in any of its kernels."""

import dataclasses
from typing import Any

from tvm import ir

from ....intrinsics import wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES
from ....numerics.formats import NATIVE
from ...core.matrix import Matrix
from ...core.scheduler import WorkTile
from ...core.tensors import Tensors, ceil_div
from ...core.windows import Patches, taps_of
from ...sm90.block_scales import is_promoted
from ...sm90.epilogue import Output
from ...sm90.im2col_loader import FilterLoader, Im2colLoader, tap_depth
from ...sm90.loader import BatchedTmaLoader, Box, InsideTmaLoader, TmaLoader
from ...sm90.widening import Widening
from ..problem import Gemm


def _is_plain_fp8(matrix: Matrix) -> bool:
    return matrix.format in NATIVE and (not matrix.scales or is_promoted(matrix.scales))


def is_mixed(gemm: Gemm) -> bool:
    """Whether B is widened in registers, as in a weight-only layer."""
    return gemm.b.item_bytes == 1 and not (_is_plain_fp8(gemm.a) and _is_plain_fp8(gemm.b))


def widening(gemm: Gemm) -> Widening:
    return Widening(gemm.b, gemm.a)


def converts_a(gemm: Gemm) -> bool:
    return is_mixed(gemm) and widening(gemm).copies_wide


def swapped_instruction(gemm: Gemm, tokens: int) -> str:
    """The instruction of a kernel in which B fills wgmma's rows."""
    dtypes = [widening(gemm).dtype] * 2 if is_mixed(gemm) else [gemm.b.dtype, gemm.a.dtype]
    return wgmma.instruction(tokens, *dtypes)


def has_block_scales(gemm: Gemm) -> bool:
    """Whether it has scales that are applied to the sums of each K tile."""
    return is_promoted(gemm.a.scales) or is_promoted(gemm.b.scales)


def tile_k(gemm: Gemm) -> int:
    return SWIZZLE_BYTES // gemm.b.item_bytes


def k_tiles(gemm: Gemm) -> int:
    depth = taps_of(gemm.a.window) * tap_depth(gemm.a) if isinstance(gemm.a, Patches) else gemm.k
    return ceil_div(depth, tile_k(gemm))


def promotes(gemm: Gemm) -> bool:
    """Whether each K tile's sums move to float32 registers. 16-bit products are added in float32 anyway."""
    is_fp8 = gemm.b.item_bytes == 1 and not is_mixed(gemm)
    loses_bits = gemm.a.item_bytes == 4 or (is_fp8 and gemm.accumulate == "float32")
    return loses_bits or has_block_scales(gemm)


def knobs(config: Any, original: int) -> dict[str, int]:
    """The knobs by which records name a config.

    Those after the `original` ones count only where they differ from their defaults.
    """
    fields = enumerate(dataclasses.fields(config))
    return {
        x.name: value
        for nth, x in fields
        if (value := getattr(config, x.name)) != x.default or nth < original
    }


def output_tile(gemm: Gemm, tile: tuple[int, int]) -> tuple[int, int]:
    """The output of a tile of sums. In a gated GEMM, each half of the sums comes from one half of B."""
    return tile[0], tile[1] // gemm.parts_of_b


def a_loader(gemm: Gemm, tensors: Tensors, tile_rows: int) -> TmaLoader:
    if isinstance(gemm.a, Patches):
        return Im2colLoader(tensors, gemm.a, tile_rows)
    kind = InsideTmaLoader if gemm.groups else BatchedTmaLoader if gemm.is_batched else TmaLoader
    return kind(tensors, gemm.a, (tensors.m, gemm.k), tile_rows)


def b_loader(gemm: Gemm, tensors: Tensors, tile_rows: int, row_bytes: int = SWIZZLE_BYTES) -> TmaLoader:
    """The tiles of a gated GEMM's second half may start at any row."""
    if isinstance(gemm.a, Patches) and tap_depth(gemm.a) > gemm.a.channels:
        return FilterLoader(tensors, gemm.b, gemm.a, gemm.n, tile_rows)
    kind = BatchedTmaLoader if gemm.is_batched or gemm.groups else TmaLoader
    return kind(tensors, gemm.b, (gemm.n, gemm.k), tile_rows // gemm.parts_of_b, gemm.is_gated, row_bytes)


def rows_of_scales(gemm: Gemm, tensors: Tensors, tile: WorkTile) -> list[tuple[Any, Any]]:
    """For A and for B: the tile's first row in the grid of scales, and the end of its matrix there."""
    start = tile.batch * gemm.n if gemm.groups else 0
    return [(tile.row, tensors.m), (start + tile.column, start + gemm.n)]


def b_boxes(gemm: Gemm, loader: TmaLoader, tiles: ir.Var, stage: Any, tile: WorkTile, k: Any) -> list[Box]:
    """The copies that fill a stage of `tiles`, which is (stages, rows, bytes)."""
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
