"""Arithmetic, comparisons, logic and activations."""

import functools
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np
from tvm.relax import op as R

from ..builder import require
from ..table import converter
from ..tensors import Tensor, check, constant, equal, full, maximum, minimum, power, unary, where


def _function(op: Callable, fold: Callable | None) -> Callable[[Tensor], Tensor]:
    return lambda x: unary(op, fold, x)


def _operator(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def convert(a: Tensor, b: Tensor, *, broadcast: bool = False, axis: int | None = None) -> Tensor:
        """Before opset 7, a node may name the axis of `a` at which those of `b` start."""
        if broadcast and axis is not None and b.ndim:
            require(a.axis(axis) + b.ndim <= a.ndim, "a second operand that fits the first from its axis on")
            b = b.along(a.axis(axis), a.ndim)
        return function(a, b)

    return convert


exp, log, sqrt = _function(R.exp, np.exp), _function(R.log, np.log), _function(R.sqrt, np.sqrt)
floor, ceil, rint = _function(R.floor, np.floor), _function(R.ceil, np.ceil), _function(R.round, np.rint)

for _name, _convert in {
    "Exp": exp,
    "Log": log,
    "Sqrt": sqrt,
    "Floor": floor,
    "Ceil": ceil,
    "Round": rint,
    "Reciprocal": lambda x: constant(1, x.dtype) / x,
    "Sigmoid": _function(R.sigmoid, None),
    **{
        name: _function(getattr(R, name.lower()), getattr(np, name.lower()))
        for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")
    },
    **{
        f"A{name}": _function(getattr(R, f"a{name}"), getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}.items():
    converter(_name, widens=True)(_convert)

for _name, _function_of_two in {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}.items():
    converter(_name)(_operator(_function_of_two))

converter("Neg")(lambda x: -x)
converter("Not")(lambda x: ~x)
converter("BitwiseNot")(lambda x: ~x)
converter("Where")(lambda condition, a, b: where(condition, a, b))
converter("Sum", widens=True)(lambda *terms: functools.reduce(operator.add, terms))
converter("Mean", widens=True)(lambda *terms: functools.reduce(operator.add, terms) / len(terms))


@converter("Erf", widens=True)
def _erf(x: Tensor) -> Tensor:
    return unary(R.erf, None, x if x.is_float else x.astype("float32")).astype(x.dtype)


@converter("Abs", widens=True)
def absolute(x: Tensor) -> Tensor:
    return unary(R.abs, np.abs, x) if x.is_float else x if x.dtype.startswith("u") else maximum(x, -x)


@converter("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return unary(R.isnan, np.isnan, x.widened(), "bool")


@converter("Equal")
@_operator
def _equal(a: Tensor, b: Tensor) -> Tensor:
    """Graphs look for NaN by comparing a tensor with itself, which TVM would simplify to true."""
    return ~is_nan(a) if a is b and a.is_float else equal(a, b)


@converter("IsInf")
def _is_inf(x: Tensor, *, detect_negative: bool, detect_positive: bool) -> Tensor:
    x = x.widened()
    return (equal(x, -np.inf) & bool(detect_negative)) | (equal(x, np.inf) & bool(detect_positive))


@converter("Sign", widens=True)
def _sign(x: Tensor) -> Tensor:
    signs = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return where(is_nan(x), x, signs) if x.is_float else signs


def at_least(x: Tensor, least: Tensor) -> Tensor:
    """NaN in either gives NaN."""
    return where((x < least) | is_nan(least), least, x) if x.is_float else maximum(x, least)


def at_most(x: Tensor, most: Tensor) -> Tensor:
    return where((x > most) | is_nan(most), most, x) if x.is_float else minimum(x, most)


converter("Max")(lambda *operands: functools.reduce(at_least, operands))
converter("Min")(lambda *operands: functools.reduce(at_most, operands))


@converter("Clip")
def clip(
    x: Tensor,
    least: Tensor | None = None,
    most: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    for limit, number, apply in ((least, min, at_least), (most, max, at_most)):
        if limit := limit or (None if number is None else constant(number, x.dtype)):
            require(limit.size == 1, "limits of one element")
            x = apply(x, limit.reshape([]))
    return x


def _divisor(b: Tensor) -> tuple[Tensor, Tensor]:
    """Gives an integer divisor that cannot trap, and a mask of where it has 1 in place of -1."""
    is_zero = equal(b, 0)
    check(~is_zero, "divisors other than 0", "ZeroDivisionError")
    is_minus_one = constant(False) if b.dtype.startswith("u") else equal(b, -1)
    return where(is_zero | is_minus_one, 1, b), is_minus_one


@converter("Div")
@_operator
def _div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_float:
        return a / b
    divisor, is_negated = _divisor(b)
    return where(is_negated, -a, a / divisor)


@converter("Mod", widens=True)
def _mod(a: Tensor, b: Tensor, *, fmod: bool) -> Tensor:
    rest = a % (b if a.is_float else _divisor(b)[0])
    if fmod or a.dtype.startswith("u"):
        return rest
    floored = where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return where(equal(rest, 0), where(b < 0, constant(-0.0, a.dtype), 0), floored) if a.is_float else floored


@converter("Pow")
@_operator
def _pow(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.constant is not None and not exponent.ndim and exponent.constant == 2:
        return x * x  # which is faster, and which our kernels take in
    if x.is_float or exponent.is_float:
        dtype = "float32" if x.is_float and "64" not in x.dtype + exponent.dtype else "float64"
        return power(x.astype(dtype), exponent.astype(dtype)).astype(x.dtype)
    check(exponent >= 0, "no negative exponent for an integer")
    # Past 63, only the powers of 0, 1 and -1 fit, and those repeat.
    exponent = where(exponent > 63, (exponent & 1) + 62, exponent)
    result = full([], 1, x.dtype)
    for bit in range(6):
        result, x = where(equal(exponent & 2**bit, 0), result, result * x), x * x
    return result


@converter("BitShift")
def _bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    last = np.iinfo(x.dtype).bits - 1
    is_within = (count >= 0) & (count <= last)
    count = where(is_within, count, last)
    if direction == "LEFT":  # a signed overflow is undefined in C
        unsigned = f"uint{last + 1}"
        return where(is_within, (x.astype(unsigned) << count.astype(unsigned)).astype(x.dtype), 0)
    return where(is_within, x >> count, 0) if x.dtype.startswith("u") else x >> count


@converter("Relu")
def _relu(x: Tensor) -> Tensor:
    return unary(R.nn.relu, None, x) if x.is_float else maximum(x, 0)


@converter("LeakyRelu", widens=True)
def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x < 0, x * alpha, x)


@converter("PRelu")
def _prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    if opset < 7 and slope.ndim == 1 and x.ndim > 2:  # a vector then had a slope for each channel
        slope = slope.along(1, x.ndim)
    return where(x < 0, x * slope, x).fit(x.shape)


@converter("HardSigmoid", widens=True)
def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return clip(x * alpha + beta, min=0, max=1)


@converter("Gelu", widens=True)
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return unary(R.nn.gelu if approximate == "none" else R.nn.gelu_tanh, None, x)


@converter("Log1p", widens=True)
def log1p(x: Tensor) -> Tensor:
    """Near 0, where 1 + x would round, it is the series of 2 atanh(x / (2 + x))."""
    ratio = x / (x + 2)
    square, series = ratio * ratio, constant(0, x.dtype)
    for term in range(9 if x.dtype == "float64" else 4, 0, -1):
        series = (series + 1 / (2 * term + 1)) * square
    return where(absolute(x) < 0.25, x / (x * 0.5 + 1) * (series + 1), log(x + 1))


@converter("Softplus", widens=True)
def _softplus(x: Tensor) -> Tensor:
    """ONNX's own definition overflows."""
    return clip(x, min=0) + log1p(exp(-absolute(x)))


@converter("Dropout", limits="It does not train, or its ratio is 0.")
def _dropout(
    x: Tensor,
    rate: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    is_test: Literal[1] = 1,
    opset: int,
) -> tuple[Tensor, Tensor]:
    """It drops nothing, so neither the ratio nor the seed has an effect."""
    if training:
        check(
            ~training | (equal(rate.widened(), 0) if rate else False),
            "training_mode to be off, or a ratio of 0",
        )
    return x, full(x.shape, 1, "bool" if opset >= 10 else x.dtype)
