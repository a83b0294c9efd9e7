"""Hopper's copy engine, TMA, and the wait on the barriers that it reports to.

Extents and coordinates come innermost first, as PTX has them.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ..compat.im2col_maps import encode_im2col
from .layouts import SWIZZLE_BYTES
from .ptx import emit

ROW_ALIGNMENT = 16
MOST_AXES = 5
SHARED_MEMORY_BYTES = 227 * 1024

_WAIT = """
__device__ __forceinline__ void wait_for_phase(unsigned barrier, unsigned phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;"
               "@!done bra again; }" :: "r"(barrier), "r"(phase) : "memory");
}
"""
_SWIZZLES, _L2_PROMOTION_256B = {32: 1, 64: 2, 128: 3}, 3
_UNSIGNED_TYPES = {1: 0, 2: 1}  # the driver's numbers, by their bytes
_EVICT_FIRST = 0x12F0000000000000  # the L2 policy, as CUTLASS's CacheHintSm90 has it


def tensor_map(
    buffer: ir.Var,
    extents: Sequence[Any],
    strides: Sequence[ir.Expr],
    box_rows: Any,
    box_bytes: int = SWIZZLE_BYTES,
) -> ir.Expr:
    """On the host: describes a tensor that is copied in swizzled boxes. Gives its address.

    `strides` are those of every axis but the first, in elements. Loads past an edge give zeros, and stores
    past an edge are dropped.
    """
    item_bytes, rank = buffer.dtype.bits // 8, len(extents)
    handle = T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap").ty)
    shape = *extents, *(stride * item_bytes for stride in strides)
    box = box_bytes // item_bytes, box_rows, *[1] * (rank - 2)
    options = *[1] * rank, 0, _SWIZZLES[box_bytes], _L2_PROMOTION_256B, 0
    encode = "runtime.cuTensorMapEncodeTiled"
    T.evaluate(T.call_packed(encode, handle, str(buffer.dtype), rank, buffer.data, *shape, *box, *options))
    return T.address_of(handle)


def im2col_map(
    buffer: ir.Var,
    extents: Sequence[Any],
    corners: Sequence[Sequence[int]],
    steps: Sequence[int],
    pixels: int,
) -> ir.Expr:
    """On the host: describes dense images that are copied in boxes of 128 bytes of so many pixels.

    A box's pixels lie `steps` apart, between `corners` that count from an image's first pixel and its last.
    """
    item_bytes = buffer.dtype.bits // 8
    handle = T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap").ty)
    sizes = (T.Cast("int64", each) for each in extents[:-1])
    strides = list(itertools.accumulate(sizes, operator.mul, initial=T.int64(item_bytes)))[1:]
    tensor = _UNSIGNED_TYPES[item_bytes], len(extents), buffer.data, ("int64", extents), ("int64", strides)
    box = (
        *(("int32", each) for each in corners),
        SWIZZLE_BYTES // item_bytes,
        pixels,
        ("int32", [1, *steps, 1]),
    )
    encode_im2col([handle, *tensor, *box, 0, _SWIZZLES[SWIZZLE_BYTES], _L2_PROMOTION_256B, 0])
    return T.address_of(handle)


def prefetch_map(address: ir.Expr) -> None:
    emit("prefetch.tensormap", address)


def prefetch_to_l2(address: ir.Expr, at: Sequence[Any]) -> None:
    emit(f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global.tile", address, *at)


def load(
    into: ir.Expr, address: ir.Expr, at: Sequence[Any], barrier: ir.Expr, evict_first: bool = False
) -> None:
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if evict_first:
        emit(f"{name}.L2::cache_hint", into, address, *at, barrier, T.uint64(_EVICT_FIRST))
    else:
        emit(name, into, address, *at, barrier)


def load_im2col(
    into: ir.Expr, address: ir.Expr, at: Sequence[Any], shifts: Sequence[ir.Expr], barrier: ir.Expr
) -> None:
    """`at` is the first pixel's corner, and each pixel is read `shifts` past its own."""
    name = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
    emit(name, into, address, *at, barrier, *shifts)


def load_bytes(into: ir.Expr, source: ir.Expr, size: int, barrier: ir.Expr) -> None:
    """Copies a plain run of bytes, whose size and addresses are multiples of 16."""
    emit(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes",
        into,
        source,
        T.uint32(size),
        barrier,
    )


def store(source: ir.Expr, address: ir.Expr, at: Sequence[Any]) -> None:
    emit(f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.tile.bulk_group", address, *at, source)
    emit("cp.async.bulk.commit_group")


def wait_for_phase(barrier: ir.Expr, phase: ir.Expr) -> None:
    """Takes a barrier's address in shared memory. TVM's own wait takes only a pointer."""
    T.evaluate(T.cuda.func_call("wait_for_phase", barrier, phase, source_code=_WAIT))
