"""NumPy, PyTorch and TVM tensors behind one interface. torch is never imported here, only recognised."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and FP8)
import numpy as np
import tvm
import tvm_ffi

from ..compat.current_gpu import restoring_current_gpu
from ..compat.empty_strides import with_compact_strides
from ..numerics.formats import Format, is_built_in
from . import memory

# What a GPU's vector loads and TMA need of a tensor's address.
GPU_ALIGNMENT = 16


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.number}"


class Tensor:
    """A user's tensor, and the name that error messages call it by."""

    value: Any
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: Device

    def __init__(self, value: Any, name: str, dtype: str, device: Device) -> None:
        if device.kind not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on the device {device.kind!r}: move it to the CPU or an NVIDIA GPU")
        self.value, self.name, self.dtype, self.device = value, name, dtype, device
        self.shape = tuple(value.shape)

    def require_dtype(self, allowed: Sequence[str]) -> None:
        if self.dtype not in allowed:
            raise TypeError(f"{self.name} is {self.dtype}: convert it to {' or '.join(allowed)}")

    def is_dense_at(self, alignment: int) -> bool:
        return bool(self.value.is_contiguous()) and self.value.data_ptr() % alignment == 0

    def view(self, shape: Sequence[int], dtype: str) -> Any:
        """The same bytes as a contiguous tensor of the same kind. Only strided tensors are copied."""
        raise NotImplementedError

    def argument(self, shape: Sequence[int], dtype: str) -> Any:
        """The `view` that a compiled function takes."""
        return self.view(shape, dtype)

    def as_typed(self, shape: Sequence[int], dtype: str) -> Any:
        """A `view` of a tensor of bytes."""
        return self.view(shape, dtype)

    def dtype_for(self, fmt: Format) -> str:
        """The library's own dtype for a format, or else that of its codes."""
        return fmt.name if is_built_in(fmt) and self._has_dtype(fmt) else fmt.storage

    def _has_dtype(self, fmt: Format) -> bool:
        return fmt.name != "tf32"

    def new(self, shape: Sequence[int], dtype: str) -> "Tensor":
        """An uninitialised tensor of the same kind on the same device."""
        raise NotImplementedError

    def numpy(self) -> np.ndarray:
        raise NotImplementedError

    def adopt(self, result: tvm.runtime.Tensor) -> Any:
        """`result` as a tensor of the same kind on the same device."""
        raise NotImplementedError

    def address(self) -> int:
        return int(self.value.data_ptr())

    def stream(self) -> int:
        """The CUDA stream on which the library is working with a tensor that is on a GPU."""
        return tvm_ffi.get_raw_stream(self.value.device)

    def on_its_device(self) -> AbstractContextManager:
        return restoring_current_gpu(tvm.device(*self.device))


class _NumPy(Tensor):
    def __init__(self, value: np.ndarray | np.generic, name: str) -> None:
        super().__init__(np.asarray(value), name, value.dtype.name, Device("cpu"))

    def is_dense_at(self, alignment: int) -> bool:
        array = self.value
        return array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % alignment == 0

    def view(self, shape: Sequence[int], dtype: str) -> np.ndarray:
        return np.require(self.value, self.dtype, ["C", "A"]).reshape(shape).view(dtype)

    def argument(self, shape: Sequence[int], dtype: str) -> tvm.runtime.Tensor:
        # NumPy's DLPack export knows neither bfloat16 nor FP8.
        bits = self.view(shape, f"uint{8 * self.value.itemsize}")
        capsule = bits.__dlpack__(max_version=(1, 0))  # the older protocol refuses read-only arrays
        return tvm_ffi.from_dlpack(capsule)._create_view(tuple(shape), dtype)

    def new(self, shape: Sequence[int], dtype: str) -> Tensor:
        return _NumPy(np.empty(shape, dtype), "the result")

    def numpy(self) -> np.ndarray:
        return self.view(self.shape, self.dtype)

    def adopt(self, result: tvm.runtime.Tensor) -> np.ndarray:
        return result.numpy()

    def address(self) -> int:
        return int(self.value.ctypes.data)


class _Torch(Tensor):
    def __init__(self, value: Any, name: str) -> None:
        self._torch = sys.modules["torch"]
        if value.layout != self._torch.strided or value.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor: make it dense")
        where = value.device
        device = Device(where.type, where.index or 0)
        super().__init__(value, name, str(value.dtype).removeprefix("torch."), device)

    def view(self, shape: Sequence[int], dtype: str) -> Any:
        tensor = self.value.detach().contiguous()
        is_plain = type(tensor) is self._torch.Tensor  # a subclass may have no memory of its own
        if not is_plain or (self.device.kind == "cuda" and tensor.data_ptr() % GPU_ALIGNMENT):
            tensor = tensor.clone()
        tensor = with_compact_strides(tensor.view(tuple(shape)))
        return tensor if dtype == self.dtype else tensor.view(getattr(self._torch, dtype))

    def as_typed(self, shape: Sequence[int], dtype: str) -> Any:
        return self.value.view(getattr(self._torch, dtype)).view(tuple(shape))

    def _has_dtype(self, fmt: Format) -> bool:
        return hasattr(self._torch, fmt.name)

    def new(self, shape: Sequence[int], dtype: str) -> Tensor:
        empty = self._torch.empty(tuple(shape), dtype=getattr(self._torch, dtype), device=self.value.device)
        return _Torch(empty, "the result")

    def numpy(self) -> np.ndarray:
        return self.view(self.shape, f"int{8 * self.value.itemsize}").cpu().numpy().view(self.dtype)

    def adopt(self, result: tvm.runtime.Tensor) -> Any:
        return self._torch.from_dlpack(result).to(self.value.device)

    def stream(self) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(self.device.number))


class _TVM(Tensor):
    def __init__(self, value: tvm.runtime.Tensor, name: str) -> None:
        super().__init__(value, name, str(value.dtype), Device(value.device.type, value.device.index))

    def view(self, shape: Sequence[int], dtype: str) -> tvm.runtime.Tensor:
        if not self.is_dense_at(GPU_ALIGNMENT if self.device.kind == "cuda" else 1):
            raise ValueError(f"{self.name} is a strided or misaligned view: TVM tensors must be contiguous")
        return self.value._create_view(tuple(shape), dtype)

    def _has_dtype(self, fmt: Format) -> bool:
        return fmt.bits % 8 == 0  # TVM's tensors pack narrower codes

    def new(self, shape: Sequence[int], dtype: str) -> Tensor:
        return _TVM(memory.empty(shape, dtype, self.value.device, "the result"), "the result")

    def numpy(self) -> np.ndarray:
        return self.value.numpy()

    def adopt(self, result: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        return result if result.device == self.value.device else result.copyto(self.value.device)


def wrap(value: object, name: str) -> Tensor:
    if isinstance(value, np.ndarray | np.generic):
        return _NumPy(value, name)
    if sys.modules.get("torch") and isinstance(value, sys.modules["torch"].Tensor):
        return _Torch(value, name)
    if isinstance(value, tvm.runtime.Tensor):
        return _TVM(value, name)
    raise TypeError(f"{name} must be a NumPy, PyTorch or TVM tensor, not {type(value).__name__}")


def require_same_device(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.device != first.device:
            raise ValueError(
                f"{first.name} is on {first.device} and {other.name} is on {other.device}: move one of them"
            )
