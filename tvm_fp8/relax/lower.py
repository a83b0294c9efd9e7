"""Lowers a Relax module for the virtual machine, with our kernels for what they match."""

from tvm import ir, relax, tirx, transform
from tvm.relax.backend.cuda import pipeline as stock
from tvm.target import Target

from ..compat.memory_planner import finalize_passes
from ..lowering.paths import Path
from ..lowering.targets import is_cuda
from ..schedules.core import records
from ..schedules.core.selection import Choice
from ..schedules.rules.apply import apply_rules
from .byoc import BACKEND, match_function, patterns_for
from .call_kernels import fuse_kernels
from .small_floats import retype_as_codes, widen_operators


def schedule_functions(
    mod: ir.IRModule, target: Target, cast: Path | None
) -> tuple[ir.IRModule, list[Choice]]:
    scheduled, choices = mod.clone(), []
    for name, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc):
            scheduled[name], its_choices = apply_rules(func, target, name.name_hint, cast)
            choices += its_choices
    return scheduled, choices


def lower(mod: ir.IRModule, target: Target, cast: Path | None = None) -> tuple[ir.IRModule, list[Choice]]:
    """FoldConstant is left out on purpose: it would evaluate FP8 casts with stock TVM."""
    passes = relax.transform
    partition = passes.FuseOpsByPattern(patterns_for(target), bind_constants=False, annotate_codegen=True)
    dispatch = (
        stock.library_dispatch_passes(target) if is_cuda(target) else [relax.backend.DispatchSortScan()]
    )
    fuse = [passes.LegalizeOps(), passes.AnnotateTIROpPattern(), passes.FuseOps(), passes.FuseTIR()]
    with target:
        prepare = [passes.DecomposeOpsForInference(), passes.ConvertToDataflow()]
        mod = transform.Sequential(prepare)(widen_operators(mod))
        mod, fused = fuse_kernels(mod, target, cast) if is_cuda(target) else (mod, [])
        mod = partition(mod)
        ours = [func for func in mod.functions.values() if func.attrs.get("Codegen") == BACKEND]
        ops = sorted({match_function(func, cast).op for func in ours}, key=repr)
        mod = transform.Sequential([*dispatch, *fuse])(
            passes.RunCodegen({BACKEND: {"cast": cast}} if cast else None)(mod)
        )
        mod, others = schedule_functions(mod, target, cast)
        mod = retype_as_codes(mod)
        mod = transform.Sequential([*stock.dataflow_lower_passes(target), *finalize_passes(mod, target)])(mod)
    return mod, fused + [choice for op in ops for choice in records.choices(op, target)] + others
