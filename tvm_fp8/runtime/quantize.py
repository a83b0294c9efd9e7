"""`quantize`, with scales that it finds or that it is given."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..compat.thread_pool import use_all_cores
from ..numerics.formats import Format, get_format
from ..numerics.scaling import Encoding, Scaling, check_scaling
from ..ops import Quantize, rescale
from ..schedules.core.tensors import FLOAT_DTYPES
from . import repeats
from .kernels import compiled_by_rules, matrix_shape, planners, run
from .quantized import QuantizedTensor
from .tensors import Device, Tensor, require_same_device, wrap


@functools.cache
def _static_quantizer(k: int, dtype: str, encoding: Encoding, device: Device) -> Callable[..., None]:
    return compiled_by_rules(
        f"static {k} {dtype} {encoding!r}", lambda: rescale.quantize_by(k, dtype, encoding), device
    )


def quantize_by(x: Any, scale: Any, encoding: Encoding) -> QuantizedTensor:
    """With one scale that is given, of the shape (1, 1). What it cannot reach saturates."""
    values = wrap(x, "x")
    values.require_dtype(FLOAT_DTYPES)
    require_same_device(values, wrap(scale, "the scale"))
    shape, data = matrix_shape(values), values.new(values.shape, encoding.data_dtype)
    if math.prod(shape):
        use_all_cores()
        with values.on_its_device():
            _static_quantizer(shape[1], values.dtype, encoding, values.device)(
                values.argument(shape, values.dtype), scale, data.argument(shape, data.dtype)
            )
    return QuantizedTensor._unchecked(encoding, data.value, scale)


def plan_quantize(
    x: Any, format: str | Format = "e4m3", scaling: Scaling = "row"
) -> tuple[Quantize, int, dict[str, Tensor]]:
    """Checks the arguments of `quantize`, and gives its operator, M and input tensor."""
    encoding = Encoding(get_format(format), check_scaling(scaling))
    if isinstance(x, QuantizedTensor):
        raise TypeError("x is already quantized: to change its format, quantize x.dequantize()")
    values = wrap(x, "x")
    values.require_dtype(FLOAT_DTYPES)
    m, k = matrix_shape(values)
    return Quantize(k, values.dtype, encoding), m, {"x": values}


def quantize(x: Any, format: str | Format = "e4m3", scaling: Scaling = "row") -> QuantizedTensor:
    """Scales each block of `x` to the format's range, and rounds to nearest even.

    `x` is a float32, float16 or bfloat16 tensor of NumPy, PyTorch or TVM. The result holds
    tensors of the same kind on the same device.
    """
    try:
        key: Any = x.shape, x.dtype, x.device, format, scaling
        if (repeat := repeats.known.get(key)) and (outputs := repeat.run([x])):
            return QuantizedTensor._unchecked(repeat.op.encoding, *outputs)
    except repeats.UNUSUAL:
        key = None
    op, m, inputs = plan_quantize(x, format, scaling)
    encoding, values = op.encoding, inputs["x"]
    data = values.new(values.shape, values.dtype_for(encoding.format))
    scale_dtype = values.dtype_for(encoding.scale_format) if encoding.scale_format else "float32"
    scale = values.new(encoding.grid(m, op.k), scale_dtype)
    tensors = {"x": values, "data": data, "data_scale": scale}
    run(op, [m], tensors)
    repeats.remember(key, op, [m], tensors, inputs=1)
    return QuantizedTensor._unchecked(encoding, data.value, scale.value)


planners[quantize] = plan_quantize
