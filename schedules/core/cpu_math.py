"""A formula's operations on a CPU's vectors. LLVM would call the C library for each lane."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import ir, tirx

from ...lowering.lanes import constant, convert, float_bits, reinterpret
from .formula import OPERATIONS, Operations
from .vectors import variable

_ROUNDS = 1.5 * 2**23  # a float32 near this is a whole number, which its low bits hold
_LN_2 = 0.693359375, math.log(2) - 0.693359375  # whose first part times an exponent is exact
# Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erfc.
_ERFC_SLOPE, _ERFC = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _number(value: float, like: ir.Expr) -> ir.Expr:
    return constant(float(np.float32(value)), "float32", like)


def _polynomial(x: ir.Expr, coefficients: Sequence[float]) -> ir.Expr:
    """The coefficients begin with the constant term."""
    x, value = variable(x), _number(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + _number(coefficient, x)
    return variable(value)


def exp(x: ir.Expr) -> ir.Expr:
    x, least, most = variable(x), _number(-104, x), _number(89, x)
    x = variable(tirx.Select(x < least, least, tirx.Select(x > most, most, x)))
    shifted = variable(x * _number(1 / math.log(2), x) + _number(_ROUNDS, x))
    whole = variable(shifted - _number(_ROUNDS, x))
    rest = variable(x - whole * _number(_LN_2[0], x)) - whole * _number(_LN_2[1], x)
    value = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    exponent = variable(reinterpret("int32", shifted) - constant(float_bits(_ROUNDS), "int32", x))
    half = variable(exponent >> constant(1, "int32", x))
    for part in (half, exponent - half):  # in two steps, which reach the subnormals and infinity
        power = (part + constant(127, "int32", x)) << constant(23, "int32", x)
        value = variable(value * reinterpret("float32", power))
    return value


def sigmoid(x: ir.Expr) -> ir.Expr:
    return _number(1, x) / (_number(1, x) + exp(x * _number(-1, x)))


def _odd(x: ir.Expr, limit: float, series: Sequence[float], of_magnitude: ir.Expr) -> ir.Expr:
    """Below the limit a series keeps the digits that a difference from 1 would lose."""
    far = variable(of_magnitude)
    far = tirx.Select(x < _number(0, x), far * _number(-1, x), far)
    return tirx.Select(tirx.abs(x) < _number(limit, x), x * _polynomial(x * x, series), far)


def tanh(x: ir.Expr) -> ir.Expr:
    x, one, two = variable(x), _number(1, x), _number(2, x)
    series = 1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835
    return _odd(x, 0.25, series, one - two / (exp(tirx.abs(x) * two) + one))


def erf(x: ir.Expr) -> ir.Expr:
    x, one = variable(x), _number(1, x)
    t = variable(one / (one + tirx.abs(x) * _number(_ERFC_SLOPE, x)))
    series = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    return _odd(x, 0.5, series, one - t * _polynomial(t, _ERFC) * exp(x * x * _number(-1, x)))


def rounded(x: ir.Expr, dtype: str) -> ir.Expr:
    """Rounds to the dtype, and gives float32. TVM would drop a cast to bfloat16 that is widened again."""
    if dtype != "bfloat16":
        return convert("float32", convert(dtype, x))
    x = variable(x)
    bits, sixteen = reinterpret("uint32", x), constant(16, "uint32", x)
    nearest = bits + constant(0x7FFF, "uint32", x) + ((bits >> sixteen) & constant(1, "uint32", x))
    return tirx.Select(tirx.isnan(x), x, reinterpret("float32", nearest >> sixteen << sixteen))


CPU_OPERATIONS: Operations = {
    **OPERATIONS,
    "negative": lambda x: x * _number(-1, x),
    "relu": lambda x: tirx.Select(x < _number(0, x), _number(0, x), x),
    "rsqrt": lambda x: _number(1, x) / tirx.sqrt(x),
    "exp": exp,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": erf,
}
