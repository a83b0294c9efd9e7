"""The memory that all of a model's CUDA graphs share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from rich.filesize import decimal

from . import memory
from .tensors import Device

_LEAST_BYTES = 512


def size_in_bytes(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class Arena:
    """Named blocks, each as large as any call has needed it. `before_moving` runs before one is replaced."""

    def __init__(self, device: tvm.runtime.Device, before_moving: Callable[[], None]) -> None:
        self._device, self._before_moving = device, before_moving
        self.where = Device(device.type, device.index)
        self.blocks: dict[str, tvm.runtime.Tensor] = {}

    def block(self, name: str, size: int) -> tvm.runtime.Tensor:
        if name in self.blocks and self.blocks[name].shape[0] < size:
            self._before_moving()
            del self.blocks[name]
        if name not in self.blocks:
            # Up to an eighth is spare, so that inputs which grow a little with each call seldom move it.
            step = max(_LEAST_BYTES, 2 ** size.bit_length() // 16)
            what = f"a call that needs a block of {decimal(size)}"
            self.blocks[name] = memory.empty((max(1, -(-size // step)) * step,), "uint8", self._device, what)
        return self.blocks[name]

    def tensor(self, name: str, shape: Sequence[int], dtype: str) -> tvm.runtime.Tensor:
        return self.block(name, size_in_bytes(shape, dtype))._create_view(tuple(shape), dtype)
