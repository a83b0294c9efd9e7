"""`tvm-fp8 info`."""

import functools
import importlib.metadata
import os

import tvm
from tvm.support import cc

from ..compat.cuda_compiler import include_folders, nvrtc_version
from ..compat.thread_pool import cpu_threads
from ..lowering.targets import NO_GPU, describe, has_gpu, resolve_target
from ..runtime.cache_folder import cache_folder, libraries, limit_in_bytes
from ..schedules.core.vectors import vectors_of
from ..support.extras import require_extra
from .output import AsJson, show, show_json, table

_distributions = functools.cache(importlib.metadata.packages_distributions)  # xgboost has two


def _cpu() -> str:
    target = resolve_target("llvm")
    return f"{describe(target)}, {vectors_of(target).name}, {cpu_threads()} threads"


def _gpu() -> str:
    if not has_gpu():
        raise RuntimeError(NO_GPU)
    target = resolve_target("cuda")
    kernels = "wgmma kernels" if target.attrs["arch"] == "sm_90a" else "mma kernels"
    return f"{tvm.cuda().device_name}, {describe(target)}, {kernels}"


def _cuda_compiler() -> str:
    return f"NVRTC {nvrtc_version()}, headers in {include_folders()[0]}"


def _extra(purpose: str, extra: str, *packages: str) -> str:
    require_extra(purpose, extra, *packages)
    return _versions(*(_distributions().get(name, [name])[0] for name in packages))


def _versions(*names: str) -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def _kernel_cache() -> str:
    folder = cache_folder().absolute()
    if cc.get_cc() is None:
        raise RuntimeError("linking needs a C compiler: install gcc or clang")
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise RuntimeError(f"{folder} cannot be written: set TVM_FP8_CACHE_DIR")
    held = sum(libraries(folder).values())
    return f"{folder}, {held / 1e6:.1f} MB of at most {limit_in_bytes() / 1e6:.0f}"


def info(as_json: AsJson = False) -> None:
    """Say what this machine can run, and what is missing."""
    checks = {
        "tvm": lambda: _versions("apache-tvm", "apache-tvm-ffi"),
        "cpu": _cpu,
        "gpu": _gpu,
        "cuda_compiler": _cuda_compiler,
        "model_import": lambda: _extra("a torch or Hugging Face model", "torch", "torch", "transformers"),
        "onnx_import": lambda: _extra("an ONNX model", "onnx", "onnx"),
        "tuning": lambda: _extra("tuning", "tune", "xgboost"),
        "plots": lambda: _extra("a plot", "plot", "matplotlib"),
        "kernel_cache": _kernel_cache,
    }
    found = {}
    for name, check in checks.items():
        try:
            found[name] = {"available": True, "detail": check()}
        except (ImportError, RuntimeError, ValueError) as error:
            found[name] = {"available": False, "detail": str(error)}
    if as_json:
        show_json(found)
    else:
        rows = (
            (n.replace("_", " "), "yes" if f["available"] else "missing", f["detail"])
            for n, f in found.items()
        )
        show(table(("", "", ""), rows))
