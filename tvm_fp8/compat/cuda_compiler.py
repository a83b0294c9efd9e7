"""The CUDA compiler: NVRTC, or nvcc when TVM_CUDA_COMPILE_MODE says so, as in TVM.

TVM's own calls need an installed toolkit, lack the path to CUTLASS, and pass --use_fast_math,
which flushes subnormals and makes division inexact. Only source that holds MARKER comes here.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import tvm
import tvm_ffi

MARKER = "// tvm_fp8 compiles this for "
CUTLASS = Path(tvm.__file__).parent / "3rdparty/cutlass/include"

_INSTALL = "install the extra with: pip install 'tvm-fp8[cuda]'"
_PREAMBLE = """
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
#define INFINITY __int_as_float(0x7f800000)
"""
_compiler_before = tvm_ffi.get_global_func("tvm_callback_cuda_compile")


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
def _with_nvrtc(source: str, arch: str) -> Cubin:
    nvrtc = _library()
    options = [f"--gpu-architecture={arch}", "-default-device", "--device-int128", "--ptxas-options=-v"]
    options += ["--diag-suppress=1444,177,550"]  # deprecations in the headers, and unused variables
    options += [f"-I{folder}" for folder in (*include_folders(), CUTLASS)]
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


@functools.lru_cache(maxsize=32)
def _with_nvcc(source: str, arch: str) -> Cubin:
    if shutil.which("nvcc") is None:
        raise RuntimeError("TVM_CUDA_COMPILE_MODE is nvcc, but nvcc is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(source)
        gencode = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
        command = ["nvcc", "-cubin", "-std=c++17", gencode, "-Xptxas=-v", f"-I{CUTLASS}", "kernels.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"nvcc could not compile for {arch}:\n{result.stderr}")
        return Cubin(Path(folder, "kernels.cubin").read_bytes(), result.stderr)


def compile_cuda(source: str, arch: str) -> Cubin:
    uses_nvcc = os.environ.get("TVM_CUDA_COMPILE_MODE", "").lower() == "nvcc"
    return (_with_nvcc if uses_nvcc else _with_nvrtc)(source, arch)


@tvm_ffi.register_global_func("tvm_callback_cuda_compile", override=True)
def _compile_for_tvm(source: str) -> bytearray:
    marked = re.search(re.escape(MARKER) + r"(sm_\w+)", source)
    return bytearray(compile_cuda(str(source), marked[1]).code) if marked else _compiler_before(source)
