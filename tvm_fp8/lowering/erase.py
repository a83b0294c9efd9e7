"""Takes FP8 out of a function before TVM's own, inexact, legalization can see it.

Storage becomes uint8. Each operation decodes its operands, computes in float32 and rounds once.
"""

import re
from typing import Any

import tvm_ffi
from tvm import ir, tirx, transform

from .. import codec
from ..formats import COMPILED_FORMATS, Format
from .casts import constant, convert, decode, encode, reinterpret, same_lanes

_SMALL_FLOAT = re.compile(r"(float[468]_\w+?)(x\d+)?")
_ARITHMETIC = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max),
    *(tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE),
)
# Pure calls that pass bits on without reading them as numbers.
_BIT_MOVES = {
    f"tirx.{name}"
    for name in ("if_then_else", "reinterpret", "type_annotation", "vectorlow", "vectorhigh", "vectorcombine")
}


def _format_of(ty: ir.Type) -> Format | None:
    match = _SMALL_FLOAT.fullmatch(str(ty.dtype)) if isinstance(ty, ir.PrimType) else None
    if match and match[1] not in COMPILED_FORMATS:
        raise ValueError(
            f"{match[1]} cannot be compiled, and stock TVM's casts for it are not exact: "
            f"use {' or '.join(COMPILED_FORMATS)}"
        )
    return COMPILED_FORMATS[match[1]] if match else None


def _to_float32_odd(value: ir.Expr) -> ir.Expr:
    """float64 to float32, rounding to odd, so that the second rounding is as good as a single one."""
    wide, narrow = tirx.Var("wide", value.ty), tirx.Var("narrow", same_lanes("float32", value))
    back, bits, one = convert("float64", narrow), reinterpret("uint32", narrow), constant(1, "uint32", value)
    toward_zero = tirx.Select(tirx.abs(back) > tirx.abs(wide), bits - one, bits)
    odd = reinterpret("float32", tirx.Select(tirx.EQ(back, wide), bits, toward_zero | one))
    return tirx.Let(wide, value, tirx.Let(narrow, convert("float32", wide), odd))


def _widened(expr: ir.Expr, mutator: Any) -> ir.Expr:
    fmt, erased = _format_of(expr.ty), mutator.mutate(expr)
    return decode(erased, fmt) if fmt else erased


def _narrowed(value: ir.Expr, ty: ir.Type) -> ir.Expr:
    fmt = _format_of(ty)
    if fmt is None:
        return value.astype(ty.dtype)
    is_double = str(value.ty.dtype).startswith("float64")
    return encode(_to_float32_odd(value) if is_double else convert("float32", value), fmt)


def _erase_type(ty: ir.PrimType, _: Any) -> ir.PrimType:
    if _format_of(ty) is None:
        return ty
    return ir.PrimType(f"uint8x{ty.dtype.lanes}" if ty.dtype.lanes > 1 else "uint8")


def _erase_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
    erased = mutator.default_mutate(load)
    return tirx.BufferLoad(erased.source, erased.indices) if _format_of(load.ty) else erased


def _erase_constant(number: tirx.FloatImm, _: Any) -> ir.Expr:
    fmt = _format_of(number.ty)
    if fmt is None:
        return number
    keeps_infinity = fmt.special == "ieee" and abs(number.value) == float("inf")
    return tirx.const(int(codec.encode(number.value, fmt, saturate=not keeps_infinity)), "uint8")


def _erase_cast(cast: tirx.Cast, mutator: Any) -> ir.Expr:
    if _format_of(cast.ty) or _format_of(cast.value.ty):
        return _narrowed(_widened(cast.value, mutator), cast.ty)
    return mutator.default_mutate(cast)


def _erase_arithmetic(op: ir.Expr, mutator: Any) -> ir.Expr:
    if _format_of(op.a.ty) is None:
        return mutator.default_mutate(op)
    return _narrowed(type(op)(_widened(op.a, mutator), _widened(op.b, mutator)), op.ty)


def _erase_move(expr: ir.Expr, mutator: Any) -> ir.Expr:
    """These nodes take their type from their operands, but only when they are constructed."""
    erased = mutator.default_mutate(expr)
    if _format_of(expr.ty) is None:
        return erased
    if isinstance(erased, tirx.Select):
        return tirx.Select(erased.condition, erased.true_value, erased.false_value)
    if isinstance(erased, tirx.Broadcast):
        return tirx.Broadcast(erased.value, erased.lanes)
    if isinstance(erased, tirx.Shuffle):
        return tirx.Shuffle(erased.vectors, erased.indices)
    return tirx.Let(erased.var, erased.value, erased.body)


def _erase_call(call: ir.Call, mutator: Any) -> ir.Expr:
    if not any(_format_of(expr.ty) for expr in (call, *call.args)):
        return mutator.default_mutate(call)
    is_math = (
        isinstance(call.op, ir.Op)
        and call.op.name not in _BIT_MOVES
        and call.op.name not in ("tirx.address_of", "tirx.call_pure_extern")
        and call.op.get_attr("TCallEffectKind") == tirx.CallEffectKind.Pure.value
    )
    if not is_math:
        args = [mutator.mutate(arg) for arg in call.args]
        return ir.Call(call.op, args, attrs=call.attrs, ret_ty=mutator.mutate(call.ty))
    dtype = same_lanes("float32", call) if _format_of(call.ty) else call.ty.dtype
    args = [_widened(arg, mutator) for arg in call.args]
    return _narrowed(tirx.call_intrin(dtype, call.op.name, *args), call.ty)


def _mentions_fp8(func: tirx.PrimFunc) -> bool:
    found: list[Any] = []
    tvm_ffi.structural_walk(func, ((ir.PrimType, tirx.Cast, tirx.FloatImm), found.append))
    return any(_format_of(getattr(node, "ty", node)) for node in found)


@tirx.transform.prim_func_pass(opt_level=0)
def erase_fp8(func: tirx.PrimFunc, _mod: ir.IRModule, _: transform.PassContext) -> tirx.PrimFunc:
    if not _mentions_fp8(func):
        return func
    erased = tvm_ffi.structural_mutate(
        func,
        [
            (ir.PrimType, _erase_type),
            (ir.TensorLoad, _erase_load),
            (tirx.FloatImm, _erase_constant),
            (tirx.Cast, _erase_cast),
            (ir.Call, _erase_call),
            (_ARITHMETIC, _erase_arithmetic),
            ((tirx.Select, tirx.Broadcast, tirx.Shuffle, tirx.Let), _erase_move),
        ],
    )
    # Parameters keep their FP8 type, so callers are still checked against it.
    params, views = list(erased.params), []
    for index, param in enumerate(func.params):
        if isinstance(param.ty, tirx.BufferType) and _format_of(param.ty.dtype):
            views.append(tirx.DeclBuffer(params[index], data=param.data))
            params[index] = param
    body = tirx.SeqStmt([*views, erased.body]) if views else erased.body
    return tirx.PrimFunc(params, body, erased.ret_type, erased.attrs)
