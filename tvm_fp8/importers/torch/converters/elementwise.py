"""Arithmetic, comparisons and activations, with torch's promotion, rounding and NaNs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from tvm.relax import op as R

from ....relax.graph import constant_value, dtype_of
from ...signature import Check
from ..symbols import SYMBOLIC
from .table import Context, Converter, Tensor, converts, is_float, name_of, sizes

_FUNCTIONS = (
    "abs", "sqrt", "rsqrt", "exp", "log", "erf", "sigmoid", "sin", "cos", "tan", "asin", "acos", "atan",
    "sinh", "cosh", "tanh", "asinh", "acosh",
)  # fmt: skip
_COMPARISONS = {"eq": R.equal, "lt": R.less, "le": R.less_equal, "gt": R.greater, "ge": R.greater_equal}
_POWER_BITS = 7


def promoted(*names: str, operands: int = 1) -> Callable[[Converter], Converter]:
    """Registers a converter whose first arguments, and whose result, are cast as torch casts them."""

    def register(function: Converter) -> Converter:
        @converts(*names)
        @functools.wraps(function)
        def converter(c: Context, *args: Any, **kwargs: Any) -> Tensor:
            return c.cast(function(c, *c.operands(*args[:operands]), *args[operands:], **kwargs), c.dtype)

        return function

    return register


def _overloads(*names: str) -> list[str]:
    return [f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]


def _register_function(name: str, op: Callable[..., Tensor], keeps_integers: bool = False) -> None:
    promoted(name)(lambda c, x: x if keeps_integers and not is_float(x) else c.op(op, x))


def _register_logic(name: str) -> None:
    bitwise, logical = getattr(R, f"bitwise_{name}"), getattr(R, f"logical_{name}")
    names = (*_overloads(f"bitwise_{name}"), f"bitwise_{name}.Scalar_Tensor")
    promoted(*names, operands=2)(lambda c, x, y: c.op(bitwise, x, y))
    converts(f"logical_{name}")(lambda c, x, y: c.op(logical, c.cast(x, "bool"), c.cast(y, "bool")))


def _register_comparison(name: str, op: Callable[..., Tensor]) -> None:
    converts(*_overloads(name))(lambda c, x, y: _compare(c, op, x, y))


for _name in _FUNCTIONS:
    _register_function(_name, getattr(R, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    _register_function(_name, getattr(R, _name), keeps_integers=True)
for _name in ("and", "or", "xor"):
    _register_logic(_name)
for _name, _op in _COMPARISONS.items():
    _register_comparison(_name, _op)


def _double(c: Context, x: Tensor) -> Tensor:
    """TVM lacks a few functions. Their formulas lose digits, which float64 has to spare."""
    return c.cast(x, "float64")


def _compare(c: Context, op: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
    kinds = dict(zip(SYMBOLIC, (1, 1.0, True), strict=True))
    dtype = name_of(torch.result_type(*(kinds.get(type(each), each) for each in (c.fake(0), c.fake(1)))))
    x, y = c.operands(c.cast(x, dtype), c.cast(y, dtype), dtype=dtype)
    if is_float(x) and constant_value(y) is None:  # TVM takes any value to be equal to itself
        return c.op(R.logical_and, c.op(op, x, y), negation(c, c.is_nan(x)))
    return c.op(op, x, y)


def _product(c: Context, op: Callable[..., Tensor], x: Tensor, y: Any) -> Tensor:
    """TVM takes `x * 0` and `0 / x` for 0, even if x is NaN. It cannot see a zero that is in memory."""
    x, y = (c.cast(each, dtype_of(x)) for each in (x, y))
    for nth, each in enumerate((x, y)):
        if (
            is_float(x)
            and not each.ty.ndim
            and (known := constant_value(each)) is not None
            and not known.numpy()
        ):
            operands, shape = [x, y], sizes((y, x)[nth])
            operands[nth] = c.reshape(each, [1])
            return c.reshape(c.op(op, *operands), shape)
    return c.op(op, x, y)


def negation(c: Context, condition: Tensor) -> Tensor:
    """TVM would rewrite `not (a < b)` as `b <= a`, which a NaN tells apart."""
    return c.op(R.logical_xor, condition, True)


def extreme(c: Context, a: Tensor, b: Any, is_larger: bool) -> Tensor:
    """The maximum or the minimum. TVM's own drop a NaN."""
    if not is_float(a):
        return c.op(R.maximum if is_larger else R.minimum, a, b)
    wins = c.op(R.greater if is_larger else R.less, a, b)
    return c.select(c.op(R.logical_or, wins, c.is_nan(a)), a, b)


def _scaled(c: Context, x: Tensor, factor: Any) -> Tensor:
    return x if isinstance(factor, int | float) and factor == 1 else _product(c, R.multiply, x, factor)


