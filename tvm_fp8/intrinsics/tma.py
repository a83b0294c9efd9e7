"""Hopper's copy engine, and the ring of shared-memory stages that it fills."""

from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from .layouts import SWIZZLE_BYTES
from .ptx import assign, emit, register, warp_uniform, when

ROW_ALIGNMENT = 16
SHARED_MEMORY_BYTES = 227 * 1024

_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_WAIT = """
__device__ __forceinline__ void wait_for_phase(unsigned barrier, unsigned phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;"
               "@!done bra again; }" :: "r"(barrier), "r"(phase) : "memory");
}
"""
_SWIZZLE_128B = _L2_PROMOTION_256B = 3


def tensor_map(buffer: ir.Var, rows: Any, columns: int, box_rows: Any) -> ir.Expr:
    """On the host: describes a row-major matrix, copied in swizzled boxes 128 bytes wide.

    Loads past an edge give zeros, and stores past an edge are dropped.
    """
    item_bytes = buffer.dtype.bits // 8
    handle = T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap").ty)
    extents = columns, rows, T.int64(columns * item_bytes)
    box = SWIZZLE_BYTES // item_bytes, box_rows
    options = 1, 1, 0, _SWIZZLE_128B, _L2_PROMOTION_256B, 0
    encode = "runtime.cuTensorMapEncodeTiled"
    T.evaluate(T.call_packed(encode, handle, str(buffer.dtype), 2, buffer.data, *extents, *box, *options))
    return handle


def prefetch_map(handle: ir.Expr) -> None:
    emit("prefetch.tensormap", T.address_of(handle))


class Loader:
    """Loads the tiles of a matrix. Made on the host.

    TMA is slow to fill rows past an edge, so the last tile has a map of its own, with a shorter box.
    The rest of that tile keeps what it held before.
    """

    def __init__(self, buffer: ir.Var, rows: Any, columns: int, tile_rows: int) -> None:
        self._rows, self._tile_rows, last_rows = rows, tile_rows, (rows - 1) % tile_rows + 1
        boxes = [tile_rows] if isinstance(rows, int) and last_rows == tile_rows else [tile_rows, last_rows]
        self._maps = [tensor_map(buffer, rows, columns, box) for box in boxes]

    def _map(self, row: ir.Expr) -> ir.Expr:
        whole, last = T.address_of(self._maps[0]), T.address_of(self._maps[-1])
        return whole if len(self._maps) == 1 else T.Select(row + self._tile_rows <= self._rows, whole, last)

    def bytes_at(self, row: ir.Expr) -> ir.Expr:
        return (
            self._tile_rows if len(self._maps) == 1 else T.min(self._tile_rows, self._rows - row)
        ) * SWIZZLE_BYTES

    def prefetch_map(self, row: ir.Expr) -> None:
        emit("prefetch.tensormap", self._map(row))

    def prefetch_to_l2(self, row: ir.Expr, column: Any) -> None:
        emit("cp.async.bulk.prefetch.tensor.2d.L2.global.tile", self._map(row), column, row)

    def load(self, into: ir.Expr, row: ir.Expr, column: Any, barrier: ir.Expr) -> None:
        emit(_LOAD, into, self._map(row), column, row, barrier)


def store(source: ir.Expr, handle: ir.Expr, row: Any, column: Any) -> None:
    emit(
        "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group",
        T.address_of(handle),
        column,
        row,
        source,
    )
    emit("cp.async.bulk.commit_group")


def _wait(barrier: ir.Expr, phase: ir.Expr) -> None:
    """TVM's own takes only a pointer."""
    T.evaluate(T.cuda.func_call("wait_for_phase", barrier, phase, source_code=_WAIT))


class Ring:
    """Stages that producers fill and consumers release, in order. Each thread keeps its own place."""

    def __init__(self, pool: SMEMPool, stages: int) -> None:
        self.stages, barriers = stages, pool.alloc((2 * stages,), "uint64", align=8)
        # Held in a register: the compiler would work it out again, slowly, at each turn of a loop.
        self._first = warp_uniform(T.cuda.cvta_generic_to_shared(barriers.ptr_to([0])))
        self.stage, self._phase = register("int32", T.int32(0)), register("uint32", T.uint32(0))

    def _full(self, stage: Any) -> ir.Expr:
        return self._first + T.Cast("uint32", stage * 8)

    def _empty(self, stage: Any) -> ir.Expr:
        return self._full(stage) + T.uint32(self.stages * 8)

    def initialize(self, fills: int, releases: int) -> None:
        """One thread calls this, with the arrivals that complete a stage on each side."""
        with T.serial(self.stages) as stage:
            emit("mbarrier.init.shared.b64", self._full(stage), T.uint32(fills))
            emit("mbarrier.init.shared.b64", self._empty(stage), T.uint32(releases))
        emit("fence.mbarrier_init.release.cluster")

    @property
    def barrier(self) -> ir.Expr:
        """What copies into the current stage report to."""
        return self._full(self.stage)

    def wait_until_empty(self) -> None:
        _wait(self._empty(self.stage), self._phase ^ T.uint32(1))

    def expect(self, size: Any) -> None:
        emit("mbarrier.arrive.expect_tx.shared.b64", self.barrier, T.Cast("uint32", size))

    def mark_filled(self) -> None:
        emit("mbarrier.arrive.shared.b64", self.barrier)

    def wait_until_full(self) -> None:
        _wait(self.barrier, self._phase)

    def release(self, stage: Any) -> None:
        emit("mbarrier.arrive.shared.b64", self._empty(stage))

    def release_for_warp(self, stage: ir.Expr, lane: ir.Expr) -> None:
        with when(lane == 0):
            self.release(stage)

    def advance(self, count: Any = 1) -> None:
        assign(self.stage, self.stage + count)
        with when(self.stage >= self.stages):
            assign(self.stage, self.stage - self.stages)
            assign(self._phase, self._phase ^ T.uint32(1))
