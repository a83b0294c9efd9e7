"""`quantize`, with scales that it finds or that it is given."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm

from ..compat.thread_pool import use_all_cores
from ..numerics.codec import Rounding, check_rounding
from ..numerics.formats import Format, get_format
from ..numerics.scaling import Encoding, Scaling, check_scaling
from ..ops import Quantize, rescale
from ..ops.rounding import generator_tables, neighbours
from ..schedules.core.tensors import FLOAT_DTYPES
from . import repeats
from .kernels import compiled_by_rules, matrix_shape, planners, run
from .quantized import QuantizedTensor
from .tensors import Device, Tensor, require_same_device, wrap


@functools.cache
def _encoder(
    k: int, dtype: str, encoding: Encoding, rounding: Rounding, device: Device
) -> Callable[..., None]:
    return compiled_by_rules(
        f"encode {k} {dtype} {encoding!r} {rounding}",
        lambda: rescale.quantize_by(k, dtype, encoding, rounding),
        device,
    )


def _encode(
    values: Tensor, into: QuantizedTensor, rounding: Rounding = "nearest_even", seed: Any = None
) -> QuantizedTensor:
    """Writes the data of `into`, by its scales. What they cannot reach saturates."""
    encoding, (m, k) = into._encoding, matrix_shape(values)
    if m * k:
        tables = [neighbours(encoding.format)] if rounding != "nearest_even" else []
        tables += generator_tables(seed, m, k) if rounding == "stochastic" else []
        data, *scales = into._operands("data").values()
        arguments = [
            values.argument((m, k), values.dtype),
            *(
                each.argument(each.shape, dtype)
                for each, dtype in zip(scales, (encoding.scale_dtype, "float32"), strict=False)
            ),
            *(values.adopt(tvm.runtime.tensor(each)) for each in tables),
            data.argument(matrix_shape(data), encoding.format.storage),
        ]
        use_all_cores()
        with values.on_its_device():
            _encoder(k, values.dtype, encoding, rounding, values.device)(*arguments)
    return into


def quantize_by(x: Any, scale: Any, encoding: Encoding) -> QuantizedTensor:
    """Quantizes by a layer's static scale, which has the shape (1, 1)."""
    values = wrap(x, "x")
    values.require_dtype(FLOAT_DTYPES)
    require_same_device(values, wrap(scale, "the scale"))
    return _encode(
        values,
        QuantizedTensor._unchecked(encoding, values.new(values.shape, encoding.data_dtype).value, scale),
    )


def _with_given_scale(values: Tensor, scale: Any, encoding: Encoding) -> QuantizedTensor:
    """A result whose data is not written yet. A number stands for the scale of every block."""
    if encoding.has_tensor_scale or (isinstance(scale, numbers.Real) and encoding.scale_format):
        raise ValueError(
            f"{encoding.scaling!r} scaling does not take this scale: leave it to quantize to find"
        )
    if isinstance(scale, numbers.Real):
        with np.errstate(over="ignore"):
            grid = np.full(encoding.grid(*matrix_shape(values)), scale, np.float32)
        _check_positive(grid)
        scale = values.adopt(tvm.runtime.tensor(grid))
    data, how = _new_data(values, encoding).value, (encoding.format, encoding.scaling)
    result = QuantizedTensor(data, scale, *how, packed=encoding.packed)
    if values.device.kind == "cpu" and not encoding.scale_format:  # on a GPU, the host would have to wait
        _check_positive(wrap(result.scale, "scale").numpy())
    return result


def _check_positive(scales: np.ndarray) -> None:
    if not ((scales > 0) & np.isfinite(scales)).all():
        raise ValueError("every scale must be positive and finite, in float32")


def _new_data(values: Tensor, encoding: Encoding) -> Tensor:
    dtype = "uint8" if encoding.packed else values.dtype_for(encoding.format)
    return values.new(encoding.data_shape(*values.shape), dtype)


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
    """Finds the second scale from x, unless one is given. A `key` lets later calls take the fast path."""
    op, m, tensors = plan_quantize(x, encoding.format, encoding.scaling, packed=encoding.packed)
    values, scale_format = tensors["x"], encoding.scale_format
    if encoding.has_tensor_scale:
        tensor_scale, key = tensor_scale_of(x, encoding) if tensor_scale is None else tensor_scale, None
        tensors["tensor_scale"] = wrap(tensor_scale, "tensor_scale")
    data = _new_data(values, encoding)
    scale = values.new(encoding.grid(m, op.k), values.dtype_for(scale_format) if scale_format else "float32")
    tensors |= {"data": data, "data_scale": scale}
    run(op, [m], tensors)
    repeats.remember(key, op, [m], tensors, inputs=1)
    return QuantizedTensor._unchecked(encoding, data.value, scale.value, tensor_scale)


def quantize(
    x: Any,
    format: str | Format = "e4m3",
    scaling: Scaling = "row",
    *,
    packed: bool = False,
    scale: Any = None,
    rounding: Rounding = "nearest_even",
    seed: int | None = None,
) -> QuantizedTensor:
    """Scales each block of `x` to the format's range, and rounds it.

    `x` is a float32, float16 or bfloat16 tensor of NumPy, PyTorch or TVM. The result holds
    tensors of the same kind on the same device. `packed` puts two 4-bit codes in each byte.
    `scale` is a number or the grid of scales, to use in place of those that it would find; what they
    cannot reach saturates. `rounding` and `seed` are those of `encode`.
    """
    if scale is not None or seed is not None or rounding != "nearest_even":
        check_rounding(rounding, seed)
        op, _, inputs = plan_quantize(x, format, scaling, packed=packed)
        scaled = (
            quantize_to(x, op.encoding)
            if scale is None
            else _with_given_scale(inputs["x"], scale, op.encoding)
        )
        return _encode(inputs["x"], scaled, rounding, seed)
    try:
        key: Any = x.shape, x.dtype, x.device, format, scaling, packed
        if (repeat := repeats.known.get(key)) and (outputs := repeat.run([x])):
            return QuantizedTensor._unchecked(repeat.op.encoding, *outputs)
    except repeats.UNUSUAL:
        key = None
    return quantize_to(x, Encoding(get_format(format), check_scaling(scaling), bool(packed)), key=key)


planners[quantize] = plan_quantize