@promoted(*_overloads("add"), operands=2)
def add(c: Context, x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    return c.op(R.add, x, _scaled(c, y, alpha))


@promoted(*_overloads("sub"), operands=2)
def sub(c: Context, x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    y = _scaled(c, y, alpha)
    return c.op(R.abs, _product(c, R.multiply, x, 0)) if x.same_as(y) else c.op(R.subtract, x, y)


@promoted(*_overloads("mul"), operands=2)
def mul(c: Context, x: Tensor, y: Tensor) -> Tensor:
    return _product(c, R.multiply, x, y)


def _has_other_sign(c: Context, rest: Tensor, divisor: Tensor) -> Tensor:
    differs = c.op(R.logical_xor, c.op(R.less, rest, 0), c.op(R.less, divisor, 0))
    return c.op(R.logical_and, c.op(R.not_equal, rest, 0), differs)


@promoted(*_overloads("div"), "div.Tensor_mode", "div.Scalar_mode", operands=2)
def div(c: Context, x: Tensor, y: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if not is_float(x):
        op = R.floor_divide if rounding_mode == "floor" else R.divide
        return c.op(op, x, c.checks.divisor(x, y, c.where))
    ratio = _product(c, R.divide, x, y)
    if rounding_mode != "floor":
        return c.op(R.trunc, ratio) if rounding_mode else ratio
    # As in Python: the ratio may round up to a whole number, but the remainder is exact.
    rest = c.op(R.mod, x, y)
    whole = c.op(R.round, c.op(R.divide, c.op(R.subtract, x, rest), y))
    floor = c.select(_has_other_sign(c, rest, y), c.op(R.subtract, whole, 1), whole)
    return c.select(c.op(R.equal, y, 0), ratio, floor)


@promoted(*_overloads("fmod"), operands=2)
def fmod(c: Context, x: Tensor, y: Tensor) -> Tensor:
    return c.op(R.mod, x, y if is_float(x) else c.checks.divisor(x, y, c.where))


@promoted(*_overloads("remainder"), "remainder.Scalar_Tensor", operands=2)
def remainder(c: Context, x: Tensor, y: Tensor) -> Tensor:
    rest = fmod(c, x, y)
    return c.select(_has_other_sign(c, rest, y), c.op(R.add, rest, y), rest)


def _integer_power(c: Context, base: Tensor, exponent: Tensor) -> Tensor:
    is_large, result = c.op(R.greater, c.op(R.abs, base), 1), c.cast(1, dtype_of(base))
    overflows = c.op(R.logical_and, is_large, c.op(R.greater, exponent, 2**_POWER_BITS - 1))
    c.checks.forbid(overflows, Check("ValueError", f"a power overflows its integer dtype, in {c.where}"))
    is_zero = c.op(R.logical_and, c.op(R.equal, base, 0), c.op(R.not_equal, exponent, 0))
    is_zero = c.op(R.logical_or, is_zero, c.op(R.logical_and, is_large, c.op(R.less, exponent, 0)))
    for bit in range(_POWER_BITS):
        is_set = c.op(R.not_equal, c.op(R.bitwise_and, exponent, 2**bit), 0)
        result, base = c.op(R.multiply, result, c.select(is_set, base, 1)), c.op(R.multiply, base, base)
    return c.select(is_zero, 0, result)


@promoted("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(c: Context, x: Tensor, exponent: Any) -> Tensor:
    """torch has its own way with a few exponents, which is also faster."""
    if isinstance(exponent, int | float) and abs(exponent) in (0.5, 1, 2, 3) and exponent != -3:
        if abs(exponent) == 0.5:
            return c.op(R.sqrt if exponent > 0 else R.rsqrt, x)
        product = functools.reduce(functools.partial(c.op, R.multiply), [x] * abs(int(exponent)))
        return product if exponent > 0 else c.op(R.divide, 1, product)
    (exponent,) = c.operands(exponent)
    return c.op(R.power, x, exponent) if is_float(x) else _integer_power(c, x, exponent)


def _shift(c: Context, x: Tensor, count: Tensor, op: Callable[..., Tensor], beyond: Any) -> Tensor:
    bits = torch.iinfo(getattr(torch, dtype_of(x))).bits
    is_within = c.op(R.logical_and, c.op(R.greater_equal, count, 0), c.op(R.less, count, bits))
    return c.select(is_within, c.op(op, x, c.clamp_index(count, bits)), beyond)


def _shifts(side: str) -> list[str]:
    overloads = (f"bitwise_{side}_shift.{each}" for each in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
    return [*overloads, *_overloads(f"__{side[0]}shift__")]


@promoted(*_shifts("left"), operands=2)
def left_shift(c: Context, x: Tensor, count: Tensor) -> Tensor:
    return _shift(c, x, count, R.left_shift, 0)


@promoted(*_shifts("right"), operands=2)
def right_shift(c: Context, x: Tensor, count: Tensor) -> Tensor:
    return _shift(c, x, count, R.right_shift, c.op(R.subtract, 0, c.cast(c.op(R.less, x, 0), dtype_of(x))))


@promoted("maximum", operands=2)
def maximum(c: Context, x: Tensor, y: Tensor) -> Tensor:
    return extreme(c, x, y, is_larger=True)


@promoted("minimum", operands=2)
def minimum(c: Context, x: Tensor, y: Tensor) -> Tensor:
    return extreme(c, x, y, is_larger=False)


@promoted("clamp", "clamp.Tensor")
def clamp(c: Context, x: Tensor, least: Any, most: Any) -> Tensor:
    for limit, is_larger in ((least, True), (most, False)):
        x = x if limit is None else extreme(c, x, c.operands(limit)[0], is_larger)
    return x


@promoted("atan2", operands=2)
def atan2(c: Context, x: Tensor, y: Tensor) -> Tensor:
    return c.op(R.atan2, x, y)


@promoted("neg")
def neg(c: Context, x: Tensor) -> Tensor:
    return c.op(R.multiply, x, -1)  # TVM's own gives 0 - x, which loses the sign of a zero


@promoted("reciprocal")
def reciprocal(c: Context, x: Tensor) -> Tensor:
    return c.op(R.divide, 1, x)


@promoted("sign")
def sign(c: Context, x: Tensor) -> Tensor:
    return c.op(R.subtract, *(c.cast(c.op(op, x, 0), dtype_of(x)) for op in (R.greater, R.less)))


@promoted("round.decimals")
def round_to_decimals(c: Context, x: Tensor, *, decimals: int) -> Tensor:
    there, back = (R.multiply, R.divide) if decimals >= 0 else (R.divide, R.multiply)
    return c.op(back, c.op(R.round, c.op(there, x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


def _unless_tiny(c: Context, x: Tensor, otherwise: Tensor) -> Tensor:
    return c.select(c.op(R.less, c.op(R.abs, x), 1e-8), x, otherwise)


@promoted("log2")
def log2(c: Context, x: Tensor) -> Tensor:
    return c.op(R.divide, c.op(R.log, _double(c, x)), math.log(2))


@promoted("log10")
def log10(c: Context, x: Tensor) -> Tensor:
    return c.op(R.divide, c.op(R.log, _double(c, x)), math.log(10))


@promoted("log1p")
def log1p(c: Context, x: Tensor) -> Tensor:
    return _unless_tiny(c, _double(c, x), c.op(R.log, c.op(R.add, _double(c, x), 1)))


@promoted("atanh")
def atanh(c: Context, x: Tensor) -> Tensor:
    return _unless_tiny(c, _double(c, x), c.op(R.atanh, _double(c, x)))


@promoted("expm1")
def expm1(c: Context, x: Tensor) -> Tensor:
    return _unless_tiny(c, _double(c, x), c.op(R.subtract, c.op(R.exp, _double(c, x)), 1))


@promoted("relu")
def relu(c: Context, x: Tensor) -> Tensor:
    return c.op(R.nn.relu, x) if is_float(x) else c.op(R.maximum, x, 0)


@promoted("gelu")
def gelu(c: Context, x: Tensor, *, approximate: str = "none") -> Tensor:
    return c.op({"none": R.nn.gelu, "tanh": R.nn.gelu_tanh}[approximate], x)


@converts(*_overloads("ne"))
def ne(c: Context, x: Any, y: Any) -> Tensor:
    return negation(c, _compare(c, R.equal, x, y))


@converts("logical_not")
def logical_not(c: Context, x: Tensor) -> Tensor:
    return negation(c, c.cast(x, "bool"))


@converts("bitwise_not")
def bitwise_not(c: Context, x: Tensor) -> Tensor:
    return negation(c, x) if c.dtype == "bool" else c.op(R.bitwise_not, x)


@converts("isnan")
def isnan(c: Context, x: Tensor) -> Tensor:
    return c.broadcast(c.is_nan(c.widened(x)), c.shape)


@converts("isinf")
def isinf(c: Context, x: Tensor) -> Tensor:
    return c.op(R.equal, c.op(R.abs, c.widened(x)), math.inf) if is_float(x) else c.full(c.shape, 0, "bool")


@converts("signbit")
def signbit(c: Context, x: Tensor) -> Tensor:
    x = c.widened(x)
    return c.op(R.less, c.select(c.op(R.equal, x, 0), c.op(R.divide, 1, x), x) if is_float(x) else x, 0)


@converts("where.self")
def where(c: Context, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return c.select(c.cast(condition, "bool"), c.cast(x, c.dtype), c.cast(y, c.dtype))


@converts("_to_copy", "prims.convert_element_type")
def to(c: Context, x: Tensor, dtype: Any = None) -> Tensor:
    return c.cast(x, c.dtype)


@converts("copy")
def copy(c: Context, overwritten: Tensor, x: Tensor) -> Tensor:
    return c.broadcast(c.cast(x, c.dtype), c.shape)
