"""With no driver, TVM only emits a kernel's source, and so lets invalid CUDA pass."""

from tvm.runtime import Module
from tvm.target import Target

from .cuda_compiler import compile_cuda


def cuda_sources(module: Module) -> list[str]:
    own = [str(module.inspect_source("cuda"))] if module.kind == "cuda" else []
    return own + [source for child in module.imports for source in cuda_sources(child)]


def check_kernels(module: Module, target: Target) -> None:
    """Raises the CUDA compiler's error. With a driver, it finds what TVM has just compiled in its cache."""
    for source in cuda_sources(module):
        compile_cuda(source, str(target.attrs["arch"]))
