"""Chooses among the Hopper kernels, by the model of their time."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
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
from .cost import Config, likely_batches, nanoseconds, sms_in_reach, worth_keeping

# Each variant adds half a second to the first call.
_MOST_VARIANTS = 12
_WORTH_A_VARIANT = 0.06  # the sum, over the likely M, of the share of the time that it saves
_FEW_TOKENS = (16, 32, 64)
_LONGEST_LONE_ROW = 2**15
# Powers of two are the most common, and count four times.
_LIKELY_M = np.array(
    [*range(80, 320, 16), *range(320, 1024, 64), *range(1024, 8193, 512), *[2**x for x in range(7, 14)] * 3]
)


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


def _swapped(gemm: Gemm, tokens: int, rows: int, sm_count: int) -> Iterator[swapped.Config]:
    """One config for each split of K that has idle SMs to use."""
    tiles = likely_batches(gemm) * ceil_div(gemm.n, rows)
    for split in (1, 2, 4):
        if split == 1 or tiles * split <= sms_in_reach(split, sm_count):
            # Both a second team and a second block hide the wait for wgmma, but only a block can overlap the
            # kernel before. With half the SMs idle the next kernel starts on those, and a block may take
            # more stages.
            shares_sm = tokens == 16 or (tokens <= 64 and split == 1 and 2 * tiles > sm_count)
            ranked = [(2, 2), (2, 1), (1, 2)] if tiles > sm_count else [(2, 2), (1, 2), (2, 1)]
            # More warps hide the work of widening where a block is alone on its SM, and longer tiles do too.
            teams = (3, 2) if split == 1 and tiles <= sm_count else (2,)
            widening = [(2, count, 1 + gemm.b.packed) for count in teams]
            shapes = widening * (parts.is_mixed(gemm) and tokens == 16) + [*ranked, (1, 1)]
            for shape in shapes:
                config = swapped.Config(rows, tokens, split, *shape)
                if (shares_sm or config.blocks_per_sm == 1) and config.is_legal(gemm):
                    yield config
                    break


def _for_large_m(gemm: Gemm, kept: Config, sm_count: int) -> list[Config]:
    tiles = [(32, ROWS), (64, ROWS), (128, ROWS), (64, 128)] + [(128, 128)] * bool(decline_large_m(gemm))
    tiles += [(tokens, 128) for tokens in swapped.HALF_TILES]
    others: list[Config] = [x for tile in tiles for x in _swapped(gemm, *tile, sm_count) if x != kept]
    others += large_configs(gemm)
    times = [nanoseconds(gemm, each, sm_count, _LIKELY_M) for each in (kept, *others)]
    _, *chosen = worth_keeping(times, _MOST_VARIANTS - len(_FEW_TOKENS) + 1, _WORTH_A_VARIANT, fixed=1)
    return [others[index - 1] for index in chosen]


def variant(gemm: Gemm, config: Config, sm_count: int) -> Variant:
    if isinstance(config, wide.Config):
        return wide.variant(gemm, config, sm_count)
    if isinstance(config, transposed.Config):
        return transposed.variant(gemm, config, sm_count)
    return swapped.variant(gemm, config)


def candidates(gemm: Gemm, sm_count: int) -> list[Variant]:
    configs: list[Config] = [*swapped.configs(gemm), *large_configs(gemm), *wide.other_configs(gemm)]
    return [variant(gemm, config, sm_count) for config in configs]


def _for_few_tokens(gemm: Gemm, tokens: int, sm_count: int) -> swapped.Config:
    # Where there are many blocks, taller ones read 16-bit activations half as often.
    heights = (
        (ROWS, 2 * ROWS) if parts.is_mixed(gemm) and tokens > 16 and gemm.n > 2 * ROWS * sm_count else (ROWS,)
    )
    configs = [config for rows in heights for config in _swapped(gemm, tokens, rows, sm_count)]
    if not configs and tokens > _FEW_TOKENS[0]:  # operands of several terms leave too few registers
        return _for_few_tokens(gemm, tokens // 2, sm_count)
    return min(configs, key=lambda each: nanoseconds(gemm, each, sm_count, 1))


def for_lone_rows(gemms: Sequence[Gemm], sm_count: int) -> swapped.Config | None:
    """The config of one kernel that quantizes A and computes all the GEMMs, if A's codes have room."""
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
