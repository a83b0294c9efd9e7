"""Targets as users name them, made specific enough to generate fast code for.

TVM's targets have no field for a device. A GPU other than the first is kept among a target's keys, as in
"cuda:1", where it survives TVM's passes and the way to another process.
"""

import itertools
import os
import re
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import tvm
from tvm.target import Target, codegen

from .paths import check_path

if TYPE_CHECKING:
    import torch

TargetLike: TypeAlias = Union[str, dict, Target, tvm.runtime.Device, "torch.device", None]

NO_GPU = (
    "no NVIDIA GPU was found: check that `nvidia-smi` works, with a driver for CUDA 13 "
    "(version 580 or later), or use the target 'llvm'"
)
_GPU_NAME = re.compile(r"cuda:([0-9]+)")


def has_gpu() -> bool:
    return bool(tvm.cuda().exist)


def _count_gpus() -> int:
    return next(index for index in itertools.count() if not tvm.cuda(index).exist)


def _why_no_gpu(index: int) -> Exception | None:
    if not has_gpu():
        return RuntimeError(NO_GPU)
    if index and index >= (count := _count_gpus()):
        names = ", ".join(f"cuda:{each}" for each in range(count))
        return ValueError(f"there is no cuda:{index}: this process sees only {names}")
    return None


def cuda_target(device_index: int = 0) -> Target:
    """One of this machine's GPUs, with the architecture that it reports."""
    if not has_gpu():
        raise RuntimeError(f"{NO_GPU}. To compile without one, name it: {{'kind': 'cuda', 'arch': 'sm_90a'}}")
    if error := _why_no_gpu(device_index):
        raise error
    arch = "sm_" + tvm.cuda(device_index).compute_version.replace(".", "")
    keys = ["cuda", "gpu", f"cuda:{device_index}"] if device_index else ["cuda", "gpu"]
    return resolve_target({"kind": "cuda", "arch": arch, "keys": keys})


def _spelled_out(target: TargetLike) -> TargetLike:
    """A device of torch or TVM becomes its name, such as "cpu" or "cuda:1"."""
    torch = sys.modules.get("torch")
    if isinstance(target, tvm.runtime.Device) or (torch and isinstance(target, torch.device)):
        return f"cuda:{target.index or 0}" if target.type == "cuda" else str(target.type)
    return target


def as_written(target: TargetLike) -> Target:
    """A CPU's target as `tvm.compile` would take it, with nothing filled in unless TVM has no such name."""
    target = _spelled_out(target)
    return resolve_target(target) if target in (None, "cpu") else Target(target)


def resolve_target(target: TargetLike) -> Target:
    """None is the GPU if there is one. A bare "llvm" or "cuda" is this machine's CPU or its first GPU.

    "cuda:1", or such a device of torch or TVM, is that GPU.
    """
    target = _spelled_out(target)
    if target is None:
        target = Target.current() or ("cuda" if has_gpu() else "llvm")
    if isinstance(target, str) and target == "cpu":
        target = "llvm"
    if isinstance(target, str | dict) and target in ("cuda", {"kind": "cuda"}):
        return cuda_target()
    if isinstance(target, str) and (named := _GPU_NAME.fullmatch(target)):
        return cuda_target(int(named[1]))
    try:
        config = dict(Target(target).export())
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{target!r} is not a target: use 'llvm', 'cuda', 'cuda:1' or a dict of TVM's"
        ) from error

    if config["kind"] == "llvm":
        native = codegen.llvm_get_system_triple()
        is_native = config.setdefault("mtriple", native) == native
        if is_native and "mcpu" not in config and "mattr" not in config:
            config["mcpu"] = codegen.llvm_get_system_cpu()
    elif config["kind"] != "cuda":
        raise ValueError(f"tvm_fp8 compiles for 'llvm' and 'cuda', not for {config['kind']!r}")
    elif config["arch"] == "sm_90":
        config["arch"] = "sm_90a"  # the same cards, with wgmma switched on
    resolved = Target(config)
    if is_cuda(resolved) and compute_capability(resolved) < 80:
        raise ValueError(f"tvm_fp8 needs sm_80 (Ampere) or later, not {config['arch']}")
    return resolved


def why_not_here(target: Target) -> Exception | None:
    if not is_cuda(target):
        return None
    if error := _why_no_gpu(gpu_index(target)):
        return error
    if target.attrs["arch"] != (here := cuda_target(gpu_index(target))).attrs["arch"]:
        return ValueError(f"this GPU is {describe(here)}, not {describe(target)}: use 'cuda'")
    return None


def runnable_target(target: TargetLike) -> Target:
    """This machine's CPU or GPU."""
    resolved = resolve_target(target)
    if error := why_not_here(resolved):
        raise error
    return resolved


def is_cuda(target: Target) -> bool:
    return target.kind.name == "cuda"


def gpu_index(target: Target) -> int:
    return next((int(named[1]) for key in target.keys if (named := _GPU_NAME.fullmatch(key))), 0)


def device_of(target: Target) -> tvm.runtime.Device:
    return tvm.cuda(gpu_index(target)) if is_cuda(target) else tvm.cpu()


def on_any_gpu(target: Target) -> Target:
    """The same target without the choice of a GPU, which has no effect on the code."""
    return Target({**target.export(), "keys": [key for key in target.keys if not _GPU_NAME.fullmatch(key)]})


def environment_for(target: Target) -> dict[str, str]:
    """The environment for a child process, whose first GPU is then the target's."""
    if not (index := gpu_index(target)):
        return dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {**os.environ, "CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def compute_capability(target: Target) -> int:
    return int(re.sub(r"\D", "", target.attrs["arch"]))


def has_dependent_launch(target: Target) -> bool:
    """Whether a kernel can start while the one before it ends."""
    return is_cuda(target) and compute_capability(target) >= 90


def check_cast(cast: Any, target: Target) -> None:
    """Refuses a `cast` argument that names no path, or one that the target lacks."""
    if cast is not None:
        check_path(cast, (), compute_capability(target) if is_cuda(target) else None)


def describe(target: Target) -> str:
    """A short name, such as "cuda sm_90a" or "llvm znver4"."""
    return f"{target.kind.name} {target.attrs.get('arch') or target.attrs.get('mcpu', 'generic')}"
