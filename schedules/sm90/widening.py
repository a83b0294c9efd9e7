"""Weight-only layers on Hopper: the weights are widened in registers, on their way to wgmma.

float32 activations are multiplied as three bfloat16 terms, which hold all 24 bits.
"""

import itertools

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import wgmma, widen
from ...intrinsics.layouts import SWIZZLE_BYTES, a_fragment_position, swizzled
from ...intrinsics.ptx import WARP, WARPGROUP, emit, register, when
from ...intrinsics.wgmma import TILE_K
from ...ops.linear import Linear
from ..core.tensors import Tensors, offset
from .mainloop import Steps

PANEL_K = 64  # of 16-bit values
_FLOAT32_TERMS = 3
_LOADS_IN_FLIGHT = 4


def panels(op: Linear) -> int:
    """The 128-byte columns that one K tile of the activations takes up in shared memory."""
    return {"float32": 2 * _FLOAT32_TERMS, "float16": 2, "bfloat16": 2}.get(op.x_dtype, 1)


def multiplied_dtype(op: Linear) -> str:
    return "float16" if op.x_dtype == "float16" else "bfloat16"


def copy_as_terms(
    op: Linear,
    tensors: Tensors,
    x_tiles: ir.Var,
    stage: ir.Expr,
    corner: tuple[ir.Expr, ir.Expr],
    thread: ir.Expr,
) -> None:
    """A warpgroup copies one tile of float32 activations, with zeros past the edges."""
    inner = thread % WARP * 4
    with T.serial(x_tiles.shape[2] // (4 * _LOADS_IN_FLIGHT)) as step:
        first = (step * 4 + thread % WARPGROUP // WARP) * _LOADS_IN_FLIGHT
        loaded = [[register("float32", T.float32(0)) for _ in range(4)] for _ in range(_LOADS_IN_FLIGHT)]
        for nth, four in enumerate(loaded):
            row, column = corner[0] + first + nth, corner[1] + inner
            with when(tirx.all(row < tensors.m, column < op.k)):
                emit("ld.global.v4.f32", *four, tensors["x"].ptr_to([offset(row, op.k, column)]))
        for nth, four in enumerate(loaded):
            for term, pairs in enumerate(widen.bfloat16_terms(four, _FLOAT32_TERMS)):
                byte = swizzled(first + nth, inner % PANEL_K * 2)
                into = x_tiles.ptr_to([stage, term * 2 + inner // PANEL_K, first + nth, byte])
                emit("st.shared.v2.b32", into, *pairs)
    emit("fence.proxy.async.shared::cta")


def widened_steps(
    op: Linear, w_tiles: ir.Var, stage: ir.Expr, x_start: ir.Expr, tokens: int, thread: ir.Expr
) -> Steps:
    fragments = []
    for index in range(TILE_K // 4):
        row, column = a_fragment_position(thread, index)
        codes = register("uint16")
        emit("ld.shared.b16", codes, w_tiles.ptr_to([stage, row, swizzled(row, column)]))
        fragments.append(widen.widen_pair(codes, op.w_dtype, multiplied_dtype(op)))
    needs_clamp = op.x_dtype == "float32" and op.w_dtype == "float8_e5m2"
    finite = [widen.clamp_bfloat16_pair(pair) for pair in fragments] if needs_clamp else fragments
    steps = []
    # The smallest terms go first, so that the tensor core's truncation costs the least.
    for panel, step in itertools.product(reversed(range(panels(op))), range(wgmma.STEPS)):
        first = (panel % 2 * wgmma.STEPS + step) * 4
        start = (stage * panels(op) + panel) * (tokens * SWIZZLE_BYTES) + step * wgmma.STEP_BYTES
        steps.append(
            ((fragments if panel < 2 else finite)[first : first + 4], wgmma.advanced(x_start, start))
        )
    return steps
