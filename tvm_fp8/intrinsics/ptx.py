"""Emitting PTX from plain Python, inside a TVMScript function."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

WARP = 32
WARPGROUP = 128

PTX_TYPES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float16": "f16", "bfloat16": "bf16"}

_PIN = '__device__ __forceinline__ void pin(float& r) { asm volatile("" : "+f"(r) :: "memory"); }'
_KEEP_ORDER = '__device__ __forceinline__ void keep_order() { asm volatile("pmevent 0;"); }'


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


def in_one_lane() -> contextlib.AbstractContextManager[None]:
    """A whole warp must get here. Unlike a test of the lane, it lets the compiler issue TMA with no loop."""
    return when(T.cuda.elect_sync() != 0)


def in_any_lane(condition: ir.Expr) -> ir.Expr:
    """The whole warp gets the same answer, so a branch on it skips its body."""
    return T.cuda.any_sync(T.uint32(0xFFFFFFFF), condition) != 0


def wait_for_kernel_before() -> None:
    """The wait of a dependent launch. It also lets the next kernel start."""
    emit("griddepcontrol.launch_dependents")
    emit("griddepcontrol.wait")


def either(condition: ir.Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


def permute_bytes(low: ir.Expr, high: ir.Expr, selector: Any) -> ir.Expr:
    """Each hexadecimal digit of `selector` picks one of the eight bytes, or with 8 added, its sign."""
    result = register("uint32")
    emit("prmt.b32", result, low, high, T.uint32(selector) if isinstance(selector, int) else selector)
    return result


def pin(value: ir.Expr) -> None:
    """Keeps the compiler from moving reads of an accumulator ahead of the wait for it.

    TVM's own `wgmma.noop_barrier` raises.
    """
    T.evaluate(T.cuda.func_call("pin", value, source_code=_PIN))


def keep_order() -> None:
    """ptxas moves no instruction across this one, which does nothing but count an event for a profiler."""
    T.evaluate(T.cuda.func_call("keep_order", source_code=_KEEP_ORDER))


def from_lane(value: ir.Expr, lane: Any) -> ir.Expr:
    result = register(str(value.ty.dtype))
    emit("shfl_sync.idx.b32", result, value, T.Cast("uint32", lane), T.uint32(WARP - 1), T.uint32(0xFFFFFFFF))
    return result


def from_neighbour(value: ir.Expr, member: int, lanes: int) -> ir.Expr:
    """The value of one `member` of each group of neighbouring lanes, whose size is a power of two."""
    result, groups = register(str(value.ty.dtype)), T.uint32((WARP - lanes) << 8 | WARP - 1)
    emit("shfl_sync.idx.b32", result, value, T.uint32(member), groups, T.uint32(0xFFFFFFFF))
    return result


def warp_uniform(value: ir.Expr) -> ir.Expr:
    """Lane 0's value, which the compiler then knows to be the same in the whole warp."""
    return from_lane(value, 0)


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


def reduce_in_warp(kind: str, value: ir.Expr) -> ir.Expr:
    """Gives every lane the "add", "min" or "max" of an int32 or a uint32 over the whole warp."""
    result = register(dtype := str(value.ty.dtype))
    emit(f"redux_sync.{kind}.{'u32' if dtype == 'uint32' else 's32'}", result, value, T.uint32(0xFFFFFFFF))
    return result


def count_in_warp(size: ir.Expr, lane: ir.Expr, holds: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    """How many indices below `size` meet a condition. The lanes share them, and ask about no other."""
    count = register("uint32", T.uint32(0))
    with T.serial((size + WARP - 1) // WARP, unroll=False) as turn:
        index = turn * WARP + lane
        is_counted = tirx.all(index < size, holds(T.min(index, size - 1)))
        assign(count, count + is_counted.astype("uint32"))
    return reduce_in_warp("add", count).astype("int32")


def cluster_address(pointer: ir.Expr, rank: Any) -> ir.Expr:
    """Where `pointer` lies in the shared memory of another block of the cluster."""
    address = register("uint32")
    emit("mapa.shared::cluster.u32", address, T.cuda.cvta_generic_to_shared(pointer), T.Cast("uint32", rank))
    return address


def among_lanes(value: ir.Expr, combine: Callable[[ir.Expr, ir.Expr], ir.Expr], lanes: int) -> ir.Expr:
    """Reduces a 32-bit value over each group of neighbouring lanes, whose size is a power of two."""
    for power in range(lanes.bit_length() - 1):
        other = exchange(T.reinterpret("uint32", value), 1 << power)
        value = bind(combine(value, T.reinterpret(str(value.ty.dtype), other)))
    return value


def sync(cluster: bool = False) -> None:
    """A barrier for the block or its cluster.

    TVM's own `cluster_sync` lets the compiler move accesses across it.
    """
    if cluster:
        emit("barrier.cluster.arrive.release")
        emit("barrier.cluster.wait.acquire")
    else:
        T.evaluate(T.cuda.cta_sync())


def sync_threads(count: int) -> None:
    """A barrier for the first `count` threads of the block."""
    emit("bar.sync", T.uint32(1), T.uint32(count))


def named(name: str, index: ir.Var) -> ir.Var:
    """TVM leaves a statement with no effect, and so a warning, for a thread index with no name."""
    return IRBuilder.name(name, index)


def enter_device(blocks_per_sm: int | None = None) -> None:
    """What follows is a kernel, with few enough registers for this many blocks to share an SM."""
    T.device_entry()
    if blocks_per_sm:
        frame = T.attr({"tirx.launch_bounds_min_blocks_per_sm": blocks_per_sm})
        frame.add_callback(lambda: frame.__exit__(None, None, None))  # when the enclosing frame ends
        frame.__enter__()
