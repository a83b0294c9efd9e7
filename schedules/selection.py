"""Gives each operator its schedules for a target, and says why."""

import functools
from dataclasses import dataclass

import tvm
from tvm.target import Target

from ..lowering.targets import is_cuda
from ..ops import MAX_EXTENT, Operator, Quantize
from . import cpu_linear, cpu_quantize, cuda_quantize, cuda_tiled, hopper
from .cpu_vectors import vectors_of
from .kernel import Variant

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
        return [cuda_quantize.variant(op)]
    arch = target.attrs["arch"]
    declined = hopper.decline(op) if arch == "sm_90a" else f"wgmma needs a Hopper GPU (sm_90), not {arch}"
    return [cuda_tiled.variant(op, declined)] if declined else hopper.variants(op, sm_count())


def choices(op: Operator, target: Target, m: int | None = None) -> list[Choice]:
    """Every variant of the operator, or only the one that runs for `m`."""
    found, least, every = [], 1, variants(op, target)
    for index, variant in enumerate(every):
        if variant.max_m < MAX_EXTENT:
            rows = f"M <= {variant.max_m}" if least == 1 else f"{least} <= M <= {variant.max_m}"
            least = variant.max_m + 1
        else:
            rows = "any M" if least == 1 else f"{'some ' if variant.cost else ''}M >= {least}"
        found.append(Choice(str(op), rows, variant.schedule, variant.instruction, variant.declined))
        if m is not None and all(variant.conditions(m, every[index + 1 :])):
            return found[-1:]
    return found
