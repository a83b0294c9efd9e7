"""Lowers a Relax module for the virtual machine, with our kernels for what they match."""

from tvm import ir, relax, tirx, transform
from tvm.relax.backend.cuda import pipeline as stock
from tvm.target import Target

from ..lowering.targets import is_cuda
from ..schedules import selection
from ..schedules.rules import apply_rules
from ..schedules.selection import Choice
from .byoc import BACKEND, match_function, patterns_for


def schedule_functions(mod: ir.IRModule, target: Target) -> tuple[ir.IRModule, list[Choice]]:
    scheduled, choices = mod.clone(), []
    for name, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc):
            scheduled[name], choice = apply_rules(func, target, name.name_hint)
            choices.append(choice)
    return scheduled, choices


def lower(mod: ir.IRModule, target: Target) -> tuple[ir.IRModule, list[Choice]]:
    """FoldConstant is left out on purpose: it would evaluate FP8 casts with stock TVM."""
    passes = relax.transform
    partition = passes.FuseOpsByPattern(patterns_for(target), bind_constants=False, annotate_codegen=True)
    dispatch = (
        stock.library_dispatch_passes(target) if is_cuda(target) else [relax.backend.DispatchSortScan()]
    )
    fuse = [passes.LegalizeOps(), passes.AnnotateTIROpPattern(), passes.FuseOps(), passes.FuseTIR()]
    with target:
        mod = transform.Sequential(
            [passes.DecomposeOpsForInference(), passes.ConvertToDataflow(), partition]
        )(mod)
        ours = [func for func in mod.functions.values() if func.attrs.get("Codegen") == BACKEND]
        ops = sorted({match_function(func)[0].op for func in ours}, key=repr)
        mod = transform.Sequential([passes.RunCodegen(), *dispatch, *fuse])(mod)
        mod, others = schedule_functions(mod, target)
        mod = transform.Sequential([*stock.dataflow_lower_passes(target), *stock.finalize_passes(target)])(
            mod
        )
    return mod, [choice for op in ops for choice in selection.choices(op, target)] + others
