"""The main loop of both Hopper kernels: a warpgroup's 64 rows of sums, over a ring of K tiles."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import tma, wgmma
from ...intrinsics.layouts import SWIZZLE_BYTES, accumulator_position
from ...intrinsics.ptx import WARP, assign, bind, emit, register, when
from ...ops.linear import Linear
from ..core.variant import ceil_div
from .block_scales import BlockScales, changes_along_k

# For each instruction of a K tile: its A, and where its B starts.
Steps = Sequence[tuple[Sequence[ir.Expr], ir.Expr]]


def promotes(op: Linear) -> bool:
    """Whether each K tile's sums move to float32 registers. 16-bit products are added in float32 anyway."""
    is_needed = op.x_dtype == "float32" or (op.accumulate == "float32" and not op.is_weight_only)
    return is_needed or changes_along_k(op, "x") or changes_along_k(op, "w")


def product_columns(op: Linear, columns: int) -> int:
    """Of one instruction. A second set of more than 192 columns of sums would not fit in the registers."""
    return columns // 2 if columns > 192 and promotes(op) else columns


class Sums:
    """`names` are the operands that lie along its rows and along its columns."""

    def __init__(
        self,
        op: Linear,
        names: tuple[str, str],
        columns: int,
        instruction: str,
        scales: BlockScales,
        thread: ir.Expr,
    ) -> None:
        self._names, self._instruction, self._scales, self._thread = names, instruction, scales, thread
        self.values = wgmma.registers(columns)
        self._partial = wgmma.registers(product_columns(op, columns)) if promotes(op) else []

    def multiply(
        self,
        ring: tma.Ring,
        k_tiles: Any,
        steps_of: Callable[[ir.Expr], Steps],
        first: Any = 0,
        stride: int = 1,
        meanwhile: Callable[[ir.Expr], None] | None = None,
    ) -> None:
        """Takes every `stride`-th K tile from `first`. There must be at least one.

        `meanwhile` is other work for each K tile, done while the tensor cores are busy.
        """
        for value in self.values if self._partial else ():
            assign(value, T.float32(0))
        previous, lane = register("int32", T.int32(0)), self._thread % WARP
        if stride > 1:
            ring.advance(first)
        with T.serial(ceil_div(k_tiles - first, stride), unroll=False) as turn:
            k_tile = first + turn * stride
            ring.wait_until_full()
            steps = steps_of(k_tile)
            # Registers that hold A cannot be refilled while it is being multiplied.
            runs_ahead = not self._partial and len(steps[0][0]) == 1
            if self._partial:
                self._add_promoted(ring, steps, k_tile, stride)
            elif runs_ahead:
                self._issue(self.values, steps, 0, keep_sums=turn > 0)
                wgmma.wait([], pending=1)
                with when(turn > 0):
                    ring.release_for_warp(previous, lane)
                assign(previous, ring.stage)
            else:
                self._issue(self.values, steps, 0, keep_sums=turn > 0)
                wgmma.wait(self.values)
                ring.release_for_warp(ring.stage, lane)
            if meanwhile:
                meanwhile(k_tile)
            ring.advance(stride)
        if runs_ahead:
            wgmma.wait(self.values)
            ring.release_for_warp(previous, lane)

    def _issue(self, into: list[ir.Expr], steps: Steps, left: int, keep_sums: Any) -> None:
        emit("wgmma.fence.sync.aligned")
        for index, (a, b_start) in enumerate(steps):
            b = wgmma.descriptor(b_start, left * SWIZZLE_BYTES)
            wgmma.multiply(self._instruction, into, a, b, True if index else keep_sums)
        emit("wgmma.commit_group.sync.aligned")

    def _load_scales(self, k_tile: ir.Expr) -> list[tuple[ir.Expr, ...]]:
        """For each sum, those of its row and of its column that change along K."""
        loaded: dict[tuple[str, int], ir.Expr] = {}

        def scale(axis: int, name: str, index: int) -> ir.Expr:
            key = name, accumulator_position(0, index)[axis] // self._scales.sharing[name]
            if key not in loaded:
                loaded[key] = bind(
                    self._scales.at(name, k_tile, accumulator_position(self._thread, index)[axis])
                )
            return loaded[key]

        sides = [(axis, name) for axis, name in enumerate(self._names) if name in self._scales.sharing]
        return [tuple(scale(*side, index) for side in sides) for index in range(len(self.values))]

    def _add_promoted(self, ring: tma.Ring, steps: Steps, k_tile: ir.Expr, stride: int) -> None:
        count = len(self._partial)
        for first in range(0, len(self.values), count):
            self._issue(self._partial, steps, 2 * first, keep_sums=False)
            if not first:  # only now, so that the wgmma hides their latency
                self._scales.wait_for(k_tile, stride)
                scales = self._load_scales(k_tile)
            own = scales[first : first + count]
            factors = {
                each: bind(functools.reduce(operator.mul, each)) for each in dict.fromkeys(own) if each
            }
            wgmma.wait(self._partial)
            if first + count == len(self.values):
                ring.release_for_warp(ring.stage, self._thread % WARP)
            for total, value, each in zip(self.values[first:], self._partial, own, strict=False):
                assign(total, total + (value * factors[each] if each else value))
