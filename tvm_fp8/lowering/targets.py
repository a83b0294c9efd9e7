"""Targets as users name them, made specific enough to generate fast code for."""

import re
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from .paths import check_path

TargetLike: TypeAlias = str | dict | Target | None

NO_GPU = (
    "no NVIDIA GPU was found: check that `nvidia-smi` works, with a driver for CUDA 13 "
    "(version 580 or later), or use the target 'llvm'"
)


def has_gpu() -> bool:
    return bool(tvm.cuda().exist)


def cuda_target(device_index: int = 0) -> Target:
    device = tvm.cuda(device_index)
    if not device.exist:
        raise RuntimeError(f"{NO_GPU}. To compile without one, name it: {{'kind': 'cuda', 'arch': 'sm_90a'}}")
    return resolve_target({"kind": "cuda", "arch": "sm_" + device.compute_version.replace(".", "")})


def resolve_target(target: TargetLike) -> Target:
    """None is the GPU if there is one. A bare "llvm" or "cuda" is this machine's CPU or GPU."""
    if target is None:
        target = Target.current() or ("cuda" if has_gpu() else "llvm")
    if isinstance(target, str) and target == "cpu":
        target = "llvm"
    if isinstance(target, str | dict) and target in ("cuda", {"kind": "cuda"}):
        return cuda_target()
    try:
        config = dict(Target(target).export())
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"{target!r} is not a target: use 'llvm', 'cuda' or a dict of TVM's") from error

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
    if is_cuda(target) and not has_gpu():
        return RuntimeError(NO_GPU)
    if is_cuda(target) and target.attrs["arch"] != (here := resolve_target("cuda")).attrs["arch"]:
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


def device_of(target: Target) -> tvm.runtime.Device:
    return tvm.cuda() if is_cuda(target) else tvm.cpu()


def compute_capability(target: Target) -> int:
    return int(re.sub(r"\D", "", target.attrs["arch"]))


def check_cast(cast: Any, target: Target) -> None:
    """Refuses a `cast` argument that names no path, or one that the target lacks."""
    if cast is not None:
        check_path(cast, (), compute_capability(target) if is_cuda(target) else None)


def describe(target: Target) -> str:
    """Such as "cuda sm_90a" or "llvm znver4"."""
    return f"{target.kind.name} {target.attrs.get('arch') or target.attrs.get('mcpu', 'generic')}"
