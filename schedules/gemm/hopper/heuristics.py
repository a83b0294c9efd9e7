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
from ...core.matrix import ComputedScales, Matrix, ScaleGrid
from ...core.tensors import FLOAT_DTYPES, ceil_div
from ...core.variant import Variant
from ...sm90.loader import BatchedTmaLoader
from ..problem import Gemm
from . import parts, swapped, wide

Config = swapped.Config | wide.Config

# Nanoseconds for a block to do one K tile, by its tokens and its rows of the weights.
_WIDE_NS = {
    (128, 64): 245,
    (128, 128): 303,
    (128, 160): 370,
    (128, 192): 433,
    (128, 224): 528,
    (128, 256): 570,
}
_SWAPPED_NS = {(16, 64): 130, (32, 64): 140, (64, 64): 175, (128, 64): 225, (64, 128): 230, (128, 128): 380}
_MIXED_NS = {
    (16, 64): 220,
    (32, 64): 235,
    (64, 64): 285,
    (128, 64): 480,
    (64, 128): 580,
    (128, 128): 870,
}
_FINISH_NS, _SPLIT_NS = 1000, 3000
_WIDE_FINISH_NS = 5  # for each column of a tile
# More for a K tile that has scales of its own, unless a second team hides that.
_WIDE_SCALES_NS, _SWAPPED_SCALES_NS = 60, 120

# Each variant adds half a second to the first call.
_MOST_VARIANTS = 10
_FEW_TOKENS = (16, 32, 64)
_LONGEST_LONE_ROW = 2**15
_LIKELY_M = (*range(128, 1024, 64), *range(1024, 8193, 512))
_LIKELY_BATCHES = 8  # where they are a free size


def _decline_operand(matrix: Matrix, k: int) -> str:
    if matrix.format not in NATIVE and (matrix.scales or matrix.dtype not in FLOAT_DTYPES):
        return f"wgmma has no instruction for {matrix.dtype}"
    if matrix.transposed:
        return "wgmma needs K to be the last axis of both operands"
    if isinstance(matrix.scales, ComputedScales):
        return "in a TVM program, the wgmma kernels take one scale for each row or tensor"
    if isinstance(grid := matrix.scales, ScaleGrid):
        if grid.encoding.scale_format or (grid.span % TILE_K and grid.span < k):
            return f"wgmma needs a scale to span K or a multiple of {TILE_K} of it, not {grid.span}"
    if len(matrix.own_batch_axes) > BatchedTmaLoader.MOST_AXES:
        return f"TMA takes no more than {BatchedTmaLoader.MOST_AXES} axes of a batch"
    return ""


def decline(gemm: Gemm) -> str:
    a, b = gemm.a, gemm.b
    if reason := _decline_operand(a, gemm.k) or _decline_operand(b, gemm.k):
        return reason
    if b.format not in NATIVE and not (a.format == b.format and b.item_bytes == 2):
        return f"the wgmma kernels do not multiply {a.dtype} by {b.dtype}"
    if gemm.is_gated and b.scales:
        return "the two halves of a gated layer cannot have scales that change along K"
    if gemm.k * b.item_bytes % tma.ROW_ALIGNMENT:
        return f"TMA needs rows of a multiple of 16 bytes, which K={gemm.k} does not give"
    return "" if gemm.n and gemm.k else "there is nothing to multiply"


def _likely_batches(gemm: Gemm) -> int:
    return gemm.batches or _LIKELY_BATCHES


def _sms_in_reach(split: int, sm_count: int) -> int:
    """A cluster must fit within one group of SMs, so clusters of four cannot reach them all."""
    return sm_count * 3 // 4 if split > 2 else sm_count


def nanoseconds(gemm: Gemm, config: Config, sm_count: int, m: Any, batches: Any = None) -> Any:
    """A wave of blocks takes as long when it leaves most SMs idle as when it fills them.

    Reading the weights from memory is left out, since it costs every config the same.
    """
    if isinstance(config, wide.Config):
        tile, split, table, scales = (wide.TILE_M, config.tile_n), 1, _WIDE_NS, _WIDE_SCALES_NS
        finish = max(_FINISH_NS, config.tile_n * _WIDE_FINISH_NS)
    else:
        tile, split = (config.tokens, config.rows), config.split
        table = _MIXED_NS if parts.is_mixed(gemm) else _SWAPPED_NS
        scales = _SWAPPED_SCALES_NS if config.teams == 1 else 0
        finish = _FINISH_NS + (_SPLIT_NS if split > 1 else 0)
    batches = _likely_batches(gemm) if batches is None else batches
    blocks = batches * ceil_div(m, tile[0]) * (ceil_div(gemm.n, tile[1]) * split)
    k_tile = table[tile] + (scales if gemm.a.scales else 0)
    each = ceil_div(parts.k_tiles(gemm), split) * k_tile + finish
    return ceil_div(blocks, _sms_in_reach(split, sm_count)) * each


