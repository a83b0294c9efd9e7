"""Mixed inputs: FP8 is widened in registers, on its way to wgmma, to meet a wider operand in shared memory.

A float32 operand is multiplied as three bfloat16 terms, which hold all 24 bits.
"""

import itertools
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import wgmma, widen
from ...intrinsics.layouts import SWIZZLE_BYTES, a_fragment_position, swizzled
from ...intrinsics.ptx import WARP, WARPGROUP, emit, register, when
from ...intrinsics.wgmma import TILE_K
from ..core.matrix import Matrix
from ..core.tensors import Tensors
from .accumulator import Steps

PANEL_K = 64  # of 16-bit values
_FLOAT32_TERMS = 3
_LOADS_IN_FLIGHT = 4


def panels(wide_dtype: str) -> int:
    """The 128-byte columns that one K tile of the wide operand takes up in shared memory."""
    return 2 * _FLOAT32_TERMS if wide_dtype == "float32" else 2


def multiplied_dtype(wide_dtype: str) -> str:
    return "float16" if wide_dtype == "float16" else "bfloat16"


def copy_as_terms(
    tensors: Tensors,
    matrix: Matrix,
    shape: tuple[Any, int],
    corner: tuple[Any, ir.Expr, ir.Expr],
    tiles: ir.Var,
    stage: ir.Expr,
    thread: ir.Expr,
) -> None:
    """A warpgroup copies the float32 tile that starts at a batch, a row and k, with zeros past the edges."""
    inner = thread % WARP * 4
    with T.serial(tiles.shape[2] // (4 * _LOADS_IN_FLIGHT)) as step:
        first = (step * 4 + thread % WARPGROUP // WARP) * _LOADS_IN_FLIGHT
        loaded = [[register("float32", T.float32(0)) for _ in range(4)] for _ in range(_LOADS_IN_FLIGHT)]
        for nth, four in enumerate(loaded):
            row, k = corner[1] + first + nth, corner[2] + inner
            with when(tirx.all(row < shape[0], k < shape[1])):
                emit(
                    "ld.global.v4.f32", *four, tensors[matrix.name].ptr_to([matrix.index(corner[0], row, k)])
                )
        for nth, four in enumerate(loaded):
            for term, pairs in enumerate(widen.bfloat16_terms(four, _FLOAT32_TERMS)):
                byte = swizzled(first + nth, inner % PANEL_K * 2)
                emit(
                    "st.shared.v2.b32",
                    tiles.ptr_to([stage, term * 2 + inner // PANEL_K, first + nth, byte]),
                    *pairs,
                )
    emit("fence.proxy.async.shared::cta")


def widened_steps(
    dtypes: tuple[str, str],
    tiles: ir.Var,
    stage: ir.Expr,
    wide_start: ir.Expr,
    wide_rows: int,
    thread: ir.Expr,
) -> Steps:
    """`dtypes` are those of the FP8 operand, which lies in `tiles`, and of the wide one."""
    (narrow, wide), fragments = dtypes, []
    for index in range(TILE_K // 4):
        row, column = a_fragment_position(thread, index)
        codes = register("uint16")
        emit("ld.shared.b16", codes, tiles.ptr_to([stage, row, swizzled(row, column)]))
        fragments.append(widen.widen_pair(codes, narrow, multiplied_dtype(wide)))
    needs_clamp = dtypes == ("float8_e5m2", "float32")
    finite = [widen.clamp_bfloat16_pair(pair) for pair in fragments] if needs_clamp else fragments
    steps = []
    # The smallest terms go first, so that the tensor core's truncation costs the least.
    for panel, step in itertools.product(reversed(range(panels(wide))), range(wgmma.STEPS)):
        first = (panel % 2 * wgmma.STEPS + step) * 4
        start = (stage * panels(wide) + panel) * (wide_rows * SWIZZLE_BYTES) + step * wgmma.STEP_BYTES
        steps.append(
            ((fragments if panel < 2 else finite)[first : first + 4], wgmma.advanced(wide_start, start))
        )
    return steps
