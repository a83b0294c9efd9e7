"""A warpgroup's accumulator: 64 rows of float32 sums, in registers."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import wgmma
from ...intrinsics.layouts import SWIZZLE_BYTES, accumulator_position
from ...intrinsics.ptx import assign, bind, emit
from .block_scales import BlockScales

# For each instruction of a K tile: its A, and where its B starts.
Steps = Sequence[tuple[Sequence[ir.Expr], ir.Expr | wgmma.Row]]
# A K tile's steps, in groups that are issued together. They may be made only as they are asked for.
Batches = Iterable[Steps]


def shared_steps(a_start: ir.Expr, a_offset: Any, b_start: ir.Expr, b_offset: Any) -> Steps:
    """The steps of a K tile whose operands lie in shared memory, these offsets past a `wgmma.position`."""
    return [
        ([wgmma.descriptor(a_start, a_offset + at)], wgmma.advanced(b_start, b_offset + at))
        for at in range(0, SWIZZLE_BYTES, wgmma.STEP_BYTES)
    ]


def instruction_columns(columns: int, promotes: bool) -> int:
    """A second set of more than 192 columns of sums would not fit in the registers."""
    return columns // 2 if columns > 192 and promotes else columns


class Accumulator:
    """The tensor cores add FP8 products in about 14 bits.

    One that `promotes` lets them add a single K tile, and adds that to float32 sums itself, times any
    block scales. `thread` counts from the first thread of the warpgroups that share a tile.
    A 16-bit B may have rows that run across K, in panels that lie `transposed_panel_bytes` apart.
    """

    def __init__(
        self, columns: int, instruction: str, promotes: bool, thread: ir.Expr, transposed_panel_bytes: int = 0
    ) -> None:
        self._instruction, self.promotes, self.thread = instruction, promotes, thread
        self._panel_bytes = transposed_panel_bytes
        self.values = wgmma.registers(columns)
        self._partial = wgmma.registers(instruction_columns(columns, promotes)) if promotes else []

    def clear(self) -> None:
        """Zeroes the sums. Without promotion, the first instruction does that instead."""
        for value in self.values if self.promotes else ():
            assign(value, T.float32(0))

    def issue(self, steps: Steps, keep_sums: Any) -> None:
        """Starts to add a K tile, without promotion."""
        self._issue(self.values, steps, 0, keep_sums)

    def _issue(self, into: list[ir.Expr], steps: Steps, left: int, keep_sums: Any) -> None:
        emit("wgmma.fence.sync.aligned")
        for index, (a, b_start) in enumerate(steps):
            if isinstance(b_start, wgmma.Row):
                b = b_start.descriptor
            else:
                b = wgmma.descriptor(b_start, left * SWIZZLE_BYTES, self._panel_bytes)
            wgmma.multiply(
                self._instruction, into, a, b, True if index else keep_sums, bool(self._panel_bytes)
            )
        emit("wgmma.commit_group.sync.aligned")

    def _scales(self, scales: BlockScales, k_tile: ir.Expr) -> list[tuple[ir.Expr, ...]]:
        """For each sum, the block scales of its row and of its column."""
        loaded: dict[tuple[int, int], ir.Expr] = {}

        def scale(axis: int, index: int) -> ir.Expr:
            key = axis, accumulator_position(0, index)[axis] // scales.sharing[axis]
            if key not in loaded:
                loaded[key] = bind(scales.at(axis, k_tile, accumulator_position(self.thread, index)[axis]))
            return loaded[key]

        return [tuple(scale(axis, index) for axis in scales.sharing) for index in range(len(self.values))]

    def add_promoted(
        self, batches: Batches, scales: BlockScales, k_tile: ir.Expr, stride: int, release: Callable[[], None]
    ) -> None:
        """Adds a K tile, and calls `release` as soon as the tensor cores have read it."""
        count = len(self._partial)
        for first in range(0, len(self.values), count):
            for nth, steps in enumerate(batches):
                self._issue(self._partial, steps, 2 * first, keep_sums=nth > 0)
            if not first:  # only now, so that the wgmma hides their latency
                scales.wait_for(k_tile, stride)
                of_sums = self._scales(scales, k_tile)
            own = of_sums[first : first + count]
            factors = {
                each: bind(functools.reduce(operator.mul, each)) for each in dict.fromkeys(own) if each
            }
            wgmma.wait(self._partial)
            if first + count == len(self.values):
                release()
            for total, value, each in zip(self.values[first:], self._partial, own, strict=False):
                assign(total, total + (value * factors[each] if each else value))
