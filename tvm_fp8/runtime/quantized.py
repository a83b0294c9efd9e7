"""Tensors of small floats that carry their scales."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..compat.thread_pool import use_all_cores
from ..numerics.formats import Format, get_format
from ..numerics.scaling import Encoding, Scaling, check_scaling
from ..ops import rescale
from .kernels import compiled_by_rules, matrix_shape
from .tensors import Device, Tensor, require_same_device, wrap


def _typed(tensor: Tensor, shape: tuple[int, ...], fmt: Format | None) -> Any:
    """The tensor in this shape and in its library's dtype for the format. None stands for float32."""
    dtype = tensor.dtype_for(fmt) if fmt else "float32"
    tensor.require_dtype(list(dict.fromkeys([dtype, fmt.storage if fmt else dtype])))
    return tensor.value if (tensor.shape, tensor.dtype) == (shape, dtype) else tensor.view(shape, dtype)


class QuantizedTensor:
    """`value = data * scale`, with one scale for each block.

    `data` has the format's dtype, or is its codes. Rows run along the last axis, and `scale` is
    the 2-D grid of the blocks: float32, or for "mx" e8m0 or its codes.
    """

    def __init__(
        self, data: Any, scale: Any, format: str | Format = "e4m3", scaling: Scaling = "row"
    ) -> None:
        self._encoding = Encoding(get_format(format), check_scaling(scaling))
        codes, scales = wrap(data, "data"), wrap(scale, "scale")
        self._data = _typed(codes, codes.shape, self.format)
        require_same_device(codes, scales)
        grid = self._encoding.grid(*matrix_shape(codes))
        accepted: list[tuple[int, ...]] = [grid, grid[:1]] if self._encoding.block[1] is None else [grid]
        if self._encoding.block[0] == 1:
            accepted.append((*codes.shape[:-1], grid[1]))
        if scales.shape not in accepted and (self.scaling, scales.shape) != ("tensor", ()):
            raise ValueError(
                f"data of shape {codes.shape} with {scaling!r} scaling needs a scale of shape {grid}, "
                f"not {scales.shape}"
            )
        self._scale = _typed(scales, grid, self._encoding.scale_format)

    @classmethod
    def _unchecked(cls, encoding: Encoding, data: Any, scale: Any) -> "QuantizedTensor":
        tensor = cls.__new__(cls)
        tensor._encoding, tensor._data, tensor._scale = encoding, data, scale
        return tensor

    @property
    def data(self) -> Any:
        return self._data

    @property
    def scale(self) -> Any:
        return self._scale

    @property
    def format(self) -> Format:
        return self._encoding.format

    @property
    def scaling(self) -> Scaling:
        return self._encoding.scaling

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape)

    def dequantize(self) -> Any:
        """The values as float32, in a tensor of the same kind on the same device."""
        data, scale = wrap(self._data, "data"), wrap(self._scale, "scale")
        shape, values = matrix_shape(data), data.new(data.shape, "float32")
        if math.prod(shape):
            kernel = _dequantizer(shape[1], self._encoding, data.device)
            use_all_cores()
            with data.on_its_device():
                kernel(
                    data.argument(shape, self.format.storage),
                    scale.argument(scale.shape, self._encoding.scale_dtype),
                    values.argument(shape, "float32"),
                )
        return values.value

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={self.shape}, format={self.format.name!r}, scaling={self.scaling!r})"


@functools.cache
def _dequantizer(k: int, encoding: Encoding, device: Device) -> Callable[..., None]:
    return compiled_by_rules(f"dequantize {k} {encoding!r}", lambda: rescale.dequantize(k, encoding), device)
