"""Takes small floats out of a function before TVM's own, inexact, legalization can see it.

Storage becomes unsigned integers. Each operation decodes, computes in float32 and rounds once.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..compat.fnuz_maximum import start_from_the_least_value
from ..compat.te_simplifier import ARITHMETIC
from ..numerics import codec
from ..numerics.formats import Format
from .casts import Cast, decode, encode
from .casts import call as cast_call
from .datatypes import format_of, travels_as_codes
from .lanes import constant, convert, reinterpret, same_lanes


def _ordered(comparison: type) -> Callable[[ir.Expr, ir.Expr], ir.Expr]:
    return lambda x, y: tirx.And(comparison(x, y), tirx.Not(tirx.Or(tirx.isnan(x), tirx.isnan(y))))


# On NaN, TVM's own give one result on llvm and another on CUDA. It also takes `not x < y` for `y <= x`.
_WITH_NAN = {
    **{each: _ordered(each) for each in (tirx.EQ, tirx.LT, tirx.LE, tirx.GT, tirx.GE)},
    tirx.Max: lambda x, y: tirx.Select(tirx.Or(x > y, tirx.isnan(x)), x, y),
    tirx.Min: lambda x, y: tirx.Select(tirx.Or(x < y, tirx.isnan(x)), x, y),
    tirx.NE: lambda x, y: tirx.Or(tirx.NE(x, y), tirx.Or(tirx.isnan(x), tirx.isnan(y))),
}
# Pure calls that pass bits on without reading them as numbers.
_BIT_MOVES = (
    *("if_then_else", "reinterpret", "type_annotation", "address_of"),
    *("vectorlow", "vectorhigh", "vectorcombine"),
)


def _to_float32_odd(value: ir.Expr) -> ir.Expr:
    """float64 to float32, rounding to odd, so that the second rounding is as good as a single one."""
    wide, narrow = tirx.Var("wide", value.ty), tirx.Var("narrow", same_lanes("float32", value))
    back, bits, one = convert("float64", narrow), reinterpret("uint32", narrow), constant(1, "uint32", value)
    toward_zero = tirx.Select(tirx.abs(back) > tirx.abs(wide), bits - one, bits)
    odd = reinterpret("float32", tirx.Select(tirx.EQ(back, wide), bits, toward_zero | one))
    return tirx.Let(wide, value, tirx.Let(narrow, convert("float32", wide), odd))


def _widened(expr: ir.Expr, mutator: Any) -> ir.Expr:
    fmt, erased = format_of(expr.ty), mutator.mutate(expr)
    return decode(erased, fmt) if fmt else erased


def _narrowed(value: ir.Expr, ty: ir.Type) -> ir.Expr:
    fmt = format_of(ty)
    if fmt is None:
        return value.astype(ty.dtype)
    may_round_twice = value.ty.dtype.bits == 64 or ("int32" in str(value.ty.dtype) and fmt.max > 2**24)
    return encode(
        _to_float32_odd(convert("float64", value)) if may_round_twice else convert("float32", value), fmt
    )


def _erase_type(ty: ir.PrimType, _: Any) -> ir.PrimType:
    fmt = format_of(ty)
    if fmt is None:
        return ty
    return ir.PrimType(f"{fmt.storage}x{ty.dtype.lanes}" if ty.dtype.lanes > 1 else fmt.storage)


def _erase_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
    erased = mutator.default_mutate(load)
    return tirx.BufferLoad(erased.source, erased.indices) if format_of(load.ty) else erased


def _erase_constant(number: tirx.FloatImm, _: Any) -> ir.Expr:
    fmt = format_of(number.ty)
    if fmt is None:
        return number
    keeps_infinity = fmt.special == "ieee" and abs(number.value) == float("inf")
    return tirx.const(int(codec.encode(number.value, fmt, saturate=not keeps_infinity)), fmt.storage)


def _erase_cast(cast: tirx.Cast, mutator: Any) -> ir.Expr:
    if format_of(cast.ty) or format_of(cast.value.ty):
        return _narrowed(_widened(cast.value, mutator), cast.ty)
    return mutator.default_mutate(cast)


def _is_zero(value: ir.Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == 0


def _disguised(operand: ir.Expr, fmt: Format, mutator: Any) -> ir.Expr:
    return cast_call(Cast(fmt, encodes=False, is_twin=True), mutator.mutate(operand))


def _erase_arithmetic(op: ir.Expr, mutator: Any) -> ir.Expr:
    if (fmt := format_of(op.a.ty)) is None:
        return mutator.default_mutate(op)
    a, b = _widened(op.a, mutator), _widened(op.b, mutator)
    # The simplifier would make zero of `x * 0`, `0 / x` and `x - x`, so such an operand is hidden from it.
    if isinstance(op, tirx.Mul | tirx.Div):
        a, b = (_disguised(own, fmt, mutator) if _is_zero(x) else x for own, x in ((op.a, a), (op.b, b)))
    if isinstance(op, tirx.Sub | tirx.Div) and tvm_ffi.structural_equal(a, b):
        b = _disguised(op.b, fmt, mutator)
    if type(op) not in _WITH_NAN:
        return _narrowed(type(op)(a, b), op.ty)
    x, y = tirx.Var("x", a.ty), tirx.Var("y", a.ty)
    return _narrowed(tirx.Let(x, a, tirx.Let(y, b, _WITH_NAN[type(op)](x, y))), op.ty)


def _erase_move(expr: ir.Expr, mutator: Any) -> ir.Expr:
    """These nodes take their type from their operands, but only when they are constructed."""
    erased = mutator.default_mutate(expr)
    if format_of(expr.ty) is None:
        return erased
    if isinstance(erased, tirx.Select):
        return tirx.Select(erased.condition, erased.true_value, erased.false_value)
    if isinstance(erased, tirx.Broadcast):
        return tirx.Broadcast(erased.value, erased.lanes)
    if isinstance(erased, tirx.Shuffle):
        return tirx.Shuffle(erased.vectors, erased.indices)
    return tirx.Let(erased.var, erased.value, erased.body)


def _erase_call(call: ir.Call, mutator: Any) -> ir.Expr:
    formats = [fmt for expr in (call, *call.args) if (fmt := format_of(expr.ty))]
    if not formats:
        return mutator.default_mutate(call)
    name = getattr(call.op, "name", "")
    if name.endswith(("_extern", "llvm_intrin", "llvm_pure_intrin", "tvm_thread_allreduce", "atomic_add")):
        raise ValueError(f"{name} cannot be lowered for {formats[0].name}: cast its operands to float32")
    is_math = (
        isinstance(call.op, ir.Op)
        and not name.endswith(_BIT_MOVES)
        and call.op.get_attr("TCallEffectKind") == tirx.CallEffectKind.Pure.value
    )
    if not is_math:
        args = [mutator.mutate(arg) for arg in call.args]
        return ir.Call(call.op, args, attrs=call.attrs, ret_ty=mutator.mutate(call.ty))
    dtype = same_lanes("float32", call) if format_of(call.ty) else call.ty.dtype
    args = [_widened(arg, mutator) for arg in call.args]
    return _narrowed(tirx.call_intrin(dtype, call.op.name, *args), call.ty)


def erase_small_floats(func: tirx.PrimFunc) -> tirx.PrimFunc:
    for param in func.params:
        if fmt := format_of(param.ty):
            raise ValueError(
                f"the parameter {param.name} is a scalar of {fmt.name}, which TVM cannot pass: "
                "make it float32 and cast it, or make it a buffer of one element"
            )
    erased = tvm_ffi.structural_mutate(
        start_from_the_least_value(func),
        [
            (ir.PrimType, _erase_type),
            (ir.TensorLoad, _erase_load),
            (tirx.FloatImm, _erase_constant),
            (tirx.Cast, _erase_cast),
            (ir.Call, _erase_call),
            (ARITHMETIC, _erase_arithmetic),
            ((tirx.Select, tirx.Broadcast, tirx.Shuffle, tirx.Let), _erase_move),
        ],
    )
    # Where it can, a parameter keeps its type, so that callers are still checked against it.
    params, views = list(erased.params), []
    for index, param in enumerate(func.params):
        fmt = format_of(param.ty.dtype) if isinstance(param.ty, tirx.BufferType) else None
        if fmt and not travels_as_codes(fmt):
            views.append(tirx.DeclBuffer(params[index], data=param.data))
            params[index] = param
    body = tirx.SeqStmt([*views, erased.body]) if views else erased.body
    return tirx.PrimFunc(params, body, erased.ret_type, erased.attrs)
