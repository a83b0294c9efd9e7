"""Hopper's warpgroup matrix multiply, on tiles whose rows are 128 swizzled bytes of K."""

from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from .layouts import SWIZZLE_BYTES
from .ptx import PTX_TYPES, emit, pin

ROWS = 64
# The products that the tensor core adds, in its own 14 bits or so, between moves to float32.
TILE_K = 128
STEP_BYTES = 32
STEPS = SWIZZLE_BYTES // STEP_BYTES


def instruction(columns: int, a_dtype: str, b_dtype: str) -> str:
    depth = 32 if b_dtype.startswith("float8") else 16
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{PTX_TYPES[a_dtype]}.{PTX_TYPES[b_dtype]}"


def short_name(name: str) -> str:
    return name.replace("mma_async.sync.aligned.", "")


def descriptor(tile: ir.Expr, byte_offset: Any = 0) -> ir.Expr:
    """Describes the tile at `byte_offset` from a shared-memory pointer."""
    address = T.cuda.cvta_generic_to_shared(tile)
    # The address counts in 16 bytes. Inside a cluster its high bits hold the block's rank.
    low = ((address & T.uint32(0x3FFFF)) >> 4) + T.Cast("uint32", byte_offset // 16)
    rows_of_8_apart, swizzle_128b = (8 * SWIZZLE_BYTES // 16) << 32, 1 << 62
    return T.Cast("uint64", low) | T.uint64(swizzle_128b | rows_of_8_apart)


def multiply(name: str, sums: Sequence[ir.Expr], a: Sequence[ir.Expr], b: ir.Expr, keep_sums: Any) -> None:
    """Issues one instruction. `a` is one descriptor, or the four registers of a 16-bit fragment."""
    no_transpose = [0] if len(a) > 1 else []
    emit(name, *sums, *a, b, keep_sums, 1, 1, *no_transpose)


def multiply_tiles(
    name: str, sums: Sequence[ir.Expr], a: tuple[ir.Expr, Any], b: tuple[ir.Expr, Any], keep_sums: Any
) -> None:
    """Issues the FP8 product of two tiles, each given as a pointer and a byte offset."""
    emit("wgmma.fence.sync.aligned")
    for step in range(STEPS):
        a_step, b_step = (descriptor(tile, start + step * STEP_BYTES) for tile, start in (a, b))
        multiply(name, sums, [a_step], b_step, keep_sums if step == 0 else True)
    emit("wgmma.commit_group.sync.aligned")


def wait(sums: Sequence[ir.Expr], pending: int = 0) -> None:
    emit("wgmma.wait_group.sync.aligned", pending)
    for value in sums:
        pin(value)


def registers(array: ir.Var) -> list[ir.Expr]:
    return [array[index] for index in range(int(array.shape[0]))]
