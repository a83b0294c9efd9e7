"""The TIR pipeline, and `tvm.compile` with it."""

from collections.abc import Callable

import tvm
from tvm import ir, tirx, transform
from tvm.runtime import Executable, Module
from tvm.target import Target

from . import nvrtc
from .casts import expand_cpu_casts, expand_cuda_casts
from .erase import erase_fp8
from .targets import is_cuda

PIPELINE = "tvm_fp8"


def _pipeline() -> tuple[transform.Pass, Callable, Callable]:
    s_tir_passes, finalize_host, finalize_device = tirx.get_tir_pipeline("s_tir")
    tirx_passes, _, _ = tirx.get_tir_pipeline("tirx")

    @transform.module_pass(opt_level=0)
    def lower_each_dialect(mod: ir.IRModule, _: transform.PassContext) -> ir.IRModule:
        """Neither stock pipeline builds a module that holds both S-TIR and TIRx functions."""
        lowered = ir.IRModule(attrs=mod.attrs)
        for is_s_tir, passes in ((True, s_tir_passes), (False, tirx_passes)):
            part = {name: f for name, f in mod.functions_items() if bool(f.attrs.get("s_tir")) == is_s_tir}
            if part:
                lowered.update(passes(ir.IRModule(part, attrs=mod.attrs)))
        return lowered

    passes = [erase_fp8, expand_cuda_casts, lower_each_dialect, expand_cpu_casts]
    return transform.Sequential(passes), finalize_host, finalize_device


tirx.register_tir_pipeline(PIPELINE, _pipeline)


def cuda_sources(module: Module) -> list[str]:
    own = [str(module.inspect_source("cuda"))] if module.kind == "cuda" else []
    return own + [source for child in module.imports for source in cuda_sources(child)]


def build(mod: tirx.PrimFunc | ir.IRModule, target: Target) -> Executable:
    """Compiles scheduled TIR, and any Relax functions that are already lowered for the VM."""
    if not is_cuda(target):
        return tvm.compile(mod, target, relax_pipeline=None, tir_pipeline=PIPELINE)
    arch = str(target.attrs["arch"])
    with nvrtc.as_tvm_compiler(arch):
        executable = tvm.compile(mod, target, relax_pipeline=None, tir_pipeline=PIPELINE)
    # Without a driver TVM only emits source, and would let invalid CUDA pass.
    for source in cuda_sources(executable.mod):
        nvrtc.compile_cuda(source, arch)
    return executable
