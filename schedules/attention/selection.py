"""Gives attention its kernels on a target, and says what scratch memory they need."""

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
from .mma import kernel as mma
from .mma.tiles import PARTIAL_FLOATS
from .problem import AttentionProblem

SCRATCH = "partials", "staged_v", "staged_scales"


def scratch(problem: AttentionProblem, queries: Any, keys: Any, batch: Any) -> dict[str, Operand]:
    """It is the same on every target, so that a graph that calls attention compiles for any."""
    operands = {"partials": Operand((PARTIAL_FLOATS,), "float32")}
    if hopper.in_fp8(problem) and not hopper.decline(problem):
        is_staged = (min if isinstance(queries, int) else tirx.min)(queries // hopper.LEAST_QUERIES, 1)
        tiles = is_staged * staging.tile_count(problem, batch, keys)
        operands["staged_v"] = Operand((tiles * (staging.padded_width(problem) * staging.KEYS),), "uint8")
        if staging.has_row_scales(problem):
            operands["staged_scales"] = Operand((tiles * staging.SCALE_FLOATS,), "float32")
    return operands


def _without_wgmma(problem: AttentionProblem, target: Target) -> str:
    arch = target.attrs["arch"]
    return hopper.decline(problem) if arch == "sm_90a" else f"wgmma needs a Hopper GPU (sm_90), not {arch}"


def variants(problem: AttentionProblem, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return cpu.variants(problem, vectors_of(target))
    general = mma.variant(problem, mma.Config(), compute_capability(target), sm_count())
    if declined := _without_wgmma(problem, target):
        return [general.after_declining(declined)]
    return [hopper.variant(problem, hopper.configs(problem)[0], sm_count()), general]


def candidates(problem: AttentionProblem, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return cpu.candidates(problem, vectors_of(target))
    configs = [] if _without_wgmma(problem, target) else hopper.configs(problem)
    general = [
        mma.variant(problem, config, compute_capability(target), sm_count())
        for config in mma.configs(compute_capability(target))
    ]
    return [*(hopper.variant(problem, config, sm_count()) for config in configs), *general]
