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


def _as_bytes(tensor: Tensor, fmt: Format) -> Any:
    """torch has a dtype for packed e2m1."""
    if tensor.dtype == f"{fmt.name}_x2":
        return tensor.as_typed(tensor.shape, "uint8")
    tensor.require_dtype(["uint8"])
    return tensor.value


def _one_scale(value: Any, data: Tensor) -> Any:
    require_same_device(data, scale := wrap(value, "tensor_scale"))
    if math.prod(scale.shape) != 1:
        raise ValueError(f"tensor_scale must hold one number, and has the shape {scale.shape}")
    return _typed(scale, (1, 1), None)


class QuantizedTensor:
    """`value = data * scale`, with one scale for each block.

    `data` has the format's dtype, or is its codes. Rows run along the last axis, and `scale` is
    the 2-D grid of the blocks: float32, or else e8m0 for "mx" and e4m3 for "nvfp4", or their codes.
    With "nvfp4" the value is also multiplied by the one float32 in `tensor_scale`. `packed` data is uint8,
    with two 4-bit codes in each byte and the even column in the low bits.
    """

    _tensor_scale: Any = None  # a tensor that an earlier release pickled has none

    def __init__(
        self,
        data: Any,
        scale: Any,
        format: str | Format = "e4m3",
        scaling: Scaling = "row",
        *,
        packed: bool = False,
        tensor_scale: Any = None,
    ) -> None:
        self._encoding = Encoding(get_format(format), check_scaling(scaling), bool(packed))
        codes, scales = wrap(data, "data"), wrap(scale, "scale")
        self._data = _as_bytes(codes, self.format) if packed else _typed(codes, codes.shape, self.format)
        require_same_device(codes, scales)
        grid = self._encoding.grid(*self._encoding.value_shape(*matrix_shape(codes)))
        accepted: list[tuple[int, ...]] = [grid, grid[:1]] if self._encoding.block[1] is None else [grid]
        if self._encoding.block[0] == 1:
            accepted.append((*codes.shape[:-1], grid[1]))
        if scales.shape not in accepted and (self.scaling, scales.shape) != ("tensor", ()):
            raise ValueError(
                f"data of shape {self.shape} with {scaling!r} scaling needs a scale of shape {grid}, "
                f"not {scales.shape}"
            )
        self._scale = _typed(scales, grid, self._encoding.scale_format)
        if self._encoding.has_tensor_scale != (tensor_scale is not None):
            raise ValueError("'nvfp4' scaling needs a tensor_scale, and the other scalings take none")
        self._tensor_scale = None if tensor_scale is None else _one_scale(tensor_scale, codes)

    @classmethod
    def _unchecked(
        cls, encoding: Encoding, data: Any, scale: Any, tensor_scale: Any = None
    ) -> "QuantizedTensor":
        tensor = cls.__new__(cls)
        tensor._encoding, tensor._data, tensor._scale = encoding, data, scale
        tensor._tensor_scale = tensor_scale
        return tensor

    @property
    def _parts(self) -> list[Any]:
        """Its tensors, as the encoding lists them."""
        if self._tensor_scale is None:
            return [self._data, self._scale]
        return [self._data, self._scale, self._tensor_scale]

    @property
    def _nbytes(self) -> int:
        return sum(each.nbytes for each in self._parts)

    def _operands(self, name: str) -> dict[str, Tensor]:
        """Its tensors, under the names that an operator gives them."""
        pairs = zip(self._encoding.parts, self._parts, strict=True)
        return {name + part: wrap(each, name + part.replace("_", ".", 1)) for part, each in pairs}

    @property
    def data(self) -> Any:
        return self._data

    @property
    def scale(self) -> Any:
        return self._scale

    @property
    def tensor_scale(self) -> Any:
        return self._tensor_scale

    @property
    def packed(self) -> bool:
        return self._encoding.packed

    @property
    def format(self) -> Format:
        return self._encoding.format

    @property
    def scaling(self) -> Scaling:
        return self._encoding.scaling

    @property
    def shape(self) -> tuple[int, ...]:
        return self._encoding.value_shape(*self._data.shape)

    def dequantize(self) -> Any:
        """The values as float32, in a tensor of the same kind on the same device."""
        data, scale = wrap(self._data, "data"), wrap(self._scale, "scale")
        shape, values = self._encoding.value_shape(*matrix_shape(data)), data.new(self.shape, "float32")
        second = [wrap(each, "tensor_scale").argument(each.shape, "float32") for each in self._parts[2:]]
        if math.prod(shape):
            kernel = _dequantizer(shape[1], self._encoding, data.device)
            use_all_cores()
            with data.on_its_device():
                kernel(
                    data.argument(matrix_shape(data), self.format.storage),
                    scale.argument(scale.shape, self._encoding.scale_dtype),
                    *second,
                    values.argument(shape, "float32"),
                )
        return values.value

    def __repr__(self) -> str:
        options = f"format={self.format.name!r}, scaling={self.scaling!r}{', packed=True' * self.packed}"
        return f"QuantizedTensor(shape={self.shape}, {options})"


@functools.cache
def _dequantizer(k: int, encoding: Encoding, device: Device) -> Callable[..., None]:
    return compiled_by_rules(f"dequantize {k} {encoding!r}", lambda: rescale.dequantize(k, encoding), device)
