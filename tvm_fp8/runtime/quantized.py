"""FP8 tensors that carry their scales, and `quantize`, which makes them."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .. import ops
from ..formats import Format, get_compiled_format
from ..lowering.pipeline import build
from ..scaling import Scaling, check_scaling, scale_grid
from ..schedules.rules import apply_rules
from .cache import load_or_build
from .kernels import matrix_shape, run, target_of
from .tensors import Device, require_same_device, wrap
from .threads import use_all_cores


class QuantizedTensor:
    """`value = data * scale`, with one float32 scale for the tensor or for each row.

    `data` has the format's dtype, or is its uint8 codes. Rows run along the last axis, and
    `scale` has the shape (rows, 1) or (1, 1); axes of length 1 may be added or left out.
    """

    def __init__(
        self, data: Any, scale: Any, format: str | Format = "e4m3", scaling: Scaling = "row"
    ) -> None:
        self._format, self._scaling = get_compiled_format(format), check_scaling(scaling)
        codes, scales = wrap(data, "data"), wrap(scale, "scale")
        codes.require_dtype([self._format.name, "uint8"])
        scales.require_dtype(["float32"])
        require_same_device(codes, scales)
        grid = scale_grid(matrix_shape(codes)[0], scaling)
        accepted = [grid, grid[:1], (*codes.shape[:-1], 1)] if scaling == "row" else [grid, (1,), ()]
        if scales.shape not in accepted:
            raise ValueError(
                f"data of shape {codes.shape} with {scaling!r} scaling needs a scale of shape {grid}, "
                f"not {scales.shape}"
            )
        self._data = data if codes.dtype != "uint8" else codes.view(codes.shape, self._format.name)
        self._scale = scale if scales.shape == grid else scales.view(grid, "float32")

    @property
    def data(self) -> Any:
        return self._data

    @property
    def scale(self) -> Any:
        return self._scale

    @property
    def format(self) -> Format:
        return self._format

    @property
    def scaling(self) -> Scaling:
        return self._scaling

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape)

    def dequantize(self) -> Any:
        """The values as float32, in a tensor of the same kind on the same device."""
        data, scale = wrap(self._data, "data"), wrap(self._scale, "scale")
        shape, values = matrix_shape(data), data.new(data.shape, "float32")
        if math.prod(shape):
            kernel = _dequantizer(shape[1], self._format.name, self._scaling, data.device)
            use_all_cores()
            with data.on_its_device():
                kernel(data.argument(shape), scale.argument(scale.shape), values.argument(shape))
        return values.value

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={self.shape}, format={self._format.name!r}, scaling={self._scaling!r})"


@functools.cache
def _dequantizer(k: int, format: str, scaling: Scaling, device: Device) -> Callable[..., None]:
    target = target_of(device)

    def compile_kernel() -> object:
        return build(apply_rules(ops.dequantize(k, format, scaling), target)[0], target)

    return load_or_build(f"dequantize {k} {format} {scaling}", target, compile_kernel)["main"]


def plan_quantize(
    x: Any, format: str | Format = "e4m3", scaling: Scaling = "row"
) -> tuple[ops.Quantize, int]:
    """Checks the arguments of `quantize`, and gives its operator and M."""
    fmt, scaling = get_compiled_format(format), check_scaling(scaling)
    if isinstance(x, QuantizedTensor):
        raise TypeError("x is already quantized: to change its format, quantize x.dequantize()")
    values = wrap(x, "x")
    values.require_dtype(ops.FLOAT_DTYPES)
    m, k = matrix_shape(values)
    return ops.Quantize(k, values.dtype, fmt.name, scaling), m


def quantize(x: Any, format: str | Format = "e4m3", scaling: Scaling = "row") -> QuantizedTensor:
    """Scales each row of `x`, or all of it, to the format's range, and rounds to nearest even.

    `x` is a float32, float16 or bfloat16 tensor of NumPy, PyTorch or TVM. The result holds
    tensors of the same kind on the same device.
    """
    op, m = plan_quantize(x, format, scaling)
    values = wrap(x, "x")
    data, scale = values.new(values.shape, op.format), values.new(scale_grid(m, scaling), "float32")
    run(op, m, {"x": values, "data": data, "scale": scale})
    return QuantizedTensor(data.value, scale.value, op.format, scaling)
