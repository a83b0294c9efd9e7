"""Hopper's copy engine, and the ring of shared-memory stages that it fills."""

from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.backend.cuda.lang.pipeline import PipelineState
from tvm.script import tirx as T

from .layouts import SWIZZLE_BYTES
from .ptx import emit

ROW_ALIGNMENT = 16
SHARED_MEMORY_BYTES = 227 * 1024

_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_SWIZZLE_128B = _L2_PROMOTION_256B = 3


def tensor_map(buffer: ir.Var, rows: Any, columns: int, box_rows: int) -> ir.Expr:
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


def prefetch_to_l2(handle: ir.Expr, row: Any, column: Any) -> None:
    emit("cp.async.bulk.prefetch.tensor.2d.L2.global.tile", T.address_of(handle), column, row)


def load(into: ir.Expr, handle: ir.Expr, row: Any, column: Any, barrier: ir.Expr) -> None:
    emit(_LOAD, into, T.address_of(handle), column, row, barrier)


def store(source: ir.Expr, handle: ir.Expr, row: Any, column: Any) -> None:
    emit(
        "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group",
        T.address_of(handle),
        column,
        row,
        source,
    )
    emit("cp.async.bulk.commit_group")


@T.meta_class
class Ring:
    """Stages that producers fill and consumers release, in order. Each thread keeps its own place."""

    def __init__(self, pool: SMEMPool, stages: int) -> None:
        self.stages = stages
        self.full = pool.alloc((stages,), "uint64", align=8)
        self.empty = pool.alloc((stages,), "uint64", align=8)
        self.place = PipelineState(stages, 0)

    def initialize(self, fills: int, releases: int) -> None:
        """One thread calls this, with the arrivals that complete a stage on each side."""
        for stage in range(self.stages):
            emit("mbarrier.init.shared.b64", self.full.ptr_to([stage]), T.uint32(fills))
            emit("mbarrier.init.shared.b64", self.empty.ptr_to([stage]), T.uint32(releases))
        emit("fence.mbarrier_init.release.cluster")

    @property
    def stage(self) -> ir.Expr:
        return self.place.stage + 0

    @property
    def barrier(self) -> ir.Expr:
        """What copies into the current stage report to."""
        return self.full.ptr_to([self.stage])

    def wait_until_empty(self) -> None:
        T.evaluate(T.cuda.mbarrier_wait(self.empty.ptr_to([self.stage]), self.place.phase ^ 1))

    def expect(self, size: int) -> None:
        emit("mbarrier.arrive.expect_tx.shared.b64", self.barrier, T.uint32(size))

    def mark_filled(self) -> None:
        emit("mbarrier.arrive.shared.b64", self.barrier)

    def wait_until_full(self) -> None:
        T.evaluate(T.cuda.mbarrier_wait(self.barrier, self.place.phase + 0))

    def release(self, stage: Any) -> None:
        emit("mbarrier.arrive.shared.b64", self.empty.ptr_to([stage]))

    def advance(self) -> None:
        self.place.advance()
