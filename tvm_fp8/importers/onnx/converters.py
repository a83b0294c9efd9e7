"""Converters for the ONNX operators that TVM's importer refuses or gets wrong. None leaves one to TVM."""

from collections.abc import Callable
from typing import Any

from tvm import ir, relax
from tvm.relax import op as R

from ...relax import graph
from .qdq import is_fp8, output_dtype


def _scale_for(x: ir.Expr, scale: ir.Expr, attrs: dict[str, Any]) -> ir.Expr:
    """As float32, in a shape that broadcasts."""
    axis = attrs.get("axis", 1) % max(1, x.ty.ndim)
    if scale.ty.ndim == 0 or graph.static_shape_of(scale) == [1]:
        spread = R.reshape(scale, ())
    elif size := attrs.get("block_size"):
        whole = R.repeat(scale, size, axis)
        spread = R.strided_slice(whole, [axis], [0], [x.ty.shape.values[axis]], assume_inbound=True)
    else:
        spread = R.reshape(scale, [-1 if each == axis else 1 for each in range(x.ty.ndim)])
    return R.astype(spread, "float32")


def _quantize(_: relax.BlockBuilder, inputs: list, attrs: dict[str, Any]) -> ir.Expr | None:
    x, scale, zero = inputs[0], inputs[1], inputs[2]
    dtype = output_dtype(attrs, "" if zero is None else graph.dtype_of(zero))
    if not is_fp8(dtype):
        return None
    if not attrs.get("saturate", 1):
        raise NotImplementedError("compiled casts saturate, so saturate=0 is read only for a weight")
    return R.astype(R.divide(R.astype(x, "float32"), _scale_for(x, scale, attrs)), dtype)


def _dequantize(_: relax.BlockBuilder, inputs: list, attrs: dict[str, Any]) -> ir.Expr | None:
    x, scale = inputs[0], inputs[1]
    if not is_fp8(graph.dtype_of(x)):
        return None
    values = R.multiply(R.astype(x, "float32"), _scale_for(x, scale, attrs))
    return R.astype(values, output_dtype(attrs, graph.dtype_of(scale)))


def _gather(_: relax.BlockBuilder, inputs: list, attrs: dict[str, Any]) -> ir.Expr | None:
    """An index past the table gives NaN, where TVM's own converter reads out of bounds."""
    table, indices, axis = inputs[0], inputs[1], attrs.get("axis", 0)
    shape = graph.static_shape_of(table) if "float" in graph.dtype_of(table) else None
    if not shape or graph.constant_value(indices) is not None:
        return None
    zero, size = (relax.const(each, graph.dtype_of(indices)) for each in (0, shape[axis]))
    return R.take(table, R.where(R.less(indices, zero), R.add(indices, size), indices), axis, mode="nan")


def _power(_: relax.BlockBuilder, inputs: list, __: dict[str, Any]) -> ir.Expr | None:
    """A square is a product, which is faster, and which our kernels take in."""
    exponent = graph.constant_value(inputs[1])
    is_square = exponent is not None and not exponent.shape and exponent.numpy() == 2
    return R.multiply(inputs[0], inputs[0]) if is_square and graph.constant_value(inputs[0]) is None else None


CONVERTERS: dict[str, Callable[[relax.BlockBuilder, list, dict[str, Any]], ir.Expr | None]] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Gather": _gather,
    "Pow": _power,
}
