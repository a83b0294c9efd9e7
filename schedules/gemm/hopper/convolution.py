"""Chooses among Hopper's persistent kernels for a convolution."""

import dataclasses
import functools

import numpy as np

from ....intrinsics.wgmma import TILE_K
from ...core.variant import Variant
from ...core.windows import Patches
from ...sm90 import im2col_loader
from ...sm90.block_scales import is_promoted
from ..problem import Gemm
from . import cost, heuristics, parts, transposed, wide

# A network has dozens of different convolutions, and each variant adds half a second to its compilation.
_MOST_VARIANTS, _WORTH_A_VARIANT = 3, 0.3
_LIKELY_BATCHES = 2 ** np.arange(9)


def decline(gemm: Gemm) -> str:
    if reason := heuristics.decline(gemm) or heuristics.decline_large_m(gemm):
        return reason
    if not isinstance(patches := gemm.a, Patches):
        return ""
    if parts.converts_a(gemm):
        return f"TMA cannot bring a convolution's {patches.dtype} input as the kernel needs it"
    if patches.scales and not is_promoted(patches.scales):
        return "a convolution's input needs float32 scales that span whole K tiles"
    if (parts.is_mixed(gemm) or gemm.b.scales) and patches.channels % TILE_K:
        return f"weights that are widened or have block scales need a multiple of {TILE_K} channels"
    return im2col_loader.decline(patches)


def _configs(gemm: Gemm) -> list[cost.Config]:
    return [*(transposed if parts.is_mixed(gemm) else wide).configs(gemm)]


def candidates(gemm: Gemm, sm_count: int) -> list[Variant]:
    return [heuristics.variant(gemm, config, sm_count) for config in _configs(gemm)]


def variants(gemm: Gemm, sm_count: int) -> list[Variant]:
    assert gemm.image_rows
    configs = _configs(gemm)
    times = [cost.nanoseconds(gemm, each, sm_count, gemm.image_rows * _LIKELY_BATCHES) for each in configs]
    return [
        dataclasses.replace(
            heuristics.variant(gemm, configs[index], sm_count),
            cost=functools.partial(cost.nanoseconds, gemm, configs[index], sm_count),
        )
        for index in cost.worth_keeping(times, _MOST_VARIANTS, _WORTH_A_VARIANT)
    ]
