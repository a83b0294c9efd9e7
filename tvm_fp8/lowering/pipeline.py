"""The TIR pipeline, which is also `tvm.compile(..., tir_pipeline="tvm_fp8")`."""

import functools
from collections.abc import Callable

import tvm
from tvm import ir, tirx, transform
from tvm.runtime import Executable, Module
from tvm.target import Target

from . import casts
from .cuda_compiler import compile_cuda
from .cutlass import lower_cuda_casts, mark_for_exact_compilation
from .datatypes import SMALL_FLOAT
from .erase import erase_small_floats
from .expand import expand_casts
from .targets import is_cuda

PIPELINE = "tvm_fp8"
_ALWAYS_EXACT = "tvm_fp8.exact"


def uses_small_floats(func: tirx.PrimFunc) -> bool:
    """Searching the serialized function is several times as fast as visiting it from Python."""
    text = ir.save_json(func)
    return casts.PREFIX in text or (("_e" in text or "custom[" in text) and bool(SMALL_FLOAT.search(text)))


def _map(change: Callable[[tirx.PrimFunc], tirx.PrimFunc], mod: ir.IRModule) -> ir.IRModule:
    return ir.IRModule({name: change(func) for name, func in mod.functions_items()}, attrs=mod.attrs)


def _pipeline(marks_every_kernel: bool) -> tuple[transform.Pass, Callable, Callable]:
    s_tir_passes, finalize_host, finalize_device = tirx.get_tir_pipeline("s_tir")
    tirx_passes, _, _ = tirx.get_tir_pipeline("tirx")

    def lower_each_dialect(mod: ir.IRModule) -> ir.IRModule:
        """Neither stock pipeline builds a module that holds both S-TIR and TIRx functions."""
        lowered = ir.IRModule(attrs=mod.attrs)
        for is_s_tir, passes in ((True, s_tir_passes), (False, tirx_passes)):
            part = {name: f for name, f in mod.functions_items() if bool(f.attrs.get("s_tir")) == is_s_tir}
            if part:
                lowered.update(passes(ir.IRModule(part, attrs=mod.attrs)))
        return lowered

    def before(func: tirx.PrimFunc) -> tirx.PrimFunc:
        if not uses_small_floats(func):
            return func
        func = erase_small_floats(func)
        return lower_cuda_casts(func) if is_cuda(func.attrs["target"]) else func

    def after(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return expand_casts(func) if casts.PREFIX in ir.save_json(func) else func

    def mark(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return mark_for_exact_compilation(func) if is_cuda(func.attrs["target"]) else func

    @transform.module_pass(opt_level=0, name=PIPELINE)
    def lower(mod: ir.IRModule, _: transform.PassContext) -> ir.IRModule:
        erased = _map(before, mod)
        is_changed = any(not erased[name].same_as(func) for name, func in mod.functions_items())
        lowered = _map(after, lower_each_dialect(erased)) if is_changed else lower_each_dialect(mod)
        return _map(mark, lowered) if is_changed or marks_every_kernel else lowered

    return lower, finalize_host, finalize_device


tirx.register_tir_pipeline(PIPELINE, functools.partial(_pipeline, marks_every_kernel=False))
tirx.register_tir_pipeline(_ALWAYS_EXACT, functools.partial(_pipeline, marks_every_kernel=True))


def cuda_sources(module: Module) -> list[str]:
    own = [str(module.inspect_source("cuda"))] if module.kind == "cuda" else []
    return own + [source for child in module.imports for source in cuda_sources(child)]


def build(mod: tirx.PrimFunc | ir.IRModule, target: Target) -> Executable:
    """Compiles scheduled TIR, and any Relax functions that are already lowered for the VM."""
    executable = tvm.compile(mod, target, relax_pipeline=None, tir_pipeline=_ALWAYS_EXACT)
    # Without a driver TVM only emits source, and would let invalid CUDA pass.
    for source in cuda_sources(executable.mod) if is_cuda(target) else ():
        compile_cuda(source, str(target.attrs["arch"]))
    return executable
