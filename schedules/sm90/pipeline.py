"""Stages of shared memory that producers fill and consumers release, in order, through mbarriers."""

import contextlib
import copy
from typing import Any, Self

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics.ptx import WARP, assign, emit, register, warp_uniform, when
from ...intrinsics.tma import wait_for_phase


class Pipeline:
    """Each thread keeps its own state: the stage that it has reached, and that stage's phase."""

    def __init__(self, pool: SMEMPool, stages: int, by_lanes: bool = False) -> None:
        """With `by_lanes`, all of a warp's lanes arrive, which racecheck needs to order cp.async."""
        self._by_lanes = by_lanes
        self.stages, barriers = stages, pool.alloc((2 * stages,), "uint64", align=8)
        # The address stays in a register, or the compiler would work it out again in each turn of a loop.
        self._first = warp_uniform(T.cuda.cvta_generic_to_shared(barriers.ptr_to([0])))
        self.stage, self._phase = register("int32", T.int32(0)), register("uint32", T.uint32(0))

    def _full(self, stage: Any) -> ir.Expr:
        return self._first + T.Cast("uint32", stage * 8)

    def _empty(self, stage: Any) -> ir.Expr:
        return self._full(stage) + T.uint32(self.stages * 8)

    def initialize(self, producers: int, consumers: int) -> None:
        """One thread calls this, with the arrivals that complete a stage on each side."""
        with T.serial(self.stages) as stage:
            emit("mbarrier.init.shared.b64", self._full(stage), T.uint32(producers))
            emit(
                "mbarrier.init.shared.b64",
                self._empty(stage),
                T.uint32(consumers * (WARP if self._by_lanes else 1)),
            )
        emit("fence.mbarrier_init.release.cluster")

    @property
    def barrier(self) -> ir.Expr:
        """What copies into the current stage report to."""
        return self._full(self.stage)

    def producer_acquire(self) -> None:
        wait_for_phase(self._empty(self.stage), self._phase ^ T.uint32(1))

    def producer_expect(self, size: Any) -> None:
        """Commits the stage, which is full once TMA has brought this many bytes."""
        emit("mbarrier.arrive.expect_tx.shared.b64", self.barrier, T.Cast("uint32", size))

    def producer_commit(self) -> None:
        emit("mbarrier.arrive.shared.b64", self.barrier)

    def consumer_wait(self) -> None:
        wait_for_phase(self.barrier, self._phase)

    def consumer_release(self, stage: Any) -> None:
        emit("mbarrier.arrive.shared.b64", self._empty(stage))

    def consumer_release_for_warp(self, stage: ir.Expr, lane: ir.Expr) -> None:
        with contextlib.nullcontext() if self._by_lanes else when(lane == 0):
            self.consumer_release(stage)

    def following(self) -> Self:
        """A copy that has gone on to the next stage."""
        other, is_last = copy.copy(self), self.stage == self.stages - 1
        other.stage = T.Select(is_last, 0, self.stage + 1)
        other._phase = self._phase ^ is_last.astype("uint32")
        return other

    def advance(self, count: Any = 1) -> None:
        assign(self.stage, self.stage + count)
        with when(self.stage >= self.stages):
            assign(self.stage, self.stage - self.stages)
            assign(self._phase, self._phase ^ T.uint32(1))
