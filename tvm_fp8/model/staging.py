"""How a call's inputs reach a GPU's arena, checked and in the model's dtypes."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
import tvm

from ..importers.signature import Input, Signature
from ..runtime import cuda
from ..runtime.arena import Arena, size_in_bytes
from ..runtime.tensors import Tensor, wrap
from .conversions import FLOATS, INTEGERS, checked_conversion, conversion, kernel


def in_reach(tensor: Tensor, arena: Arena) -> Tensor:
    """A dense tensor on the arena's GPU, with a dtype that its kernels convert, or else a NumPy array."""
    if tensor.device != arena.where or not (tensor.dtype in INTEGERS or tensor.dtype in FLOATS):
        return wrap(tensor.numpy(), tensor.name)
    return tensor if tensor.is_dense_at(1) else wrap(tensor.view(tensor.shape, tensor.dtype), tensor.name)


class Staging:
    """Brings the inputs of those calls that have the shapes, dtypes and devices of `given`.

    The host checks and converts its own inputs. For the others, `convert` launches kernels, which set the
    flag `refused` if a value is one that the model does not take.
    """

    def __init__(self, signature: Signature, given: Mapping[str, Tensor], arena: Arena) -> None:
        shapes = signature.checked_shapes({name: (np.dtype(x.dtype), x.shape) for name, x in given.items()})
        self._specs, self._here = signature.inputs, arena.where
        self.arguments: list[tvm.runtime.Tensor] = []
        self.refused: tvm.runtime.Tensor | None = None
        self._arrivals: list[tuple[int, int]] = []  # the address that each input is copied to, and its bytes
        self._conversions: list[Callable[[], None]] = []
        for spec, shape in zip(self._specs, shapes, strict=True):
            argument = arrival = arena.tensor(f"input {spec.name}", shape, spec.dtype)
            tensor, count = given.get(spec.name), math.prod(shape)
            is_here = tensor is not None and tensor.device == self._here
            if tensor and is_here and count and (tensor.dtype != spec.dtype or spec.rows is not None):
                arrival = arena.tensor(f"unconverted {spec.name}", (count,), tensor.dtype)
                self._add_conversion(spec, arrival, argument._create_view((count,)), arena)
            self.arguments.append(argument)
            self._arrivals.append((arrival.data_ptr(), size_in_bytes(shape, str(arrival.dtype))))

    def _add_conversion(
        self, spec: Input, x: tvm.runtime.Tensor, y: tvm.runtime.Tensor, arena: Arena
    ) -> None:
        if "float" in spec.dtype:
            function, arguments = conversion, [x, y]
        else:
            self.refused = arena.tensor("refused", (1,), "int32")
            function, arguments = checked_conversion, [x, y, self.refused, *spec.integer_range()]
        compiled = kernel(function, str(x.dtype), spec.dtype, self._here)
        self._conversions.append(functools.partial(compiled, *arguments))

    def upload(self, given: Mapping[str, Tensor], stream: int) -> None:
        for spec, argument, (address, size) in zip(self._specs, self.arguments, self._arrivals, strict=True):
            tensor = given.get(spec.name)
            if tensor and tensor.device == self._here:
                cuda.copy(address, tensor.address(), size, stream)
                continue
            # A temporary array is pageable, so CUDA has read it by the time that it returns.
            array = (
                spec.converted(tensor.value) if tensor else np.full(argument.shape, spec.default, spec.dtype)
            )
            cuda.copy(address, array.ctypes.data, size, stream, on_host=True)

    def convert(self, stream: int) -> None:
        if self.refused is not None:
            cuda.clear(self.refused.data_ptr(), 4, stream)
        for launch in self._conversions:
            launch()
