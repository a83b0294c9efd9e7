"""Chooses among the mma kernels, which take any GPU, shape, format and scaling."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, get_args

from ....intrinsics.mma import CHUNK_BYTES, ROWS, short_name
from ....lowering.paths import FP8_CAPABILITY, Path
from ...core.variant import Variant, ceil_div
from ..problem import Problem, Product
from . import direct as mma_direct
from . import pipelined as mma_pipelined
from .pipelined import Config
from .plan import Plan, folds_scale, plan_for

_SMALL = Config(64, 64, 2, 2)
_SMALL_IN_MORE_WARPS = Config(64, 64, 4, 2)  # where decoding needs the registers
_LARGE = Config(128, 128, 2, 2)
# With a second set of sums, or with more work on the way in, a warp has room for half as many.
_LARGE_IN_MORE_WARPS = Config(128, 128, 2, 4)

ProductOf = Callable[[Any], Product]


def pipelined(plan: Plan, config: Config, product_of: ProductOf) -> Variant:
    return Variant(
        f"mma_{plan.path} {config.tile_m}x{config.tile_n}x{config.tile_k}, {config.stages(plan)} stages",
        short_name(plan.instruction),
        lambda tensors: mma_pipelined.kernel(plan, config, product_of(tensors)),
        declined=plan.declined,
        knobs=dataclasses.asdict(config),
        tile_m=config.tile_m,
    )


def direct(plan: Plan, tile_n: int, product_of: ProductOf) -> Variant:
    return Variant(
        f"mma_direct {ROWS}x{tile_n}, K split {mma_direct.WARPS}",
        short_name(plan.instruction),
        lambda tensors: mma_direct.kernel(plan, tile_n, product_of(tensors)),
        knobs={"tile_n": tile_n},
        tile_m=ROWS,
    )


def _is_lean_to_cast(plan: Plan) -> bool:
    """Whether it needs no registers for reordering bytes, or for casting by bits."""
    return plan.capability >= FP8_CAPABILITY and not any(
        side.transposed or plan.is_decoded(side) for side in plan.sides
    )


def _deepened(config: Config, plan: Plan) -> Config:
    """Twice the K in a tile halves the barriers, where cp.async fills it and three still fit."""
    deep = dataclasses.replace(config, tile_k=2 * config.tile_k)
    is_async = all(side.alignment == CHUNK_BYTES and plan.is_copied_as_is(side) for side in plan.sides)
    if (
        not is_async
        or (plan.period and config != _SMALL)
        or deep.stages(plan) < 3
        or plan.problem.k <= deep.tile_k
    ):
        return config
    return dataclasses.replace(deep, defers=config == _LARGE and _is_lean_to_cast(plan))


def _configs(plan: Plan) -> list[Config]:
    """For middling M, and then for large M, unless decoding or single loads are the whole cost."""
    if any(map(folds_scale, plan.sides)) or all(plan.terms(side) > 1 for side in plan.sides):
        return [_SMALL_IN_MORE_WARPS]
    if any(plan.terms(side) > 1 or side.alignment < 4 for side in plan.sides):
        return [_SMALL]
    is_lean = plan.period is None and all(
        side.alignment >= 8 and (plan.is_copied_as_is(side) or _is_lean_to_cast(plan)) for side in plan.sides
    )
    return [_deepened(config, plan) for config in (_SMALL, _LARGE if is_lean else _LARGE_IN_MORE_WARPS)]


def candidates(problem: Problem, capability: int, product_of: ProductOf) -> list[Variant]:
    """On each path that the operands allow, or on the one that was asked for."""
    plans, found = [], []
    for path in [problem.cast] if problem.cast else get_args(Path):
        with contextlib.suppress(ValueError):
            plans.append(plan_for(dataclasses.replace(problem, cast=path), capability))
    for plan in plans:
        if plan.path == "direct":
            found += [direct(plan, tile_n, product_of) for tile_n in (ROWS, 2 * ROWS)]
            continue
        shallow = _SMALL, _SMALL_IN_MORE_WARPS, _LARGE, _LARGE_IN_MORE_WARPS
        configs = dict.fromkeys([*shallow, *(_deepened(config, plan) for config in shallow)])
        found += [pipelined(plan, config, product_of) for config in configs if config.stages(plan) >= 2]
    return found


def variants(
    problem: Problem, capability: int, sm_count: int, product_of: ProductOf, batches: int = 1
) -> list[Variant]:
    """The sizes at which one gives way to the next were measured on Hopper."""

    def blocks_across(tile_n: int) -> int:
        return max(1, batches * ceil_div(problem.n, tile_n))

    plan, chosen = plan_for(problem, capability), []
    if plan.path == "direct" or not (problem.cast or any(side.transposed for side in plan.sides)):
        unstaged = dataclasses.replace(plan, path="direct")
        # Wider blocks read the activations fewer times, but there must be enough of them.
        if blocks_across(2 * ROWS) < 2 * sm_count:
            chosen.append(dataclasses.replace(direct(unstaged, ROWS, product_of), max_m=ROWS))
        wide = direct(unstaged, 2 * ROWS, product_of)
        if plan.path == "direct":
            return [*chosen, wide]
        # Every 16 rows read the weights again, which pays only while tiles would leave SMs idle.
        passes = min(4, max(1, 4 * sm_count // blocks_across(2 * ROWS)))
        chosen.append(dataclasses.replace(wide, max_m=passes * ROWS))
    *small, large = _configs(plan)
    for config in small:  # until large tiles would occupy two thirds of the card
        max_m = max(config.tile_m, 2 * sm_count // 3 // blocks_across(large.tile_n) * large.tile_m)
        chosen.append(dataclasses.replace(pipelined(plan, config, product_of), max_m=max_m))
    return [*chosen, pipelined(plan, large, product_of)]
