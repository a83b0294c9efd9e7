"""TensorIntrins with which a warpgroup computes C[64, 128] += A[64, K] @ B[128, K].T, for 128 bytes of K.

Fragments are as in `tensorize.py`, with 128 lanes. A tile in shared memory is made of core matrices, 8 rows
of 16 bytes each. They need no swizzle, which `transform_layout` could not express.
"""

import functools
from collections.abc import Callable
from typing import Any

from tvm import DataType, ir
from tvm.script import tirx as T

from . import wgmma
from .layouts import SWIZZLE_BYTES, accumulator_owner, accumulator_position
from .mma import CHUNK_BYTES
from .ptx import PTX_TYPES, WARPGROUP, assign, emit, keep_order, pin, register
from .tensorize import matched, registered, set_words, words_of
from .wgmma import ROWS
from .widen import widen_pair

COLUMNS = 128
_SUMS, _HELD = ROWS * COLUMNS // WARPGROUP, 32  # a thread's sums, and its 16-bit values of A
_CORE_ROWS, _CHUNKS = 8, SWIZZLE_BYTES // CHUNK_BYTES


def depth_of(dtype: str) -> int:
    return SWIZZLE_BYTES // DataType(dtype).itemsize


def _in_cores(row: Any, k: Any, dtype: str) -> tuple:
    run = depth_of(dtype) // _CHUNKS
    return row // _CORE_ROWS, k // run, row % _CORE_ROWS, k % run


