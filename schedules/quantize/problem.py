"""What the quantizing kernels compute."""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...lowering.casts import encode
from ...lowering.lanes import constant, float_bits, reinterpret
from ...numerics.formats import E8M0
from ...numerics.scaling import MIN_SCALE, Encoding
from ..core.formula import Formula
from ..core.matrix import scale_value
from ..core.tensors import Tensors

_MANTISSA_BITS, _INFINITY = 23, 0x7F800000  # of float32


@dataclass(frozen=True)
class RowCast:
    """The values of x, or of a prologue, which are of `x_dtype`. No scale has to be found for them.

    With an encoding, data = encode(x / scale), for one scale that is given, and is positive and finite.
    """

    k: int
    x_dtype: str
    encoding: Encoding | None = None
    prologue: Formula | None = None
    keeps_values: bool = False  # as a further output, or as the only one if there is no encoding


@dataclass(frozen=True)
class Quantization:
    """A scale for each block, from its largest magnitude, and data = encode(x / scale).

    With a prologue it quantizes that formula's values, which are of `x_dtype`.
    """

    k: int
    x_dtype: str
    encoding: Encoding
    prologue: Formula | None = None
    keeps_values: bool = False  # as a further output

    @property
    def has_one_scale(self) -> bool:
        return self.encoding.block == (None, None)

    def magnitude_bits(self, value: ir.Expr) -> ir.Expr:
        """|value| as an integer. The maximum of these keeps a NaN, which a float maximum may drop.

        A negative value, in a format with no sign, counts as NaN, so that it cannot pass unseen.
        """
        bits, all_but_sign = reinterpret("uint32", value), constant(0x7FFFFFFF, "uint32", value)
        if self.encoding.format.signed:
            return bits & all_but_sign
        return tirx.Select(bits > constant(0x80000000, "uint32", value), all_but_sign, bits & all_but_sign)

    def divisor(self, stored: ir.Expr, tensors: Tensors) -> ir.Expr:
        """What a block's values are divided by, if it has this `stored_scale`."""
        scale = scale_value(stored, self.encoding)
        return scale * tensors["tensor_scale"][0] if self.encoding.has_tensor_scale else scale

    def stored_scale(self, largest_bits: ir.Expr, tensors: Tensors | None = None) -> ir.Expr:
        """The scale of a block whose largest `magnitude_bits` is given. It never falls as they rise."""
        limit, rounding = self.encoding.format.max, self.encoding.scale_rounding
        is_finite = largest_bits < _uint32(_INFINITY)
        if rounding.startswith("exponent"):  # 2 ^ (floor(log2(largest)) - the format's top exponent)
            carry = 1 << _MANTISSA_BITS - 2 if rounding == "exponent of two bits" else 0
            exponent = ((largest_bits + _uint32(carry)) >> _MANTISSA_BITS).astype("int32")
            return _e8m0(exponent - (math.frexp(limit)[1] - 1), is_finite)
        wanted = reinterpret("float32", largest_bits) / tirx.const(limit, "float32")
        if self.encoding.has_tensor_scale:
            assert tensors
            wanted = wanted / tensors["tensor_scale"][0]
        scale, fmt = reinterpret("uint32", wanted) & _uint32(0x7FFFFFFF), self.encoding.scale_format
        if rounding == "nearest":
            least = _uint32(float_bits(fmt.min_subnormal if fmt else MIN_SCALE))
            scale = reinterpret("float32", tirx.max(scale, least))
            return encode(scale, fmt) if fmt else scale
        exponent = (scale + _uint32((1 << _MANTISSA_BITS) - 1)) >> _MANTISSA_BITS
        if self.encoding.scale_format:  # whose least value is subnormal in float32
            is_least = scale <= _uint32(1 << _MANTISSA_BITS - 1)
            return _e8m0(tirx.Select(is_least, 0, exponent.astype("int32")), is_finite)
        power = tirx.max(exponent, _uint32(1)) << _MANTISSA_BITS
        return reinterpret("float32", tirx.Select(is_finite, power, scale))


def _uint32(value: int) -> ir.Expr:
    return tirx.const(value, "uint32")


def _e8m0(code: ir.Expr, is_finite: ir.Expr) -> ir.Expr:
    return tirx.Select(is_finite, tirx.min(tirx.max(code, 0), E8M0._max_code), E8M0._nan_code).astype("uint8")