def _swapped(gemm: Gemm, tokens: int, rows: int, sm_count: int) -> Iterator[swapped.Config]:
    """One config for each split of K that has idle SMs to use."""
    tiles = _likely_batches(gemm) * ceil_div(gemm.n, rows)
    for split in (1, 2, 4):
        if split == 1 or tiles * split <= _sms_in_reach(split, sm_count):
            # Both a second team and a second block hide the wait for wgmma, but only a block can overlap the
            # kernel before. With half the SMs idle the next kernel starts on those, and a block may take
            # more stages.
            shares_sm = tokens == 16 or (tokens <= 64 and split == 1 and 2 * tiles > sm_count)
            ranked = [(2, 2), (2, 1), (1, 2)] if tiles > sm_count else [(2, 2), (1, 2), (2, 1)]
            for blocks, teams in [*ranked, (1, 1)]:
                config = swapped.Config(rows, tokens, split, blocks, teams)
                if (shares_sm or blocks == 1) and config.is_legal(gemm):
                    yield config
                    break


def _for_large_m(gemm: Gemm, kept: Config, sm_count: int) -> list[Config]:
    """Drops configs one by one, each time the one that would be missed least."""
    tiles = [(32, ROWS), (64, ROWS), (128, ROWS), (64, 128)] + ([(128, 128)] if wide.decline(gemm) else [])
    others: list[Config] = [
        each for tile in tiles for each in _swapped(gemm, *tile, sm_count) if each != kept
    ]
    others += wide.configs(gemm)
    times = {each: [nanoseconds(gemm, each, sm_count, m) for m in _LIKELY_M] for each in (kept, *others)}

    def slowdown_without(config: Config) -> float:
        rest = zip(*(times[each] for each in (kept, *others) if each != config), strict=True)
        return math.prod(max(1, min(best) / own) for best, own in zip(rest, times[config], strict=True))

    while others:
        least = min(others, key=slowdown_without)
        if len(_FEW_TOKENS) + len(others) <= _MOST_VARIANTS and slowdown_without(least) > 1.03:
            break
        others.remove(least)
    return others


def variant(gemm: Gemm, config: Config, sm_count: int) -> Variant:
    if isinstance(config, wide.Config):
        return wide.variant(gemm, config, sm_count)
    return swapped.variant(gemm, config)


def candidates(gemm: Gemm, sm_count: int) -> list[Variant]:
    configs: list[Config] = [*swapped.configs(gemm), *wide.configs(gemm)]
    return [variant(gemm, config, sm_count) for config in configs]


def _for_few_tokens(gemm: Gemm, tokens: int, sm_count: int) -> swapped.Config:
    return min(_swapped(gemm, tokens, ROWS, sm_count), key=lambda each: nanoseconds(gemm, each, sm_count, 1))


def for_a_lone_row(gemm: Gemm, sm_count: int) -> Variant | None:
    """The kernel that quantizes A too, unless A's codes would take the room of the weights' stages."""
    if gemm.a.scales or gemm.k > _LONGEST_LONE_ROW:
        return None
    return variant(gemm, _for_few_tokens(gemm, _FEW_TOKENS[0], sm_count), sm_count)


def variants(gemm: Gemm, sm_count: int) -> list[Variant]:
    """Up to 64 tokens, a layer is bound by reading its weights, and one block takes them all."""
    *tiny, small = (_for_few_tokens(gemm, tokens, sm_count) for tokens in _FEW_TOKENS)

    def cost_of_small(m: Any, *batches: Any) -> Any:
        is_larger = int(m > 64) if isinstance(m, int) else tirx.Cast("int64", m > 64)
        return is_larger * nanoseconds(gemm, small, sm_count, m, *batches)

    return [
        *(variant(gemm, each, sm_count).up_to(each.tokens) for each in tiny),
        dataclasses.replace(variant(gemm, small, sm_count), cost=cost_of_small),
        *(
            dataclasses.replace(
                variant(gemm, config, sm_count),
                cost=functools.partial(nanoseconds, gemm, config, sm_count),
                declined=wide.decline(gemm),
            )
            for config in _for_large_m(gemm, small, sm_count)
        ),
    ]