def fragment_layout(columns: int) -> Callable[[Any, Any], tuple]:
    return lambda i, j: (i // ROWS, j // columns, *accumulator_owner(i % ROWS, j % columns))


def shared_layout(dtype: str) -> Callable[[Any, Any], tuple]:
    return lambda i, k: (k // depth_of(dtype), *_in_cores(i, k % depth_of(dtype), dtype))


def _shared_tile(handle: ir.Var, rows: int, dtype: str, scope: str) -> ir.Var:
    run = depth_of(dtype) // _CHUNKS
    strides = [T.int32(), T.int32(), run, 1]
    return matched(handle, (rows // _CORE_ROWS, _CHUNKS, _CORE_ROWS, run), dtype, scope, strides=strides)


def _whole(buffer: ir.Var) -> Any:
    return buffer[tuple(slice(0, each) for each in buffer.shape)]


def _descriptors(tile: ir.Var, first_row: int = 0) -> list[ir.Expr]:
    """A descriptor for each step. Its fields lead to the next core matrix along K, and to the next 8 rows."""
    start = wgmma.position(tile.access_ptr("r"))
    down, across = (stride * tile.dtype.itemsize for stride in list(tile.strides)[:2])
    fields = T.Cast("uint64", down // 16) << T.uint64(32) | T.Cast("uint64", across // 16) << T.uint64(16)
    offsets = (
        first_row // _CORE_ROWS * down + step * (wgmma.STEP_BYTES // CHUNK_BYTES) * across
        for step in range(wgmma.STEPS)
    )
    return [T.Cast("uint64", wgmma.advanced(start, offset)) | fields for offset in offsets]


def _columns_at_once(dtype: str) -> int:
    """FP8 is promoted half a tile at a time, which leaves the registers for four warpgroups on an SM."""
    return COLUMNS // 2 * DataType(dtype).itemsize


def _multiply(name: str, a: ir.Var, b: ir.Var, c: ir.Var) -> None:
    if a.scope() == "local":
        words = [register("uint32", each) for each in words_of(a)]
        steps = [words[start : start + 4] for start in range(0, len(words), 4)]
    else:
        steps = [[each] for each in _descriptors(a)]
    sums, columns = [c[0, index] for index in range(_SUMS)], _columns_at_once(str(b.dtype))
    # The FP8 instruction keeps about 14 bits, so each tile's products are added to the sums in float32.
    is_promoted = b.dtype.bits == 8
    for value in [] if is_promoted else sums:
        pin(value)
    emit("fence.proxy.async.shared::cta")  # plain stores wrote the tiles
    for first in range(0, COLUMNS, columns):
        # Each half has registers of its own. If they shared them, ptxas 13.0 would take both halves' first
        # `0 + partial` for one value in an unrolled loop, and drop half of the products.
        tiles, partial = _descriptors(b, first), wgmma.registers(columns) if is_promoted else sums
        emit("wgmma.fence.sync.aligned")
        for step, operands in enumerate(zip(steps, tiles, strict=True)):
            wgmma.multiply(name, partial, *operands, step > 0 or not is_promoted)
        emit("wgmma.commit_group.sync.aligned")
        wgmma.wait(partial)
        for total, part in zip(sums[first // 2 :], partial, strict=False) if is_promoted else []:
            assign(total, total + part)
            pin(total)
        if first + columns < COLUMNS:
            # Otherwise ptxas overlaps the halves, and takes too many registers for two blocks to share an SM.
            keep_order()


@functools.cache
def register_multiply(a_dtype: str, b_dtype: str, scope: str, holds_a: bool) -> str:
    name, depth = wgmma.instruction(_columns_at_once(b_dtype), a_dtype, b_dtype), depth_of(b_dtype)

    def operand_a(handle: ir.Var) -> ir.Var:
        if holds_a:
            return matched(handle, (WARPGROUP, _HELD), a_dtype, "local")
        return _shared_tile(handle, ROWS, a_dtype, scope)

    def product(a: ir.Var, b: ir.Var, i: ir.Expr, j: ir.Expr, k: ir.Expr) -> ir.Expr:
        x = a[accumulator_owner(i, k) if holds_a else _in_cores(i, k, a_dtype)]
        return x.astype("float32") * b[_in_cores(j, k, b_dtype)].astype("float32")

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def multiply(left: T.handle, right: T.handle, result: T.handle) -> None:
            a = operand_a(left)
            b = _shared_tile(right, COLUMNS, b_dtype, scope)
            c = matched(result, (WARPGROUP, _SUMS), "float32", "local")
            with T.sblock("root"):
                T.reads(_whole(c), _whole(a), _whole(b))
                T.writes(_whole(c))
                if describes:
                    for row, column, step in T.grid(ROWS, COLUMNS, depth):
                        with T.sblock("multiply"):
                            i, j, k = T.axis.remap("SSR", [row, column, step])
                            at = T.meta_var(accumulator_owner(i, j))
                            c[at[0], at[1]] += product(a, b, i, j, k)
                else:
                    for _ in T.thread_binding(WARPGROUP, "threadIdx.x"):
                        with T.serial(1):  # or a software pipeline would take each statement for a stage
                            _multiply(name, a, b, c)

        return multiply

    return registered(f"{wgmma.short_name(name)}_{'local' if holds_a else scope}_{scope}", define)


def _load(tile: ir.Var, fragment: ir.Var, thread: ir.Expr) -> None:
    """B keeps K in its order, so a thread takes its FP8 codes two at a time."""
    is_wide, words = tile.dtype.bits == 16, []
    for index in range(0, _HELD, 2):
        row, column = accumulator_position(thread, index)
        pair = register("uint32" if is_wide else "uint16")
        pointer = tile.access_ptr("r", offset=row * tile.strides[0] + column)
        emit(f"ld.{tile.scope().removesuffix('.dyn')}.b{2 * tile.dtype.bits}", pair, pointer)
        words.append(pair if is_wide else widen_pair(pair, str(tile.dtype), str(fragment.dtype)))
    set_words(fragment, words)


@functools.cache
def register_load(source_dtype: str, dtype: str, scope: str) -> str:
    depth = depth_of(dtype)

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def load(source: T.handle, result: T.handle) -> None:
            pitch = T.int32()
            tile = matched(source, (ROWS, depth), source_dtype, scope, strides=[pitch, 1])
            fragment = matched(result, (WARPGROUP, _HELD), dtype, "local")
            with T.sblock("root"):
                T.reads(_whole(tile))
                T.writes(_whole(fragment))
                if describes:
                    for row, column in T.grid(ROWS, depth):
                        with T.sblock("load"):
                            i, k = T.axis.remap("SS", [row, column])
                            at = T.meta_var(accumulator_owner(i, k))
                            fragment[at[0], at[1]] = tile[i, k].astype(dtype)
                else:
                    for thread in T.thread_binding(WARPGROUP, "threadIdx.x"):
                        _load(tile, fragment, thread)

        return load

    return registered(f"wgmma_load_{scope}_{PTX_TYPES[source_dtype]}_{PTX_TYPES[dtype]}", define)
