"""Gives a quantization the fastest family of kernels that takes it on a target."""

from tvm.target import Target

from ...lowering.targets import compute_capability, has_dependent_launch, is_cuda
from ..core.selection import sm_count
from ..core.variant import Variant
from ..core.vectors import vectors_of
from . import cpu, cpu_formula, cuda_blocks, cuda_rows
from .problem import Quantization, RowCast


def in_one_pass(problem: Quantization | RowCast, target: Target) -> bool:
    """Whether a kernel that takes a row at a time fits. Only those compute a prologue."""
    if not is_cuda(target):
        return problem.k > 0 and (isinstance(problem, RowCast) or problem.encoding.block[0] == 1)
    return not cuda_rows.decline(problem, compute_capability(target))


def variants(problem: Quantization, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return [cpu.variant(problem, vectors_of(target))]
    if declined := cuda_rows.decline(problem, compute_capability(target)):
        return [cuda_blocks.variant(problem).after_declining(declined)]
    return cuda_rows.variants(problem, sm_count(), has_dependent_launch(target))


def cast_variants(problem: RowCast, target: Target) -> list[Variant]:
    if not in_one_pass(problem, target):
        raise NotImplementedError(f"no kernel for {target.kind.name} computes {problem}")
    if not is_cuda(target):
        return [cpu_formula.variant(problem, vectors_of(target))]
    return cuda_rows.variants(problem, sm_count(), has_dependent_launch(target))


def candidates(problem: Quantization | RowCast, target: Target) -> list[Variant]:
    configs = cuda_rows.configs(problem) if is_cuda(target) and in_one_pass(problem, target) else ()
    return [cuda_rows.variant(problem, config, has_dependent_launch(target)) for config in configs]
