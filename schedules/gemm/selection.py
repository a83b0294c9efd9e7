"""Gives a GEMM the fastest family of kernels that takes it on a target, and says why not a faster one."""

from collections.abc import Sequence
from types import ModuleType

from tvm.target import Target

from ...lowering.targets import compute_capability, is_cuda
from ..core.matrix import ComputedScales
from ..core.selection import sm_count
from ..core.variant import Variant
from ..core.vectors import vectors_of
from .cpu import convolution as cpu_convolution
from .cpu import grouped as cpu_grouped
from .cpu import heuristics as cpu
from .cpu import strips
from .hopper import convolution as hopper_convolution
from .hopper import grouped as hopper_grouped
from .hopper import heuristics as hopper
from .hopper import swapped
from .mma import heuristics as mma
from .problem import Gemm


def decline(gemm: Gemm, target: Target) -> str:
    """Why no kernel of ours takes it. On a GPU, the mma kernels take everything."""
    if is_cuda(target):
        return ""
    if gemm.is_batched:
        return "the CPU's kernels take no batch"
    if any(isinstance(matrix.scales, ComputedScales) for matrix in (gemm.a, gemm.b)):
        return "in a TVM program, the CPU's kernels take one scale for each row or tensor"
    return ""


def _cpu_family(gemm: Gemm, target: Target) -> ModuleType:
    if gemm.groups or gemm.image_rows:
        return cpu_grouped if gemm.groups else cpu_convolution
    return strips if gemm.b.transposed and gemm.n >= vectors_of(target).lanes else cpu


def _hopper_family(gemm: Gemm) -> ModuleType:
    return hopper_convolution if gemm.image_rows else hopper


def without_wgmma(gemm: Gemm, target: Target) -> str:
    if gemm.cast:
        return f"cast={gemm.cast!r} was asked for"
    arch = target.attrs["arch"]
    if arch != "sm_90a":
        return f"wgmma needs a Hopper GPU (sm_90), not {arch}"
    return _hopper_family(gemm).decline(gemm)


def variants(gemm: Gemm, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return _cpu_family(gemm, target).variants(gemm, vectors_of(target))
    if declined := without_wgmma(gemm, target):
        chosen = mma.variants(gemm, compute_capability(target), sm_count())
        return [variant.after_declining(declined) for variant in chosen]
    return (hopper_grouped if gemm.groups else _hopper_family(gemm)).variants(gemm, sm_count())


def for_lone_rows(gemms: Sequence[Gemm], target: Target) -> swapped.Config | None:
    """The config of one kernel that computes GEMMs with the same `unquantized_a`, if there is one."""
    has_wgmma = is_cuda(target) and not any(without_wgmma(gemm, target) for gemm in gemms)
    return hopper.for_lone_rows(gemms, sm_count()) if has_wgmma else None


def candidates(gemm: Gemm, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return _cpu_family(gemm, target).candidates(gemm, vectors_of(target))
    wgmma = [] if without_wgmma(gemm, target) else _hopper_family(gemm).candidates(gemm, sm_count())
    if wgmma and gemm.dependent_launch:  # one mma kernel in the function would cost the others that launch
        return wgmma
    return wgmma + mma.candidates(gemm, compute_capability(target))
