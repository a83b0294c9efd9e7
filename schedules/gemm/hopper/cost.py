"""A model of the time that each of Hopper's configs takes. It knows the card, and no layer's shape.

Its figures are fitted to measurements on the H100 and the H200.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.tensors import ceil_div
from ...sm90.block_scales import is_promoted
from ..problem import Gemm
from . import parts, swapped, transposed, wide

Config = swapped.Config | wide.Config | transposed.Config

# Nanoseconds for a block to do one K tile: by its width, by its tokens, or by its tokens and rows.
_WIDE = dict(zip(wide.WIDTHS, (253, 321, 353, 379, 429, 459, 501, 532, 618, 646, 729), strict=True))
# For Llama's gated layer at M = 2048, a width of 256 took 339 microseconds, and one of 160 took 412.
_WIDE_GATED = _WIDE | {256: 690}
_TRANSPOSED = dict(
    zip(transposed.TOKENS, (302, 336, 374, 417, 449, 496, 536, 560, 648, 689, 779), strict=True)
)
_SWAPPED = {(16, 64): 130, (32, 64): 140, (64, 64): 165, (128, 64): 234, (64, 128): 292, (128, 128): 380}
_SWAPPED |= {(tokens, 128): time for tokens, time in zip(swapped.HALF_TILES, (250, 315, 390), strict=True)}
_MIXED = {(16, 64): 220, (32, 64): 260, (64, 64): 335, (128, 64): 455, (32, 128): 460, (64, 128): 560}
_MIXED |= {(tokens, 128): 250 + 21 * tokens // 5 for tokens in transposed.TOKENS}
# The extra time of a K tile that has scales of its own, unless a second team hides it.
_WIDE_SCALES, _SWAPPED_SCALES = 70, 120
# The time to finish 128 x 128 of a tile, and the least that any tile takes. Joining a split K takes more.
_FINISH, _SWAPPED_FINISH, _LEAST_FINISH, _SPLIT, _MIXED_SPLIT = 1300, 3200, 1000, 3000, 1500
_LIKELY_BATCHES = 8  # where they are a free size


def likely_batches(gemm: Gemm) -> int:
    return gemm.batches or _LIKELY_BATCHES


def sms_in_reach(split: int, sm_count: int) -> int:
    """A cluster must fit within one group of SMs, so clusters of four cannot reach them all."""
    return sm_count * 3 // 4 if split > 2 else sm_count


def _k_tile(gemm: Gemm, config: Config) -> int:
    has_scales = is_promoted(gemm.a.scales)
    if isinstance(config, wide.Config):
        return (_WIDE_GATED if gemm.is_gated else _WIDE)[config.tile_n] + _WIDE_SCALES * has_scales
    if parts.is_mixed(gemm):
        return _MIXED[config.tile]
    if isinstance(config, transposed.Config):
        return _TRANSPOSED[config.tokens]
    return _SWAPPED[config.tile] + _SWAPPED_SCALES * (has_scales and config.teams == 1)


def nanoseconds(gemm: Gemm, config: Config, sm_count: int, m: Any, batches: Any = None) -> Any:
    """A wave of blocks takes nearly as long when it leaves most SMs idle as when it fills them.

    Reading the weights from memory is left out, since it costs every config the same.
    """
    (tokens, rows), split = config.tile, getattr(config, "split", 1)
    finish = (_SWAPPED_FINISH if isinstance(config, swapped.Config) else _FINISH) * tokens * rows // 128**2
    each = ceil_div(parts.k_tiles(gemm), split) * _k_tile(gemm, config) + max(finish, _LEAST_FINISH)
    each += (_MIXED_SPLIT if parts.is_mixed(gemm) else _SPLIT) * (split > 1)
    batches, sms = likely_batches(gemm) if batches is None else batches, sms_in_reach(split, sm_count)
    blocks = batches * ceil_div(m, tokens) * (ceil_div(gemm.n, rows) * split)
    waves = ceil_div(blocks, sms)
    if isinstance(config, swapped.Config) and tokens in swapped.HALF_TILES:
        # They pay only in a single wave. Later ones overlap nothing, and read all of A again for each column.
        waves = 2 * waves - 1
    # Idle SMs leave their power and bandwidth to the others.
    return (waves * (7 * sms) + blocks) * each // (8 * sms)


def worth_keeping(times: Sequence[np.ndarray], most: int, least_gain: float, fixed: int = 0) -> list[int]:
    """Chooses configs by their times at the likely sizes, dropping the least useful one by one.

    A config's gain is the sum, over the sizes, of the share of the time that it saves.
    The first `fixed` configs stay.
    """
    kept, logs = list(range(len(times))), np.log(times)
    while len(kept) > max(fixed, 1):
        best, second = np.sort(logs[kept], 0)[:2]
        gains = ((logs[kept[fixed:]] == best) * (second - best)).sum(1)
        if len(kept) <= most and gains.min() > least_gain:
            break
        del kept[fixed + int(gains.argmin())]
    return kept
