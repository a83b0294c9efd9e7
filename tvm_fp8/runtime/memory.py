"""How much memory a device has, and a clear error when it runs out."""

import contextlib
from collections.abc import Iterator, Sequence

import psutil
import tvm
from rich.filesize import decimal
from tvm.runtime import Device, Tensor

from . import cuda

# TVM has no type of error for a failed allocation.
_SIGNS = ("out of memory", "bad_alloc")


def free_bytes(device: Device) -> int:
    return int(device.available_global_memory if device.type == "cuda" else psutil.virtual_memory().available)


def total_bytes(device: Device) -> int:
    if device.type == "cuda":
        return int(device.total_global_memory)
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def name_of(device: Device) -> str:
    return f"GPU {device.index}" if device.type == "cuda" else "the host"


@contextlib.contextmanager
def allocating(what: str, device: Device) -> Iterator[None]:
    """Raises MemoryError if TVM runs out of memory inside."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _SIGNS):
            raise
        if device.type != "cpu":
            cuda.forget_error()
        raise MemoryError(
            f"{name_of(device)} has no room for {what}: {decimal(free_bytes(device))} of its memory are free"
        ) from error


def empty(shape: Sequence[int], dtype: str, device: Device, what: str) -> Tensor:
    with allocating(what, device):
        return tvm.runtime.empty(tuple(shape), dtype, device)
