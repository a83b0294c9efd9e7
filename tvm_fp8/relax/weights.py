"""Weights as handles, so that passes work on shapes and a model is read one tensor at a time."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm import ir
from tvm.runtime import Device, Tensor

from ..compat.current_gpu import restoring_current_gpu
from ..numerics.scaling import Encoding
from ..ops.operands import tensor_operands
from ..quantization.stacks import matrix_rows, quantize_stack, stack_encoding
from ..quantization.weights import quantize_weight
from ..runtime import memory
from ..runtime.tensors import wrap
from ..support.garbage import return_freed_memory
from . import graph

_LARGE = 2**18  # elements

Key = TypeVar("Key")
# Gives a NumPy or torch tensor, anew for each call. It may use the device that it is told of.
Part = Callable[[Device], Any]


@dataclass(frozen=True, eq=False)
class Weight:
    """It may stand for a tensor in a function's "params" attribute. Its bytes are its parts', in order."""

    shape: tuple[int, ...]
    dtype: str
    parts: Sequence[Part]

    @staticmethod
    def of(value: "Weight | Tensor | np.ndarray") -> "Weight":
        if isinstance(value, Weight):
            return value
        return Weight(tuple(value.shape), str(value.dtype), [lambda _: wrap(value, "a weight").numpy()])

    @staticmethod
    def joined(weights: Sequence["Weight"]) -> "Weight":
        """Joins weights along their first axis."""
        shape = sum(each.shape[0] for each in weights), *weights[0].shape[1:]
        return Weight(shape, weights[0].dtype, [part for each in weights for part in each.parts])

    def reshaped(self, shape: tuple[int, ...]) -> "Weight":
        return Weight(shape, self.dtype, [lambda device: self.read(device).reshape(shape)])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def read(self, device: Device) -> Any:
        return self.parts[0](device) if len(self.parts) == 1 else self.load(tvm.cpu()).numpy()

    def load(self, device: Device) -> Tensor:
        """Reads the weight into a new tensor on the device."""
        with restoring_current_gpu(device):
            tensor, start = memory.empty(self.shape, self.dtype, device, "the model's weights"), 0
            for part in self.parts:
                start += _copy(part(device), tensor, start)
        if start != self.nbytes:
            raise RuntimeError(f"a {self.dtype} weight of the shape {self.shape} came as {start} bytes")
        return tensor


def _copy(value: Any, tensor: Tensor, start: int) -> int:
    """Gives the number of bytes."""
    if size := value.nbytes:
        source = wrap(value, "a weight").argument([math.prod(value.shape)], f"uint{8 * value.itemsize}")
        source = tvm_ffi.from_dlpack(source)._create_view([size], "uint8")
        source.copyto(tensor._create_view([size], "uint8", start))
        tensor.device.sync()  # before the part's memory is used again
    return size


def source_of(weight: ir.Expr, values: Mapping[ir.Var, Weight | Tensor]) -> Hashable:
    """It is equal for a parameter or a constant that several functions share."""
    return (str(weight.name), values[weight]) if weight in values else graph.constant_value(weight)


def loaded(value: Weight | Tensor, device: Device) -> Tensor:
    """A tensor stays where it is."""
    return value.load(device) if isinstance(value, Weight) else value


def all_loaded(values: Mapping[Key, Weight | Tensor], device: Device) -> dict[Key, Tensor]:
    """The largest come first, while there is room for both a weight and its copy."""
    tensors = {}
    for key in sorted(values, key=lambda key: -math.prod(values[key].shape)):
        tensors[key] = loaded(values[key], device)
        if math.prod(values[key].shape) >= _LARGE:
            return_freed_memory()
    return {key: tensors[key] for key in values}


class Quantization:
    """A matrix or a stack that is quantized when its `data` is read. It keeps its scales and `error`."""

    def __init__(self, name: str, matrix: Weight, is_n_by_k: bool, encoding: Encoding) -> None:
        self._name, self._matrix, self._is_n_by_k, self._encoding = name, matrix, is_n_by_k, encoding
        self._is_a_stack = len(matrix.shape) == 3
        # The encoding of the result, in which a stack's scales are one grid.
        self.encoding = (
            stack_encoding(encoding, matrix_rows(name, matrix.shape[1])) if self._is_a_stack else encoding
        )
        self._scales: list[np.ndarray] = []
        self.error: float | None = None

    def weights(self) -> list[Weight]:
        """The data, for a matrix of (N, K), and the scales."""
        shape = self._matrix.shape if self._is_n_by_k else self._matrix.shape[::-1]
        data, *scales = tensor_operands("w", self.encoding, shape).values()
        return [
            Weight(*data, [self._read_data]),
            *(Weight(*each, [functools.partial(self._read_scale, nth)]) for nth, each in enumerate(scales)),
        ]

    def _read_data(self, device: Device) -> Any:
        matrix = self._matrix.read(device)
        quantized, self.error = (quantize_stack if self._is_a_stack else quantize_weight)(
            self._name, matrix if self._is_n_by_k else matrix.T, self._encoding
        )
        self._scales = [wrap(each, "scale").numpy() for each in quantized._parts[1:]]
        return quantized.data

    def _read_scale(self, nth: int, device: Device) -> np.ndarray:
        if not self._scales:
            self._read_data(device)
        return self._scales[nth]
