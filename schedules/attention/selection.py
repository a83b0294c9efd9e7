"""Gives attention its kernels on a target, and says what scratch memory they need."""

from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.target import Target

from ...lowering.targets import compute_capability, is_cuda
from ..core.operator import Operand
from ..core.selection import sm_count
from ..core.variant import Variant
from ..core.vectors import vectors_of
from . import cpu
from .hopper import kernel as hopper
from .hopper import staging
from .hopper.config import configs
from .hopper.operands import decline
from .mma import kernel as mma
from .mma.tiles import PARTIAL_FLOATS
from .problem import AttentionProblem

SCRATCH = "partials", *staging.SCRATCH


def _is_prefill(problem: AttentionProblem, queries: Any, batch: Any) -> Any:
    """1 or 0. Packed queries count by their mean."""
    least, most = (min, max) if isinstance(queries + batch, int) else (tirx.min, tirx.max)
    return least(queries // hopper.LEAST_QUERIES // (most(batch, 1) if problem.page_tokens else 1), 1)


def scratch(problem: AttentionProblem, queries: Any, keys: Any, batch: Any) -> dict[str, Operand]:
    """It is the same on every target, so that a graph that calls attention compiles for any."""
    operands = {"partials": Operand((PARTIAL_FLOATS,), "float32")}
    if decline(problem):
        return operands
    staged_sequences = _is_prefill(problem, queries, batch) * batch
    return operands | staging.scratch(problem, staged_sequences, keys * (problem.page_tokens or 1))


def _without_wgmma(problem: AttentionProblem, target: Target) -> str:
    arch = target.attrs["arch"]
    return decline(problem) if arch == "sm_90a" else f"wgmma needs a Hopper GPU (sm_90), not {arch}"


def variants(problem: AttentionProblem, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return cpu.variants(problem, vectors_of(target))
    general = mma.variant(problem, mma.Config(), target, sm_count())
    if declined := _without_wgmma(problem, target):
        return [general.after_declining(declined)]
    prefill = hopper.variant(problem, configs(problem)[0], sm_count())
    if not problem.page_tokens:
        return [prefill, general]
    return [
        replace(prefill, cost=lambda queries, _, batch, __: hopper.LEAST_QUERIES * batch),
        replace(general, cost=lambda queries, *_: queries),
    ]


def candidates(problem: AttentionProblem, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return cpu.candidates(problem, vectors_of(target))
    own = [] if _without_wgmma(problem, target) or problem.page_tokens else configs(problem)
    general = [
        mma.variant(problem, config, target, sm_count()) for config in mma.configs(compute_capability(target))
    ]
    return [*(hopper.variant(problem, config, sm_count()) for config in own), *general]
