"""Chooses among the Hopper kernels, by a model of their time that knows the card and no layer's shape."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from tvm import tirx

from ....intrinsics import tma
from ....intrinsics.wgmma import ROWS, TILE_K
from ....numerics.formats import NATIVE
from ....ops.linear import Linear
from ...core.variant import Variant, ceil_div
from ...sm90.block_scales import changes_along_k
from . import swapped as hopper_swapped
from . import wide as hopper_wide

Config = hopper_swapped.Config | hopper_wide.Config

# Nanoseconds for a block to do one K tile, by its tokens and its rows of the weights.
_WIDE_NS = {
    (128, 64): 245,
    (128, 128): 303,
    (128, 160): 370,
    (128, 192): 433,
    (128, 224): 528,
    (128, 256): 590,
}
_SWAPPED_NS = {(16, 64): 130, (32, 64): 140, (64, 64): 175, (128, 64): 225, (64, 128): 230, (128, 128): 380}
_WEIGHT_ONLY_NS = {
    (16, 64): 220,
    (32, 64): 235,
    (64, 64): 285,
    (128, 64): 480,
    (64, 128): 580,
    (128, 128): 870,
}
_FINISH_NS, _SPLIT_NS = 1000, 3000
# More for a K tile that has scales of its own, unless a second team hides that.
_WIDE_SCALES_NS, _SWAPPED_SCALES_NS = 60, 120

# Each variant adds half a second to the first call.
_MOST_VARIANTS = 10
_FEW_TOKENS = (16, 32, 64)
_LIKELY_M = (*range(128, 1024, 64), *range(1024, 8193, 512))


def decline(op: Linear) -> str:
    for encoding in op.encodings.values():
        if encoding.format not in NATIVE:
            return f"wgmma has no instruction for {encoding.format.name}"
        width = encoding.block[1]
        if encoding.scaling == "mx" or (width and width % TILE_K and width < op.k):
            return f"wgmma needs a scale to span K or a multiple of {TILE_K} of it, not {width}"
    if op.k % tma.ROW_ALIGNMENT:
        return f"TMA needs rows of a multiple of 16 bytes, which K={op.k} does not give"
    return "" if op.n and op.k else "there is nothing to multiply"


def _sms_in_reach(split: int, sm_count: int) -> int:
    """A cluster must fit within one group of SMs, so clusters of four cannot reach them all."""
    return sm_count * 3 // 4 if split > 2 else sm_count


def nanoseconds(op: Linear, config: Config, sm_count: int, m: Any) -> Any:
    """A wave of blocks takes as long when it leaves most SMs idle as when it fills them.

    Reading the weights from memory is left out, since it costs every config the same.
    """
    if isinstance(config, hopper_wide.Config):
        tile, split, table, scales = (hopper_wide.TILE_M, config.tile_n), 1, _WIDE_NS, _WIDE_SCALES_NS
    else:
        tile, split = (config.tokens, config.rows), config.split
        table = _WEIGHT_ONLY_NS if op.is_weight_only else _SWAPPED_NS
        scales = _SWAPPED_SCALES_NS if config.teams == 1 else 0
    blocks = ceil_div(m, tile[0]) * (ceil_div(op.n, tile[1]) * split)
    k_tile = table[tile] + (scales if changes_along_k(op, "x") else 0)
    each = ceil_div(op.k, TILE_K * split) * k_tile + _FINISH_NS + (_SPLIT_NS if split > 1 else 0)
    return ceil_div(blocks, _sms_in_reach(split, sm_count)) * each


def _swapped(op: Linear, tokens: int, rows: int, sm_count: int) -> Iterator[hopper_swapped.Config]:
    """One config for each split of K that has idle SMs to use."""
    tiles = ceil_div(op.n, rows)
    for split in (1, 2, 4):
        if split == 1 or tiles * split <= _sms_in_reach(split, sm_count):
            # Both a second team and a second block hide the wait for wgmma. Only a block can start early.
            # With half the SMs idle the next kernel starts on those, and a block may take more stages.
            shares_sm = tokens == 16 or (tokens <= 64 and split == 1 and 2 * tiles > sm_count)
            ranked = [(2, 2), (2, 1), (1, 2)] if tiles > sm_count else [(2, 2), (1, 2), (2, 1)]
            for blocks, teams in [*ranked, (1, 1)]:
                config = hopper_swapped.Config(rows, tokens, split, blocks, teams)
                if (shares_sm or blocks == 1) and config.is_legal(op):
                    yield config
                    break


def _for_large_m(op: Linear, kept: Config, sm_count: int) -> list[Config]:
    """Drops configs one by one, each time the one that would be missed least."""
    tiles = [(64, ROWS), (128, ROWS), (64, 128)] + ([(128, 128)] if hopper_wide.decline(op) else [])
    others: list[Config] = [each for tile in tiles for each in _swapped(op, *tile, sm_count) if each != kept]
    others += hopper_wide.configs(op)
    times = {each: [nanoseconds(op, each, sm_count, m) for m in _LIKELY_M] for each in (kept, *others)}

    def slowdown_without(config: Config) -> float:
        rest = zip(*(times[each] for each in (kept, *others) if each != config), strict=True)
        return math.prod(max(1, min(best) / own) for best, own in zip(rest, times[config], strict=True))

    while others:
        least = min(others, key=slowdown_without)
        if len(_FEW_TOKENS) + len(others) <= _MOST_VARIANTS and slowdown_without(least) > 1.03:
            break
        others.remove(least)
    return others


def variant(op: Linear, config: Config, sm_count: int) -> Variant:
    if isinstance(config, hopper_wide.Config):
        return hopper_wide.variant(op, config, sm_count)
    return hopper_swapped.variant(op, config)


def candidates(op: Linear, sm_count: int) -> list[Variant]:
    configs: list[Config] = [*hopper_swapped.configs(op), *hopper_wide.configs(op)]
    return [variant(op, config, sm_count) for config in configs]


def variants(op: Linear, sm_count: int) -> list[Variant]:
    """Up to 64 tokens, a layer is bound by reading its weights, and one block takes them all."""
    *tiny, small = (
        min(_swapped(op, tokens, ROWS, sm_count), key=lambda each: nanoseconds(op, each, sm_count, 1))
        for tokens in _FEW_TOKENS
    )

    def cost_of_small(m: Any) -> Any:
        is_larger = int(m > 64) if isinstance(m, int) else tirx.Cast("int64", m > 64)
        return is_larger * nanoseconds(op, small, sm_count, m)

    return [
        *(dataclasses.replace(variant(op, each, sm_count), max_m=each.tokens) for each in tiny),
        dataclasses.replace(variant(op, small, sm_count), cost=cost_of_small),
        *(
            dataclasses.replace(
                variant(op, config, sm_count),
                cost=functools.partial(nanoseconds, op, config, sm_count),
                declined=hopper_wide.decline(op),
            )
            for config in _for_large_m(op, small, sm_count)
        ),
    ]
