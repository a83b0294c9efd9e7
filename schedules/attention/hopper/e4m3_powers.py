"""Powers of two in e4m3, by plain arithmetic on two float16 at a time.

The code of 2^x is nearly 8 (x + 7): it is exact at whole x, and between them the mantissa sags below that
line by almost a parabola. A float16 under 2^-13 has the bits of an integer, so this works in sixteenths of a
code, and rounds once more at the end. From 2^-6 up, the error is under 7%, where that of rounding alone is
under 6%. Below, it is at most 2^-7. NaN stays NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import ir
from tvm.script import tirx as T

from ....intrinsics import floats
from ....intrinsics.ptx import bind, emit, permute_bytes, register

_BIAS = 7.0
_UNIT = 2.0**-17  # one step of the exponent is 8 codes, and a code is 16 of float16's least value
_SAG = 87 / 256  # 1 + f - 2^f is near this times f (1 - f)
_FRACTIONS = 0x007F007F


def _both(value: float) -> ir.Expr:
    return T.uint32(int(np.float16(value).view("uint16")) * 0x10001)


def _result(instruction: str, *operands: ir.Expr) -> ir.Expr:
    result = register("uint32")
    emit(instruction, result, *operands)
    return result


def scaled_exponent(factor: ir.Expr, shift: ir.Expr) -> Callable[[ir.Expr], ir.Expr]:
    """Gives what turns x into the exponent `x * factor + shift`, in the form that `powers_of_2` takes."""
    slope, start = (bind(each * T.float32(_UNIT)) for each in (factor, shift + T.float32(_BIAS)))
    return lambda x: floats.fused(x, slope, start)


def powers_of_2(exponents: Sequence[ir.Expr]) -> ir.Expr:
    """Gives four codes in a word. No exponent may pass 8.75."""
    pairs = []
    for low, high in zip(exponents[::2], exponents[1::2], strict=True):
        line = _result("cvt.rn.relu.f16x2.f32", high, low)
        fraction = bind(line & T.uint32(_FRACTIONS))
        slope = _result("fma.rn.f16x2", fraction, _both(_SAG / _UNIT), _both(-_SAG))
        pairs.append(_result("mul.rn.f16x2", _result("fma.rn.f16x2", fraction, slope, line), _both(1 / 16)))
    return permute_bytes(pairs[0], pairs[1], 0x6420)
