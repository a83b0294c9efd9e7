"""Chooses among the mma kernels, which take any GPU, shape, format and scaling."""

import contextlib
import dataclasses
import functools
from typing import get_args

from ....intrinsics.mma import CHUNK_BYTES, ROWS, short_name
from ....lowering.paths import FP8_CAPABILITY, Path
from ...core.tensors import ceil_div
from ...core.variant import Variant
from ..problem import Gemm
from . import direct, pipelined
from .pipelined import Config
from .plan import Plan, folds_scale, plan_for

_SMALL = Config(64, 64, 2, 2)
_SMALL_IN_MORE_WARPS = Config(64, 64, 4, 2)  # where decoding needs the registers
_LARGE = Config(128, 128, 2, 2)
# With a second set of sums, or with more work on the way in, a warp has room for half as many.
_LARGE_IN_MORE_WARPS = Config(128, 128, 2, 4)
_TALL = Config(128, 64, 4, 2)  # for a convolution with few filters, or with no registers to spare


def _pipelined(plan: Plan, config: Config) -> Variant:
    return Variant(
        f"mma_{plan.path} {config.tile_m}x{config.tile_n}x{config.tile_k}, {config.stages(plan)} stages",
        short_name(plan.instruction),
        functools.partial(pipelined.kernel, plan, config),
        family=f"mma_{plan.path}",
        knobs=dataclasses.asdict(config),
        declined=plan.declined,
        tile_m=config.tile_m,
    )


def _direct(plan: Plan, tile_n: int) -> Variant:
    return Variant(
        f"mma_direct {ROWS}x{tile_n}, K split {direct.WARPS}",
        short_name(plan.instruction),
        functools.partial(direct.kernel, plan, tile_n),
        family="mma_direct",
        knobs={"tile_n": tile_n},
        tile_m=ROWS,
    )


def _is_lean_to_cast(plan: Plan) -> bool:
    """Whether it needs no registers for reordering bytes, or for casting by bits."""
    return plan.capability >= FP8_CAPABILITY and not any(
        matrix.transposed or plan.is_decoded(matrix) for matrix in plan.matrices
    )


def _deepened(config: Config, plan: Plan) -> Config:
    """Twice the K in a tile halves the barriers, where cp.async fills it and three still fit."""
    deep = dataclasses.replace(config, tile_k=2 * config.tile_k)
    is_async = all(
        matrix.alignment == CHUNK_BYTES and plan.is_copied_as_is(matrix) for matrix in plan.matrices
    )
    if (
        not is_async
        or (plan.period and config != _SMALL)
        or deep.stages(plan) < 3
        or plan.gemm.k <= deep.tile_k
    ):
        return config
    return dataclasses.replace(deep, defers=config == _LARGE and _is_lean_to_cast(plan))


def _configs(plan: Plan) -> list[Config]:
    """A config for middling M and one for large M.

    Where decoding or single loads are the whole cost, one does.
    """
    if any(map(folds_scale, plan.matrices)) or all(plan.terms(matrix) > 1 for matrix in plan.matrices):
        return [_SMALL_IN_MORE_WARPS]
    if any(plan.terms(matrix) > 1 or matrix.alignment < 4 for matrix in plan.matrices):
        return [_SMALL]
    if plan.gemm.image_rows:  # finding each pixel takes registers too
        is_crowded = plan.period or any(map(plan.is_decoded, plan.matrices))
        return [_SMALL, _TALL if is_crowded or plan.gemm.n <= _TALL.tile_n else _LARGE_IN_MORE_WARPS]
    is_lean = plan.period is None and all(
        matrix.alignment >= 8 and (plan.is_copied_as_is(matrix) or _is_lean_to_cast(plan))
        for matrix in plan.matrices
    )
    return [_deepened(config, plan) for config in (_SMALL, _LARGE if is_lean else _LARGE_IN_MORE_WARPS)]


def candidates(gemm: Gemm, capability: int) -> list[Variant]:
    """The variants on each path that the operands allow, or on the one that was asked for."""
    plans, found = [], []
    for path in [gemm.cast] if gemm.cast else get_args(Path):
        with contextlib.suppress(ValueError):
            plans.append(plan_for(dataclasses.replace(gemm, cast=path), capability))
    for plan in plans:
        if plan.path == "direct":
            found += [_direct(plan, tile_n) for tile_n in (ROWS, 2 * ROWS)]
            continue
        shallow = _SMALL, _SMALL_IN_MORE_WARPS, _LARGE, _LARGE_IN_MORE_WARPS
        configs = dict.fromkeys([*shallow, *(_deepened(config, plan) for config in shallow)])
        found += [_pipelined(plan, config) for config in configs if config.stages(plan) >= 2]
    return found


def variants(gemm: Gemm, capability: int, sm_count: int) -> list[Variant]:
    """The sizes at which one gives way to the next were measured on Hopper. Groups count by their average."""

    def blocks_across(tile_n: int) -> int:
        return max(1, (gemm.groups or gemm.batches or 1) * ceil_div(gemm.n, tile_n))

    plan, chosen, groups = plan_for(gemm, capability), [], gemm.groups or 1
    is_staged = gemm.cast or gemm.image_rows or any(matrix.transposed for matrix in plan.matrices)
    if plan.path == "direct" or not is_staged:
        unstaged = dataclasses.replace(plan, path="direct")
        # Wider blocks read the activations fewer times, but there must be enough of them.
        if blocks_across(2 * ROWS) < 2 * sm_count:
            chosen.append(_direct(unstaged, ROWS).up_to(ROWS * groups))
        wide = _direct(unstaged, 2 * ROWS)
        if plan.path == "direct":
            return [*chosen, wide]
        # Every 16 rows read the weights again, which pays only while tiles would leave SMs idle.
        passes = min(4, max(1, 4 * sm_count // blocks_across(2 * ROWS)))
        chosen.append(wide.up_to(passes * ROWS * groups))
    *small, large = _configs(plan)
    for config in small:  # until large tiles would occupy two thirds of the card
        max_m = max(config.tile_m, 2 * sm_count // 3 // blocks_across(large.tile_n) * large.tile_m)
        chosen.append(_pipelined(plan, config).up_to(max_m * groups))
    return [*chosen, _pipelined(plan, large)]
