"""The consumers' main loop, which every wgmma kernel shares."""

from collections.abc import Callable
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import wgmma
from ...intrinsics.ptx import WARP, assign, register, when
from ..core.tensors import ceil_div
from .accumulator import Accumulator, Batches
from .block_scales import BlockScales
from .pipeline import Pipeline


def mainloop(
    accumulator: Accumulator,
    pipeline: Pipeline,
    scales: BlockScales,
    k_tiles: Any,
    batches_of: Callable[[ir.Expr], Batches],
    *,
    first: Any = 0,
    stride: int = 1,
    meanwhile: Callable[[ir.Expr], None] | None = None,
) -> None:
    """Sums every `stride`-th K tile from `first`. There must be at least one.

    `meanwhile` is other work for each K tile, done while the tensor cores are busy.
    """
    accumulator.clear()
    previous, lane = register("int32", T.int32(0)), accumulator.thread % WARP

    def release() -> None:
        pipeline.consumer_release_for_warp(pipeline.stage, lane)

    if stride > 1:
        pipeline.advance(first)
    with T.serial(ceil_div(k_tiles - first, stride), unroll=False) as turn:
        k_tile = first + turn * stride
        pipeline.consumer_wait()
        runs_ahead = False
        if accumulator.promotes:
            accumulator.add_promoted(batches_of(k_tile), scales, k_tile, stride, release)
        else:
            for nth, steps in enumerate(batches_of(k_tile)):
                accumulator.issue(steps, keep_sums=True if nth else turn > 0)
                # Teams that widen hide each other's waits, and their stages are too few to keep one longer.
                runs_ahead = stride == 1 or len(steps[0][0]) == 1
                if runs_ahead and not nth:
                    wgmma.wait([], pending=1)
                    with when(turn > 0):
                        pipeline.consumer_release_for_warp(previous, lane)
                    assign(previous, pipeline.stage)
            if not runs_ahead:
                wgmma.wait(accumulator.values)
                release()
        if meanwhile:
            meanwhile(k_tile)
        pipeline.advance(stride)
    if runs_ahead:
        wgmma.wait(accumulator.values)
        pipeline.consumer_release_for_warp(previous, lane)
