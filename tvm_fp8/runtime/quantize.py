"""`quantize`, with scales that it finds or that it is given."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm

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


@functools.cache
def _tensor_scaler(k: int, dtype: str, encoding: Encoding, device: Device) -> Callable[..., None]:
    return compiled_by_rules(
        f"tensor scale {k} {dtype} {encoding!r}", lambda: rescale.tensor_scale(k, dtype, encoding), device
    )


def tensor_scale_of(x: Any, encoding: Encoding) -> Any:
    """The second scale that x needs in this encoding, of the shape (1, 1)."""
    values = wrap(x, "x")
    (m, k), scale = matrix_shape(values), values.new((1, 1), "float32")
    if not m * k:
        return values.adopt(tvm.runtime.tensor(np.ones((1, 1), np.float32)))
    outputs = values.new((m,), "int32"), values.new((1,), "int32"), scale
    use_all_cores()
    with values.on_its_device():
        _tensor_scaler(k, values.dtype, encoding, values.device)(
            values.argument((m, k), values.dtype), *(x.argument(x.shape, x.dtype) for x in outputs)
        )
    return scale.value


def plan_quantize(
    x: Any, format: str | Format = "e4m3", scaling: Scaling = "row", *, packed: bool = False
) -> tuple[Quantize, int, dict[str, Tensor]]:
    """Checks the arguments of `quantize`, and gives its operator, M and input tensor."""
    encoding = Encoding(get_format(format), check_scaling(scaling), bool(packed))
    if isinstance(x, QuantizedTensor):
        raise TypeError("x is already quantized: to change its format, quantize x.dequantize()")
    values = wrap(x, "x")
    values.require_dtype(FLOAT_DTYPES)
    m, k = matrix_shape(values)
    encoding.data_shape(m, k)  # which refuses an odd K
    return Quantize(k, values.dtype, encoding), m, {"x": values}


def quantize_to(x: Any, encoding: Encoding, tensor_scale: Any = None, key: Any = None) -> QuantizedTensor:
    """A second scale is that of x, unless one is given. A `key` lets later calls take the short way."""
    op, m, tensors = plan_quantize(x, encoding.format, encoding.scaling, packed=encoding.packed)
    values, scale_format = tensors["x"], encoding.scale_format
    if encoding.has_tensor_scale:
        tensor_scale, key = tensor_scale_of(x, encoding) if tensor_scale is None else tensor_scale, None
        tensors["tensor_scale"] = wrap(tensor_scale, "tensor_scale")
    data_dtype = "uint8" if encoding.packed else values.dtype_for(encoding.format)
    data = values.new(encoding.data_shape(*values.shape), data_dtype)
    scale = values.new(encoding.grid(m, op.k), values.dtype_for(scale_format) if scale_format else "float32")
    tensors |= {"data": data, "data_scale": scale}
    run(op, [m], tensors)
    repeats.remember(key, op, [m], tensors, inputs=1)
    return QuantizedTensor._unchecked(encoding, data.value, scale.value, tensor_scale)


def quantize(
    x: Any, format: str | Format = "e4m3", scaling: Scaling = "row", *, packed: bool = False
) -> QuantizedTensor:
    """Scales each block of `x` to the format's range, and rounds to nearest even.

    `x` is a float32, float16 or bfloat16 tensor of NumPy, PyTorch or TVM. The result holds
    tensors of the same kind on the same device. `packed` puts two 4-bit codes in each byte.
    """
    try:
        key: Any = x.shape, x.dtype, x.device, format, scaling, packed
        if (repeat := repeats.known.get(key)) and (outputs := repeat.run([x])):
            return QuantizedTensor._unchecked(repeat.op.encoding, *outputs)
    except repeats.UNUSUAL:
        key = None
    return quantize_to(x, Encoding(get_format(format), check_scaling(scaling), bool(packed)), key=key)


planners[quantize] = plan_quantize
