"""Expressions on small floats that TVM's own constructors refuse."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from ..compat.zero_operands import keep_zero_operands
from ..numerics import codec
from ..numerics.formats import Format
from .datatypes import format_of, register, travels_as_codes
from .lanes import same_lanes


def _format(ty: ir.Type, what: str) -> Format:
    fmt = format_of(ty)
    if fmt is None:
        raise TypeError(
            f"tvm_fp8.{what} is for small floats and registered formats, not for {ty}: use TVM's own"
        )
    return fmt


def const(value: Any, dtype: str | ir.PrimType) -> ir.Expr:
    """A number as a TIR constant, or a NumPy array as a Relax constant, rounded to the dtype."""
    if isinstance(dtype, ir.PrimType):  # as a tensor's `.dtype` is
        dtype = register(_format(dtype, "const"))
    fmt = _format(ir.PrimType(dtype), "const")
    codes = codec.encode(value, fmt)
    if not isinstance(value, np.ndarray):
        if fmt.special == "fnuz":  # TVM takes these for unsigned, and refuses a negative literal
            return tirx.reinterpret(dtype, tirx.const(int(codes), fmt.storage))
        return tirx.FloatImm(dtype, float(codec.decode(codes, fmt)))
    if travels_as_codes(fmt):  # a constant's type is its tensor's, which TVM cannot make
        return relax.op.astype(relax.const(codec.decode(codes, fmt)), dtype)
    return relax.const(codes.view(dtype))


def _zero_of(zero: float, ty: ir.Type) -> ir.Expr | None:
    fmt = format_of(ty)
    is_scalar = fmt is not None and ty.dtype.lanes == 1
    return const(zero, ty) if fmt and is_scalar and codec.decode(codec.encode(zero, fmt), fmt) == 0 else None


keep_zero_operands(_zero_of)


def _as_expr(value: Any) -> Any:
    """Gives TE slices and new Relax calls a type."""
    if isinstance(value, te.TensorSlice):
        return value.asobject()
    if isinstance(value, ir.Call) and type(value.ty) is ir.Type:
        return (relax.BlockBuilder.current() or relax.BlockBuilder()).normalize(value)
    return value


def _element_type(value: Any) -> ir.Type:
    if isinstance(value, te.Tensor):
        return ir.PrimType(value.dtype) if isinstance(value.dtype, str) else value.dtype
    ty = getattr(value, "ty", None)
    return ty.dtype if isinstance(ty, relax.TensorType) else ty


def _cast(value: Any, dtype: str) -> Any:
    if isinstance(value, te.Tensor):
        return te.compute(value.shape, lambda *at: tirx.Cast(dtype, value(*at)), "cast", tag="elemwise")
    if isinstance(value.ty, relax.TensorType):
        return relax.op.astype(value, dtype)
    return tirx.Cast(same_lanes(dtype, value), value)


def apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a TIR, TOPI or Relax operator in float32, and rounds the result once to its arguments' format.

    For example `apply(tirx.abs, x)`, `apply(topi.argmax, x, 1)` or `apply(relax.op.nn.softmax, x, axis=1)`.
    """
    operands = [_as_expr(arg) for arg in args]
    formats = [format_of(_element_type(operand)) for operand in operands]
    if len(set(filter(None, formats))) != 1:
        raise TypeError("tvm_fp8.apply needs arguments of one small-float dtype, which its result then has")
    widened = (
        _cast(operand, "float32") if fmt else operand for operand, fmt in zip(operands, formats, strict=True)
    )
    results, dtype = function(*widened, **kwargs), register(next(filter(None, formats)))

    def rounded(result: Any) -> Any:
        is_number = str(_element_type(result := _as_expr(result)).dtype).startswith("float")
        return _cast(result, dtype) if is_number else result

    return [*map(rounded, results)] if isinstance(results, list | tuple) else rounded(results)


def _reduce(name: str, combine: Callable, start: float, value: Any, axis: Any) -> ir.Expr:
    value = _as_expr(value)
    dtype = register(_format(value.ty, name))
    return te.comm_reducer(lambda a, b: combine(a, b), lambda _: const(start, dtype), name)(value, axis)


def sum(value: Any, axis: Any) -> ir.Expr:
    """`te.sum`. Each addition rounds to the dtype: to add in float32, cast first."""
    return _reduce("sum", tirx.Add, 0, value, axis)


def max(value: Any, axis: Any) -> ir.Expr:
    """`te.max`."""
    return _reduce("max", tirx.Max, -np.inf, value, axis)


def min(value: Any, axis: Any) -> ir.Expr:
    """`te.min`."""
    return _reduce("min", tirx.Min, np.inf, value, axis)
