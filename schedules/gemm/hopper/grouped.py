"""Chooses among the Hopper kernels for a grouped GEMM, by the rows that a group has on average."""

import dataclasses
import functools
import math
from typing import Any

from ...core.variant import Variant
from ..problem import Gemm
from . import cost, heuristics, parts, swapped, transposed, wide

# For each tile of tokens, the average at which groups of random sizes begin to need a second tile.
_MOST_AVERAGE = {16: 8, 32: 22, 64: 48}
_AREAS = [128 * side for side in (128, 192, 256)]
# With narrow weights, only these two sizes have been timed.
_MIXED_AREAS = _AREAS[::2]


def _swapped(gemm: Gemm, tokens: int, rows: int = 64) -> swapped.Config:
    """The largest tile within these sizes that the operands leave room for.

    While one block looks up its group or stores its tile, the others on its SM keep the memory busy.
    """
    tiles = ((own, size) for size in (128, 64, 32, 16) for own in (128, 64) if size <= tokens and own <= rows)
    configs = (swapped.Config(*tile, 1, blocks) for tile in tiles for blocks in (4, 2, 1))
    return next(config for config in configs if config.is_legal(gemm))


def _nanoseconds(gemm: Gemm, config: wide.Config | transposed.Config, sm_count: int, m: Any) -> Any:
    """A group's last tile is half full on average."""
    assert gemm.groups
    return cost.nanoseconds(gemm, config, sm_count, m + gemm.groups * config.tile[0] // 2)


def variants(gemm: Gemm, sm_count: int) -> list[Variant]:
    assert gemm.groups
    few = [
        swapped.variant(gemm, _swapped(gemm, tokens)).up_to(max(tokens, average * gemm.groups))
        for tokens, average in _MOST_AVERAGE.items()
    ]
    if declined := heuristics.decline_large_m(gemm):
        return [*few, swapped.variant(gemm, _swapped(gemm, 128, 128)).after_declining(declined)]
    configs = [
        each
        for each in heuristics.large_configs(gemm)
        if parts.is_mixed(gemm) or isinstance(each, wide.Config)
    ]
    areas = _MIXED_AREAS if parts.is_mixed(gemm) else _AREAS
    return few + [
        dataclasses.replace(
            heuristics.variant(gemm, config, sm_count),
            cost=functools.partial(_nanoseconds, gemm, config, sm_count),
        )
        for config in [each for each in configs if math.prod(each.tile) in areas] or configs
    ]
