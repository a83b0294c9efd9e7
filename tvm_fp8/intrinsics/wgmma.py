"""Hopper's warpgroup matrix multiply, on tiles whose rows are 128 swizzled bytes of K."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import ir
from tvm.script import tirx as T

from .layouts import SWIZZLE_BYTES
from .ptx import PTX_TYPES, emit, pin, warp_uniform

ROWS = 64
# The FP8 products that the tensor core adds, in its own 14 bits or so, between moves to float32.
TILE_K = 128
STEP_BYTES = 32
STEPS = SWIZZLE_BYTES // STEP_BYTES


def instruction(columns: int, a_dtype: str, b_dtype: str) -> str:
    depth = 32 if b_dtype.startswith("float8") else 16
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{PTX_TYPES[a_dtype]}.{PTX_TYPES[b_dtype]}"


def short_name(name: str) -> str:
    return name.replace("mma_async.sync.aligned.", "")


def position(pointer: ir.Expr) -> ir.Expr:
    """The address of a tile in shared memory, in the 16-byte units that a descriptor counts in."""
    # Inside a cluster, the high bits of an address hold the block's rank.
    return warp_uniform((T.cuda.cvta_generic_to_shared(pointer) & T.uint32(0x3FFFF)) >> 4)


def advanced(start: ir.Expr, byte_offset: Any) -> ir.Expr:
    return start + T.Cast("uint32", byte_offset // 16)


def descriptor(start: ir.Expr, byte_offset: Any = 0, panel_bytes: int = 0) -> ir.Expr:
    """`panel_bytes` is for a tile whose rows run across K. It leads from 128 bytes of a row to the next."""
    rows_of_8_apart, swizzle_128b = (8 * SWIZZLE_BYTES // 16) << 32, 1 << 62
    fields = swizzle_128b | rows_of_8_apart | (panel_bytes // 16) << 16
    return T.Cast("uint64", advanced(start, byte_offset)) | T.uint64(fields)


class Row(NamedTuple):
    """A B of one row, in plain order from this `position`. Each further row starts 16 bytes later."""

    start: ir.Expr

    @property
    def descriptor(self) -> ir.Expr:
        return T.Cast("uint64", self.start) | T.uint64(1 << 32 | 1 << 16)


def multiply(
    name: str,
    sums: Sequence[ir.Expr],
    a: Sequence[ir.Expr],
    b: ir.Expr,
    keep_sums: Any,
    transposes_b: bool = False,
) -> None:
    """Issues one instruction. `a` is one descriptor, or the four registers of a fragment."""
    # Only a 16-bit instruction can transpose, and only those operands that lie in shared memory.
    transposes = [*[0] * (len(a) == 1), int(transposes_b)] if name.endswith("f16") else []
    emit(name, *sums, *a, b, keep_sums, 1, 1, *transposes)


def wait(sums: Sequence[ir.Expr], pending: int = 0) -> None:
    emit("wgmma.wait_group.sync.aligned", pending)
    for value in sums:
        pin(value)


def registers(columns: int) -> list[ir.Expr]:
    """A thread's share of the sums of a tile."""
    array = T.alloc_local((columns // 2,), "float32")
    return [array[index] for index in range(columns // 2)]
