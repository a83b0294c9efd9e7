"""Chooses among the Hopper kernels. The times here were measured on an H100."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..formats import NATIVE
from ..intrinsics import tma
from ..intrinsics.wgmma import ROWS, TILE_K
from ..ops import Linear
from . import hopper_swapped, hopper_wide
from .kernel import Variant, ceil_div

ONE_SCALE = "the wgmma kernels take one scale for each row or tensor"

# Up to here a layer is bound by reading its weights, and one block takes all the tokens.
_SMALL_M = (16, 64)
# Nanoseconds for one block to do one K tile, by the block's share of N. Only their ratios matter.
_WIDE_NS = {64: 250, 128: 395, 192: 560, 256: 775}
_SWAPPED_NS = {64: 500, 128: 870}


def decline(op: Linear) -> str:
    for encoding in op.encodings.values():
        if encoding.format not in NATIVE:
            return f"wgmma has no instruction for {encoding.format.name}"
        if not encoding.scales_the_sum:
            return ONE_SCALE
    if op.k % tma.ROW_ALIGNMENT:
        return f"TMA needs rows of a multiple of 16 bytes, which K={op.k} does not give"
    return "" if op.n and op.k else "there is nothing to multiply"


def _waves_cost(
    op: Linear, tile_m: int, tile_n: int, nanoseconds: int, sm_count: int
) -> Callable[[Any], Any]:
    """A wave of blocks takes as long when it leaves most SMs idle as when it fills them."""
    return lambda m: ceil_div(ceil_div(m, tile_m) * ceil_div(op.n, tile_n), sm_count) * nanoseconds


def _for_small_m(op: Linear, tokens: int, sm_count: int) -> hopper_swapped.Config:
    """Splits K as far as there are idle SMs. Only if there are too few do blocks share one."""
    tiles = ceil_div(op.n, ROWS)
    # A cluster must fit within one group of SMs, so clusters of four cannot reach them all.
    reach = {2: sm_count, 4: sm_count * 3 // 4}
    splits = [s for s, sms in reach.items() if tiles * s <= sms and ceil_div(op.k, TILE_K) >= 3 * s]
    config = hopper_swapped.Config(ROWS, tokens, max(splits, default=1), 1 if tiles <= sm_count else 2)
    return config if config in hopper_swapped.configs(op) else dataclasses.replace(config, blocks_per_sm=1)


def variants(op: Linear, sm_count: int) -> list[Variant]:
    chosen = [
        dataclasses.replace(hopper_swapped.variant(op, _for_small_m(op, tokens, sm_count)), max_m=tokens)
        for tokens in _SMALL_M
    ]
    if not hopper_wide.decline(op):
        for config in hopper_wide.configs(op):
            cost = _waves_cost(op, hopper_wide.TILE_M, config.tile_n, _WIDE_NS[config.tile_n], sm_count)
            chosen.append(dataclasses.replace(hopper_wide.variant(op, config, sm_count), cost=cost))
        return chosen
    tokens = 64 if op.x_dtype == "float32" else 128  # three terms take three times the shared memory
    for rows, nanoseconds in _SWAPPED_NS.items():
        variant = hopper_swapped.variant(op, hopper_swapped.Config(rows, tokens, split=1, blocks_per_sm=1))
        cost = _waves_cost(op, tokens, rows, nanoseconds, sm_count)
        chosen.append(dataclasses.replace(variant, cost=cost, declined=hopper_wide.decline(op)))
    return chosen
