"""Chooses among the Hopper kernels, by a model of their time that knows the card and no layer's shape."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import tirx

from ....intrinsics import tma
from ....intrinsics.wgmma import ROWS
from ...core.matrix import ComputedScales, Matrix
from ...core.tensors import ceil_div
from ...core.variant import Variant
from ...sm90.block_scales import is_promoted
from ...sm90.loader import BatchedTmaLoader
from ..problem import Gemm
from . import parts, swapped, transposed, wide

Config = swapped.Config | wide.Config | transposed.Config

# Nanoseconds for a block to do one K tile, by its tokens and its rows of the weights.
_WIDE_NS = {
    (128, width): each
    for width, each in zip(wide.WIDTHS, (245, 265, 280, 303, 336, 370, 402, 433, 490, 528, 570), strict=True)
}
_LARGE_MIXED_NS = {(tokens, 128): 40 + 46 * tokens // 10 for tokens in transposed.TOKENS}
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


def _decline_operand(matrix: Matrix) -> str:
    if matrix.transposed:
        return "wgmma needs K to be the last axis of both operands"
    if isinstance(matrix.scales, ComputedScales):
        return "in a TVM program, the wgmma kernels take one scale for each row or tensor"
    if len(matrix.own_batch_axes) > BatchedTmaLoader.MOST_AXES:
        return f"TMA takes no more than {BatchedTmaLoader.MOST_AXES} axes of a batch"
    return ""


def decline(gemm: Gemm) -> str:
    a, b = gemm.a, gemm.b
    if reason := _decline_operand(a) or _decline_operand(b):
        return reason
    if parts.is_mixed(gemm) and (reason := parts.widening(gemm).decline()):
        return reason
    is_16_bit = a.format == b.format and b.dtype in ("float16", "bfloat16") and not (a.scales or b.scales)
    if b.item_bytes > 1 and not is_16_bit:
        return f"the wgmma kernels do not multiply {a.dtype} by {b.dtype}"
    if gemm.is_gated and is_promoted(b.scales):
        return "the two halves of a gated layer cannot have float32 scales that change along K"
    if gemm.k * b.bits % (8 * tma.ROW_ALIGNMENT):
        return f"TMA needs rows of a multiple of 16 bytes, which K={gemm.k} does not give"
    return "" if gemm.n and gemm.k else "there is nothing to multiply"


def decline_large_m(gemm: Gemm) -> str:
    return (transposed if parts.is_mixed(gemm) else wide).decline(gemm)


def large_configs(gemm: Gemm) -> list[wide.Config | transposed.Config]:
    return [*wide.configs(gemm), *transposed.configs(gemm)]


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
        tile, split, table, scales = config.tile, config.split, _WIDE_NS, _WIDE_SCALES_NS
        finish = max(_FINISH_NS, config.tile_n * _WIDE_FINISH_NS) + (_SPLIT_NS if split > 1 else 0)
    elif isinstance(config, transposed.Config):
        tile, split, table, scales, finish = config.tile, 1, _LARGE_MIXED_NS, 0, _FINISH_NS
    else:
        tile, split = (config.tokens, config.rows), config.split
        table = _MIXED_NS if parts.is_mixed(gemm) else _SWAPPED_NS
        scales = _SWAPPED_SCALES_NS if config.teams == 1 else 0
        finish = _FINISH_NS + (_SPLIT_NS if split > 1 else 0)
    batches = _likely_batches(gemm) if batches is None else batches
    blocks = batches * ceil_div(m, tile[0]) * (ceil_div(gemm.n, tile[1]) * split)
    k_tile = table[tile] + (scales if is_promoted(gemm.a.scales) else 0)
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
    tiles = [(32, ROWS), (64, ROWS), (128, ROWS), (64, 128)] + ([(128, 128)] if decline_large_m(gemm) else [])
    others: list[Config] = [
        each for tile in tiles for each in _swapped(gemm, *tile, sm_count) if each != kept
    ]
    others += large_configs(gemm)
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
    if isinstance(config, transposed.Config):
        return transposed.variant(gemm, config, sm_count)
    return swapped.variant(gemm, config)


def candidates(gemm: Gemm, sm_count: int) -> list[Variant]:
    configs: list[Config] = [*swapped.configs(gemm), *large_configs(gemm)]
    return [variant(gemm, config, sm_count) for config in configs]


def _for_few_tokens(gemm: Gemm, tokens: int, sm_count: int) -> swapped.Config:
    return min(_swapped(gemm, tokens, ROWS, sm_count), key=lambda each: nanoseconds(gemm, each, sm_count, 1))


def for_lone_rows(gemms: Sequence[Gemm], sm_count: int) -> swapped.Config | None:
    """For one kernel that computes them all and quantizes A too, unless its codes take too much room."""
    first = max(gemms, key=lambda gemm: len(gemm.epilogue.loads))
    if parts.is_mixed(first) or first.a.scales or first.k > _LONGEST_LONE_ROW:
        return None
    return _for_few_tokens(dataclasses.replace(first, n=sum(x.n for x in gemms)), _FEW_TOKENS[0], sm_count)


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
                declined=decline_large_m(gemm),
            )
            for config in _for_large_m(gemm, small, sm_count)
        ),
    ]
