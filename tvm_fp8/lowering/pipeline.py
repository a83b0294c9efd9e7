"""The TIR pipeline, which is also `tvm.compile(..., tir_pipeline="tvm_fp8")`."""

import functools
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import ir, tirx, transform
from tvm.runtime import Executable
from tvm.target import Target

from ..compat.async_pipeline import check_async_pipelines
from ..compat.bool_vectors import without_bool_vectors
from ..compat.cuda_doubles import with_exact_doubles
from ..compat.cuda_without_driver import check_kernels
from ..compat.cuda_without_driver import cuda_sources as cuda_sources
from ..compat.mixed_dialects import lower_each_dialect
from ..compat.pass_errors import without_listing
from ..compat.vm_memory import provide_workspaces
from .casts import cast_of
from .cutlass import lower_cuda_casts, mark_for_exact_compilation
from .datatypes import format_of
from .erase import erase_small_floats
from .expand import expand_casts, has_cast
from .targets import is_cuda

PIPELINE = "tvm_fp8"
_ALWAYS_EXACT = "tvm_fp8.exact"


def uses_small_floats(func: tirx.PrimFunc) -> bool:
    """Looks only where a dtype can first appear, so that other programs pay next to nothing."""
    types: list[ir.Type] = [param.ty for param in func.params]
    sources: list[ir.Expr] = []
    tvm_ffi.structural_walk(
        func, [(ir.PrimType, types.append), ((tirx.Cast, tirx.FloatImm, ir.Call), sources.append)]
    )
    return any(map(format_of, types)) or any(format_of(expr.ty) or cast_of(expr) for expr in sources)


def _map(change: Callable[[tirx.PrimFunc], tirx.PrimFunc], mod: ir.IRModule) -> ir.IRModule:
    return ir.IRModule({name: change(func) for name, func in mod.functions_items()}, attrs=mod.attrs)


def _pipeline(marks_every_kernel: bool) -> tuple[transform.Pass, Callable, Callable]:
    _, finalize_host, finalize_device = tirx.get_tir_pipeline("s_tir")

    def mended(func: tirx.PrimFunc) -> tirx.PrimFunc:
        check_async_pipelines(func)
        return without_bool_vectors(func) if is_cuda(func.attrs["target"]) else func

    def before(func: tirx.PrimFunc) -> tirx.PrimFunc:
        if not uses_small_floats(func):
            return func
        func = erase_small_floats(func)
        return lower_cuda_casts(func) if is_cuda(func.attrs["target"]) else func

    def after(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return expand_casts(func) if has_cast(func.body) else func

    def finished(func: tirx.PrimFunc) -> tirx.PrimFunc:
        func = provide_workspaces(func)
        return with_exact_doubles(func) if is_cuda(func.attrs["target"]) else func

    def mark(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return mark_for_exact_compilation(func) if is_cuda(func.attrs["target"]) else func

    @transform.module_pass(opt_level=0, name=PIPELINE)
    def lower(mod: ir.IRModule, _: transform.PassContext) -> ir.IRModule:
        erased = _map(before, mod := _map(mended, mod))
        is_changed = any(not erased[name].same_as(func) for name, func in mod.functions_items())
        lowered = _map(after, lower_each_dialect(erased)) if is_changed else lower_each_dialect(mod)
        lowered = _map(finished, lowered)
        return _map(mark, lowered) if is_changed or marks_every_kernel else lowered

    return lower, finalize_host, finalize_device


tirx.register_tir_pipeline(PIPELINE, functools.partial(_pipeline, marks_every_kernel=False))
tirx.register_tir_pipeline(_ALWAYS_EXACT, functools.partial(_pipeline, marks_every_kernel=True))


def lowered(func: tirx.PrimFunc, target: Target) -> ir.IRModule:
    """Its kernels and the host's function, as they are just before their code is generated."""
    with target:
        return _pipeline(True)[0](
            tirx.transform.BindTarget(target.with_host("llvm"))(ir.IRModule({"main": func}))
        )


def build(mod: tirx.PrimFunc | ir.IRModule, target: Target) -> Executable:
    """Compiles scheduled TIR, and any Relax functions that are already lowered for the VM."""
    with without_listing(PIPELINE):
        executable = tvm.compile(mod, target, relax_pipeline=None, tir_pipeline=_ALWAYS_EXACT)
    if is_cuda(target):
        check_kernels(executable.mod, target)
    return executable
