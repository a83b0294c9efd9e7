"""TVM's operators make `x * 0` and `0 / x` zero as they are written, although a NaN must stay one."""

import functools
from collections.abc import Callable
from typing import Any

from tvm import ir, te, tirx
from tvm.ir.prim import _ffi_api

ZeroOf = Callable[[float, ir.Type], ir.Expr | None]


def _kept(stock: Callable, node: Callable, zero_of: ZeroOf, left: Any, right: Any, span: Any = None) -> Any:
    result = stock(left, right, span)
    if not isinstance(result, tirx.FloatImm):
        return result
    operands = [each.asobject() if isinstance(each, te.TensorSlice) else each for each in (left, right)]
    for place, (zero, other) in enumerate((operands, operands[::-1])):
        zero = zero.value if isinstance(zero, tirx.FloatImm | tirx.IntImm) else zero
        is_folded = isinstance(zero, int | float) and zero == 0 and isinstance(other, ir.Expr)
        if (
            is_folded
            and not isinstance(other, tirx.FloatImm)
            and (own := zero_of(zero, other.ty)) is not None
        ):
            operands[place] = own
            return node(*operands).astype(result.ty.dtype)
    return result


def keep_zero_operands(zero_of: ZeroOf) -> None:
    """`zero_of` gives a zero as a constant of a type, or None for the types that are left to TVM."""
    for name, node in (("_OpMul", tirx.Mul), ("_OpDiv", tirx.Div)):
        setattr(_ffi_api, name, functools.partial(_kept, getattr(_ffi_api, name), node, zero_of))
