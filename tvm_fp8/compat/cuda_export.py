"""Exports a library that stock TVM can load, even from a machine with no GPU.

With no driver, TVM keeps a kernel's source, and leaves it to the compiler of whoever loads it,
which lacks CUTLASS's path and uses fast math.
"""

import struct
from pathlib import Path

import tvm_ffi
from tvm.runtime import Module
from tvm.target import Target

from .cuda_compiler import compile_cuda
from .cuda_without_driver import cuda_sources


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def _with_machine_code(blob: bytes, source: str, arch: str) -> bytes:
    """TVM's blob ends with its one CUDA module: a kind, and then a format, a table of kernels and code."""
    kind, code = _sized(b"cuda"), _sized(source.encode())
    before, _, module = blob[8:].partition(kind)
    if not (module[8:].startswith(kind) and module.endswith(code)):
        return blob  # a driver is here, and TVM has compiled it
    table = module[8 + len(kind) : -len(code)]
    return _sized(before + kind + _sized(_sized(b"cubin") + table + _sized(compile_cuda(source, arch).code)))


def export_with_machine_code(module: Module, target: Target, path: str) -> None:
    """The module must be built from TIR alone."""

    def pack(_: Module, __: bool, ___: str, folder: str) -> str:
        (source,) = cuda_sources(module)
        blob = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        array = ",".join(map(str, _with_machine_code(blob, source, str(target.attrs["arch"]))))
        name, file = tvm_ffi.get_global_func("runtime.ModuleImportsBlobName")(), Path(folder, "imports.cc")
        file.write_text(f'extern "C" const unsigned char {name}[] = {{{array}}};')
        return str(file)

    module.export_library(path, fpack_imports=pack if target.kind.name == "cuda" else None)
