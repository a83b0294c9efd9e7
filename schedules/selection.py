"""Gives each operator its schedules for a target, and says why."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm.target import Target

from ..lowering.targets import compute_capability, is_cuda
from ..ops import MAX_EXTENT, Operator, Quantize
from ..paths import Path
from . import cpu_linear, cpu_quantize, cuda_quantize, cuda_quantize_rows, hopper, mma
from .cpu_vectors import vectors_of
from .kernel import Variant
from .product import linear_problem, linear_product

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


def without_wgmma(target: Target, cast: Path | None) -> str:
    """Why the wgmma kernels are out of the question, whatever the shapes."""
    if cast:
        return f"cast={cast!r} was asked for"
    arch = target.attrs["arch"]
    return "" if arch == "sm_90a" else f"wgmma needs a Hopper GPU (sm_90), not {arch}"


def choices(op: Operator, target: Target, m: int | None = None) -> list[Choice]:
    return choices_among(str(op), variants(op, target), m)


def choices_among(kernel: str, every: Sequence[Variant], m: int | None) -> list[Choice]:
    """Every variant, or only the one that runs for `m`."""
    found, least = [], 1
    for index, variant in enumerate(every):
        if variant.max_m < MAX_EXTENT:
            rows = f"M <= {variant.max_m}" if least == 1 else f"{least} <= M <= {variant.max_m}"
            least = variant.max_m + 1
        else:
            rows = "any M" if least == 1 else f"{'some ' if variant.cost else ''}M >= {least}"
        found.append(Choice(kernel, rows, variant.schedule, variant.instruction, variant.declined))
        if m is not None and all(variant.conditions(m, every[index + 1 :])):
            return found[-1:]
    return found
