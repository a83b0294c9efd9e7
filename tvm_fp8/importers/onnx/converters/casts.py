"""Casts, and linear quantization."""

from typing import Literal

import ml_dtypes
import numpy as np
from onnx import helper

from ....numerics import codec
from ....numerics.formats import E8M0, get_format
from ..builder import are_equal, current, is_same, require, simplify, unsupported
from ..table import converter
from ..tensors import Tensor, arange, check, constant, describe, equal, is_small_float, replaced, where
from .elementwise import absolute, clip, rint

RoundMode = Literal["up", "down", "nearest"]


def dtype_for(code: int, otherwise: str = "") -> str:
    return helper.tensor_dtype_to_np_dtype(code).name if code else otherwise


def _overflowing(x: Tensor, dtype: str) -> Tensor:
    """Compiled casts saturate. What would round past the largest value becomes infinity or NaN."""
    fmt = get_format(dtype)
    halfway = fmt.max + 2.0 ** (np.floor(np.log2(fmt.max)) - fmt.mantissa_bits - 1)
    tie_stays = np.isfinite(codec.decode(codec.encode(halfway, fmt, saturate=False), fmt))
    result = x.astype(dtype)
    for sign in (1, -1):
        special = constant(codec.encode(sign * np.inf, fmt, saturate=False).view(dtype))
        value = x if sign > 0 else -x
        result = where(value > halfway if tie_stays else value >= halfway, special, result)
    return result


def _power_of_two(x: Tensor, round_mode: RoundMode) -> Tensor:
    x = absolute(x)
    nearest = x.astype(E8M0.name).astype(x.dtype)
    if round_mode == "up":
        nearest = where(nearest < x, nearest * 2, nearest)
    elif round_mode == "down":
        nearest = where(nearest > x, nearest * 0.5, nearest)
    return nearest.astype(E8M0.name)


def cast(x: Tensor, dtype: str, saturate: bool = True, round_mode: RoundMode = "up") -> Tensor:
    if "float" in dtype and x.ndim > 1 and x.dtype != "bool" and np.dtype(x.dtype).itemsize == 1:
        x = x.computed()  # a narrow weight stays narrow, and is not quantized again
    if not is_small_float(dtype):
        return (x.widened() if is_small_float(x.dtype) else x).astype(dtype)
    x = x.widened() if x.is_float else x.astype("float32")
    if dtype == E8M0.name:
        if not saturate:
            raise unsupported("saturate=0 is not supported for FLOAT8E8M0")
        return _power_of_two(x, round_mode)
    return x.astype(dtype) if saturate or not dtype.startswith("float8") else _overflowing(x, dtype)


@converter("Cast", 6, limits="FLOAT8E8M0 saturates.")
def _cast(x: Tensor, *, to: int, saturate: bool = True, round_mode: RoundMode = "up") -> Tensor:
    return cast(x, dtype_for(to), saturate, round_mode)


@converter("CastLike", limits="FLOAT8E8M0 saturates.")
def _cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: RoundMode = "up") -> Tensor:
    return cast(x, like.dtype, saturate, round_mode)


def _spread(part: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to that of x."""
    if is_same(part.size, 1) and (part.ndim <= 1 or not block_size):
        return part.reshape([])
    axis = x.axis(axis)
    require(block_size >= 0, "a block_size that is not negative")
    if not block_size:
        shapes = f"{describe([x.shape[axis]])} along its axis, not the shape {describe(part.shape)}"
        require(part.ndim == 1 and are_equal(part.shape[0], x.shape[axis]), f"a scale for each of {shapes}")
        return part.along(axis, x.ndim)
    blocks = simplify((x.shape[axis] + block_size - 1) // block_size)
    part = part.fit(replaced(x.shape, axis, blocks), "its scale and its blocks")
    return part.take(arange(x.shape[axis]) / block_size, axis)


def _take_fp8(zero: Tensor | None) -> None:
    current().given = current().given or {}
    if zero:
        check(equal(zero.widened(), 0), "a zero point of 0 for FP8")


@converter("QuantizeLinear", limits="The zero point of FP8 is 0. It gives no integers of 2 or 4 bits.")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    saturate: bool = True,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    dtype = zero.dtype if zero else dtype_for(output_dtype, "uint8")
    exact = x.dtype if x.dtype == scale.dtype and x.is_float else "float32" if x.is_float else "float64"
    exact = dtype_for(precision, exact)
    require("float" in exact and not is_small_float(exact), "a precision of 16 bits or more")
    divisor = _spread(scale, x, axis, block_size).astype(exact).widened()
    quotient = (x.astype(exact).widened() / divisor).astype(exact).widened()
    if dtype.startswith("float8"):
        _take_fp8(zero)
        return cast(quotient, dtype, saturate)
    quotient = quotient if is_small_float(dtype) else rint(quotient)
    if zero:
        quotient = quotient + _spread(zero.astype(quotient.dtype), x, axis, block_size)
    if is_small_float(dtype):
        return cast(quotient, dtype)
    return clip(quotient, min=np.iinfo(dtype).min, max=np.iinfo(dtype).max).astype(dtype)


def _storable(codes: Tensor) -> Tensor:
    """Widens integers of under 8 bits, which only a constant can hold, to int8."""
    is_narrow = not codes.is_float and ml_dtypes.iinfo(codes.dtype).bits < 8
    return (
        codes.astype("int8") if is_narrow else codes.widened() if codes.dtype.startswith("float6_") else codes
    )


@converter("DequantizeLinear", limits="The zero point of FP8 is 0. Integers of 2 or 4 bits are constants.")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if x.dtype.startswith("float8"):
        _take_fp8(zero)
        values = x.astype("float32")
    else:
        # A weight stays as narrow as it came, and is not quantized again.
        values = _storable(x).computed().astype("float32")
        if zero:
            values = values - _spread(_storable(zero).astype("float32"), x, axis, block_size)
    product = values * _spread(scale.astype("float32"), x, axis, block_size)
    return product.astype(dtype_for(output_dtype, scale.dtype))
