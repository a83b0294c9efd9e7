"""Gives each operator its schedules for a target, and says why."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm.target import Target

from ...lowering.paths import Path
from ...lowering.targets import compute_capability, is_cuda
from ...ops.linear import MAX_EXTENT, Linear, Operator, Quantize
from ..gemm.cpu import panels as cpu_linear
from ..gemm.hopper import heuristics as hopper
from ..gemm.mma import heuristics as mma
from ..gemm.problem import linear_problem, linear_product
from ..quantize import cpu as cpu_quantize
from ..quantize import cuda_blocks as cuda_quantize
from ..quantize import cuda_rows as cuda_quantize_rows
from .variant import Variant
from .vectors import vectors_of

_H100_SMS = 132


@dataclass(frozen=True)
class Choice:
    """The schedule that one kernel got for some values of M."""

    kernel: str
    rows: str
    schedule: str
    instruction: str
    declined: str = ""  # why a faster schedule was not used


@functools.cache
def sm_count() -> int:
    """Of this machine's GPU. It decides speed alone: a kernel is right on a card with any number."""
    device = tvm.cuda()
    return device.multi_processor_count if device.exist else _H100_SMS


def variants(op: Operator, target: Target) -> list[Variant]:
    if not is_cuda(target):
        vectors = vectors_of(target)
        return (
            [cpu_quantize.variant(op, vectors)]
            if isinstance(op, Quantize)
            else cpu_linear.variants(op, vectors)
        )
    if isinstance(op, Quantize):
        if declined := cuda_quantize_rows.decline(op, compute_capability(target)):
            return [cuda_quantize.variant(op).after_declining(declined)]
        return cuda_quantize_rows.variants(op, sm_count(), compute_capability(target) >= 90)
    declined = without_wgmma(target, op.cast) or hopper.decline(op)
    if not declined:
        return hopper.variants(op, sm_count())
    product_of = functools.partial(linear_product, op)
    chosen = mma.variants(linear_problem(op), compute_capability(target), sm_count(), product_of)
    return [variant.after_declining(declined) for variant in chosen]


def candidates(op: Operator, target: Target) -> list[Variant]:
    """What the tuner may put in the place of `variants`, for some M.

    Where wgmma takes a layer, mma is left out: in one function, they would all lose their early start.
    """
    if not is_cuda(target):
        return cpu_linear.candidates(op, vectors_of(target)) if isinstance(op, Linear) else []
    capability = compute_capability(target)
    if isinstance(op, Quantize):
        configs = () if cuda_quantize_rows.decline(op, capability) else cuda_quantize_rows.configs(op)
        return [cuda_quantize_rows.variant(op, config, capability >= 90) for config in configs]
    if without_wgmma(target, op.cast) or hopper.decline(op):
        return mma.candidates(linear_problem(op), capability, functools.partial(linear_product, op))
    return hopper.candidates(op, sm_count())


def without_wgmma(target: Target, cast: Path | None) -> str:
    """Why the wgmma kernels are out of the question, whatever the shapes."""
    if cast:
        return f"cast={cast!r} was asked for"
    arch = target.attrs["arch"]
    return "" if arch == "sm_90a" else f"wgmma needs a Hopper GPU (sm_90), not {arch}"


def describe_rows(low: int, high: int) -> str:
    return f"M = {low}" if low == high else f"{low} <= M <= {high}"


def choices_among(kernel: str, every: Sequence[Variant], m: int | None) -> list[Choice]:
    """Every variant, or only the one that runs for `m`."""
    found, least = [], 1
    for index, variant in enumerate(every):
        if variant.min_m > 1:
            rows = describe_rows(variant.min_m, variant.max_m)
        elif variant.max_m < least:
            continue  # a tuned one comes first
        elif variant.max_m < MAX_EXTENT:
            rows = f"M <= {variant.max_m}" if least == 1 else f"{least} <= M <= {variant.max_m}"
            least = variant.max_m + 1
        else:
            rows = "any M" if least == 1 else f"{'some ' if variant.cost else ''}M >= {least}"
            rows = describe_rows(m, m) if m and variant.cost else rows
        found.append(Choice(kernel, rows, variant.schedule, variant.instruction, variant.declined))
        if m is not None and all(variant.conditions(m, every[index + 1 :])):
            return found[-1:]
    return found
