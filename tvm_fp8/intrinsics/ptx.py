"""Emitting PTX from plain Python, inside a TVMScript function."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm import ir
from tvm.script import tirx as T

WARP = 32
WARPGROUP = 128

PTX_TYPES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float16": "f16", "bfloat16": "bf16"}

_PIN = '__device__ __forceinline__ void pin(float& r) { asm volatile("" : "+f"(r) :: "memory"); }'


def emit(instruction: str, *operands: Any) -> None:
    T.evaluate(T.ptx[instruction](*operands))


def register(dtype: str, value: ir.Expr | None = None) -> ir.Expr:
    """A new register, for an instruction to write to."""
    buffer = T.alloc_local((1,), dtype)
    if value is not None:
        assign(buffer[0], value)
    return buffer[0]


def assign(element: ir.TensorLoad, value: ir.Expr) -> None:
    T.buffer_store(element.source, value, list(element.indices))


def bind(value: ir.Expr) -> ir.Expr:
    """Evaluates once, here. TVM's simplifier would copy a plain binding to each of its uses."""
    return register(str(value.ty.dtype), value)


@contextlib.contextmanager
def when(condition: ir.Expr) -> Iterator[None]:
    """TVMScript's `if`, for plain Python."""
    with T.If(condition), T.Then():
        yield


def permute_bytes(low: ir.Expr, high: ir.Expr, selector: int) -> ir.Expr:
    """Each hexadecimal digit of `selector` picks one of the eight bytes."""
    result = register("uint32")
    emit("prmt.b32", result, low, high, T.uint32(selector))
    return result


def pin(value: ir.Expr) -> None:
    """Keeps the compiler from moving reads of an accumulator ahead of the wait for it.

    TVM's own `wgmma.noop_barrier` raises.
    """
    T.evaluate(T.cuda.func_call("pin", value, source_code=_PIN))


def warp_uniform(value: ir.Expr) -> ir.Expr:
    """Lane 0's value, which the compiler then knows to be the same in the whole warp."""
    result = register("int32")
    emit("shfl_sync.idx.b32", result, value, T.uint32(0), T.uint32(WARP - 1), T.uint32(0xFFFFFFFF))
    return result


def exchange(value: ir.Expr, lane_mask: Any) -> ir.Expr:
    """The uint32 value of the lane whose number differs from this one's by `lane_mask`."""
    result = register("uint32")
    emit(
        "shfl_sync.bfly.b32",
        result,
        value,
        T.Cast("uint32", lane_mask),
        T.uint32(WARP - 1),
        T.uint32(0xFFFFFFFF),
    )
    return result


def load_float(buffer: ir.Var, index: Any) -> ir.Expr:
    """A global load, as float32, that stays behind `griddepcontrol.wait`.

    The compiler is free to hoist a plain load of read-only memory above that wait.
    """
    dtype = str(buffer.dtype)
    bits = 32 if dtype == "float32" else 16
    raw = register(f"uint{bits}")
    emit(f"ld.global.b{bits}", raw, buffer.ptr_to([index]))
    return T.reinterpret(dtype, raw).astype("float32")


def cluster_address(pointer: ir.Expr, rank: Any) -> ir.Expr:
    """Where `pointer` lies in the shared memory of another block of the cluster."""
    address = register("uint32")
    emit("mapa.shared::cluster.u32", address, T.cuda.cvta_generic_to_shared(pointer), T.Cast("uint32", rank))
    return address


def cluster_sync() -> None:
    """TVM's own `cluster_sync` lets the compiler move memory accesses across it."""
    emit("barrier.cluster.arrive.release")
    emit("barrier.cluster.wait.acquire")
