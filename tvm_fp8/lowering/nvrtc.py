"""The CUDA compiler.

TVM's own call to NVRTC needs an installed toolkit, and passes --use_fast_math, which flushes
subnormals and makes division inexact.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import tvm_ffi

_INSTALL = "install the extra with: pip install 'tvm-fp8[cuda]'"
_CALLBACK = "tvm_callback_cuda_compile"
_PREAMBLE = """
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
#define INFINITY __int_as_float(0x7f800000)
"""
_callback_lock = threading.RLock()


@dataclass(frozen=True)
class Cubin:
    code: bytes
    ptxas_report: str


@functools.cache
def _library() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"compiling for a GPU needs NVRTC: {_INSTALL}") from error
    return nvrtc


def nvrtc_version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


@functools.cache
def include_folders() -> tuple[Path, Path]:
    """CUDA's headers and libcu++, from NVIDIA's wheels or else from a toolkit."""
    roots = [Path(folder, "nvidia", "cu13") for folder in sys.path]
    roots += [Path(os.environ.get("CUDA_PATH") or os.environ.get("CUDA_HOME") or "/usr/local/cuda")]
    for include in (root / "include" for root in roots):
        if all((include / name).is_file() for name in ("cuda_fp8.h", "crt/mma.h", "cccl/cuda/std/cstdint")):
            return include, include / "cccl"
    raise RuntimeError(f"the CUDA 13 headers were not found: set CUDA_PATH to a toolkit, or {_INSTALL}")


@functools.lru_cache(maxsize=32)
def compile_cuda(source: str, arch: str) -> Cubin:
    nvrtc = _library()
    options = [f"--gpu-architecture={arch}", "-default-device", "--device-int128", "--ptxas-options=-v"]
    options += ["--diag-suppress=1444,177,550"]  # deprecations in the headers, and unused variables
    options += [f"-I{folder}" for folder in include_folders()]
    options += [
        f"-D__NV_SILENCE_{side}DEPRECATION_{edge}=" for side in ("", "HOST_") for edge in ("BEGIN", "END")
    ]
    _, program = nvrtc.nvrtcCreateProgram((_PREAMBLE + source).encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(o) for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile for {arch}:\n{report}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return Cubin(bytes(code), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextlib.contextmanager
def as_tvm_compiler(arch: str) -> Iterator[None]:
    """Makes TVM use `compile_cuda` in this thread. Plain `tvm.compile` in other threads is unchanged."""
    with _callback_lock:
        stock, owner = tvm_ffi.get_global_func(_CALLBACK), threading.get_ident()

        def callback(source: str) -> bytearray:
            if threading.get_ident() != owner:
                return stock(source)
            return bytearray(compile_cuda(str(source), arch).code)

        tvm_ffi.register_global_func(_CALLBACK, callback, override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_CALLBACK, stock, override=True)
