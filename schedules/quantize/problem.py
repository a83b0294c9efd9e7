"""What the quantizing kernels compute."""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...lowering.lanes import constant, float_bits, reinterpret
from ...numerics.formats import E8M0
from ...numerics.scaling import MIN_SCALE, Encoding
from ..core.formula import Formula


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

    def __post_init__(self) -> None:
        encoding = self.encoding
        has_kernel = (encoding.scale_format, encoding.scale_rounding) in (
            (None, "nearest"),
            (E8M0, "exponent"),
        )
        if not has_kernel or encoding.has_tensor_scale or encoding.packed:
            raise NotImplementedError(f"no kernel quantizes to {encoding!r}")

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

    def stored_scale(self, largest_bits: ir.Expr) -> ir.Expr:
        """The scale of a block whose largest `magnitude_bits` is given. It never falls as they rise."""
        limit = self.encoding.format.max
        if (
            self.encoding.scale_rounding == "exponent"
        ):  # 2 ^ (floor(log2(largest)) - the format's top exponent)
            exponent = (largest_bits >> 23).astype("int32")
            code = tirx.min(tirx.max(exponent - (math.frexp(limit)[1] - 1), 0), E8M0._max_code)
            return tirx.Select(exponent > 254, E8M0._nan_code, code).astype("uint8")
        scale = reinterpret("uint32", reinterpret("float32", largest_bits) / tirx.const(limit, "float32"))
        floored = tirx.max(
            scale & tirx.const(0x7FFFFFFF, "uint32"), tirx.const(float_bits(MIN_SCALE), "uint32")
        )
        return reinterpret("float32", floored)
