"""Recognises `quantize` and `linear` in Relax operators, for both the partitioner and the code generator."""

from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir

from ..formats import COMPILED_FORMATS
from ..ops import FLOAT_DTYPES, Linear, Operator, Quantize
from ..scaling import MIN_SCALE, Scaling
from .graph import (
    Bindings,
    before_widening,
    constant_value,
    dtype_of,
    last_size,
    producer,
    shape_of,
    static_shape_of,
    transposed,
)


class Match(NamedTuple):
    op: Operator
    operands: dict[str, ir.Expr]


def match_quantize(root: ir.Expr, bindings: Bindings, check_constants: bool) -> Match | None:
    """astype(x / scale, fp8), where scale = maximum(max(abs(x)) / fp8.max, MIN_SCALE).

    Once partitioned, the two constants are parameters, and can no longer be checked.
    """

    def operand(call: Any, index: int, name: str) -> Any:
        return None if call is None else producer(call.args[index], name, bindings)

    division = operand(producer(root, "astype", bindings), 0, "divide")
    floor = operand(division, 1, "maximum")
    ratio = operand(floor, 0, "divide")
    largest = operand(ratio, 0, "max")
    magnitude = operand(largest, 0, "abs")
    if magnitude is None or dtype_of(root) not in COMPILED_FORMATS:
        return None
    x, scale = division.args
    k = last_size(x)
    if not x.same_as(magnitude.args[0]) or dtype_of(x) != "float32" or k is None:
        return None
    if check_constants:
        for constant, expected in (
            (ratio.args[1], COMPILED_FORMATS[dtype_of(root)].max),
            (floor.args[1], MIN_SCALE),
        ):
            value = constant_value(constant)
            if value is None or value.shape or value.numpy() != expected:
                return None
    axes = largest.attrs.axis
    by_row = axes is not None and [int(axis) % x.ty.ndim for axis in axes] == [x.ty.ndim - 1]
    if not largest.attrs.keepdims or not (by_row or axes is None):
        return None
    x = before_widening(x, bindings)
    op = Quantize(k, dtype_of(x), dtype_of(root), "row" if by_row else "tensor")
    return Match(op, {"x": x, "data": root, "scale": scale})


def _peel(expr: ir.Expr, name: str, bindings: Bindings) -> tuple[ir.Expr, ir.Expr | None]:
    """For a commutative operator: the operand that was computed inside the match, and the other one."""
    call = producer(expr, name, bindings)
    if call is None:
        return expr, None
    left, right = call.args
    return (left, right) if left in bindings else (right, left)


def _scaling(scale: ir.Expr, row_shape: list, rank: int) -> Scaling | None:
    shape = shape_of(scale)
    if shape is None or dtype_of(scale) != "float32" or len(shape) > rank:
        return None
    if all(isinstance(size, int) and size == 1 for size in shape):
        return "tensor"
    return "row" if tvm_ffi.structural_equal(shape, row_shape) else None


def match_linear(root: ir.Expr, bindings: Bindings) -> Match | None:
    """astype(matmul(x, permute_dims(w)) * x_scale * w_scale) + bias.

    The cast and the bias are optional, and each scale is there if its operand is FP8.
    """
    inner, bias = _peel(root, "add", bindings)
    cast = producer(inner, "astype", bindings)
    inner, w_scale = _peel(inner if cast is None else cast.args[0], "multiply", bindings)
    inner, x_scale = _peel(inner, "multiply", bindings)
    product = producer(inner, "matmul", bindings)
    w = None if product is None else transposed(product.args[1], bindings)
    if w is None:
        return None
    x, w = product.args[0], before_widening(w, bindings)
    x_shape, w_shape = shape_of(x), static_shape_of(w)
    if not x_shape or not w_shape or dtype_of(product) != "float32" or dtype_of(root) not in FLOAT_DTYPES:
        return None
    n, k = w_shape
    if last_size(x) != k:
        return None
    if bias is not None and static_shape_of(bias) != [n]:
        return None

    scalings = []
    for operand, scale, row_shape in ((x, x_scale, [*x_shape[:-1], 1]), (w, w_scale, [n])):
        scalings.append(None if scale is None else _scaling(scale, row_shape, x.ty.ndim))
        is_scaled_fp8 = dtype_of(operand) in COMPILED_FORMATS and scalings[-1] is not None
        if not is_scaled_fp8 and not (dtype_of(operand) in FLOAT_DTYPES and scale is None):
            return None
    bias_dtype = None if bias is None else dtype_of(bias)
    op = Linear(n, k, dtype_of(x), scalings[0], dtype_of(w), scalings[1], bias_dtype, dtype_of(root))
    operands = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "bias": bias, "out": root}
    return Match(op, {name: operand for name, operand in operands.items() if operand is not None})
