"""The casts of any floating-point layout, in integer operations with no branches."""

import math

from tvm import ir, tirx

from ..numerics.formats import E4M3, E5M2, Format
from .lanes import constant, convert, float_bits, reinterpret

_NAN_BITS = 0x7FC00000


def _decode_through_float16(code: ir.Expr, fmt: Format) -> ir.Expr:
    """Takes a third of the operations, since the hardware's conversion handles the subnormals."""

    def u16(value: int) -> ir.Expr:
        return constant(value, "uint16", code)

    if fmt == E5M2:
        return convert("float32", reinterpret("float16", convert("uint16", code) << u16(8)))
    # Sign extension leaves a copy of the sign in float16's top exponent bit. Adding one to
    # the code carries into that bit only for NaN, so the xor sets it for NaN and clears it otherwise.
    shifted = reinterpret("uint16", convert("int16", reinterpret("int8", code))) << u16(7)
    half = reinterpret("float16", shifted ^ ((shifted + u16(0x80)) & u16(0x4000)))
    return convert("float32", half) * constant(2.0 ** (15 - fmt.bias), "float32", code)


def decode(code: ir.Expr, fmt: Format) -> ir.Expr:
    if fmt in (E4M3, E5M2):
        return _decode_through_float16(code, fmt)

    def u32(number: int) -> ir.Expr:
        return constant(number, "uint32", code)

    whole = convert("uint32", code)
    magnitude = whole & u32(fmt._sign_bit - 1)
    bits = (magnitude << u32(23 - fmt.mantissa_bits)) + u32((127 - fmt.bias) << 23)
    if fmt.subnormals:
        count = convert("float32", reinterpret("int32", magnitude))
        least = reinterpret("uint32", count * reinterpret("float32", u32(float_bits(fmt.min_subnormal))))
    else:
        least = u32(float_bits(fmt.min_normal))
    bits = tirx.Select(magnitude < u32(1 << fmt.mantissa_bits), least, bits)
    if fmt.special == "ieee":
        bits = tirx.Select(magnitude > u32(fmt._max_code), u32(float_bits(math.inf)), bits)
    if fmt.special in ("ieee", "fn"):
        bits = tirx.Select(magnitude > u32(fmt._max_code + (fmt.special == "ieee")), u32(_NAN_BITS), bits)
    if fmt.signed:
        bits = bits | ((whole >> u32(fmt.bits - 1)) << u32(31))
    if fmt.special == "fnuz":
        bits = tirx.Select(tirx.EQ(whole, u32(fmt._sign_bit)), u32(_NAN_BITS), bits)
    if fmt.bits % 8:  # so that two codes packed in one byte cannot pass for a number
        bits = tirx.Select(whole >= u32(1 << fmt.bits), u32(_NAN_BITS), bits)
    return reinterpret("float32", bits)


def encode(value: ir.Expr, fmt: Format) -> ir.Expr:
    def u32(number: int) -> ir.Expr:
        return constant(number, "uint32", value)

    def bits_of(number: float) -> ir.Expr:
        return u32(float_bits(number))

    bits = reinterpret("uint32", value)
    magnitude = bits & u32(0x7FFFFFFF)
    clamped = tirx.min(magnitude, bits_of(fmt.max))
    rebiased, dropped = clamped - u32((127 - fmt.bias) << 23), 23 - fmt.mantissa_bits
    if fmt.subnormals:
        is_odd = (rebiased >> u32(dropped)) & u32(1)
        normal = (rebiased + u32((1 << dropped - 1) - 1) + is_odd) >> u32(dropped)
        # Next to this number, float32's own spacing is the format's least subnormal.
        anchor = fmt.min_subnormal * 2**23
        anchored = reinterpret("float32", clamped) + constant(anchor, "float32", value)
        subnormal = reinterpret("uint32", anchored) - bits_of(anchor)
        code = tirx.Select(clamped < bits_of(fmt.min_normal), subnormal, normal)
    else:
        code = tirx.Select(
            clamped < bits_of(1.5 * fmt.min_normal), u32(0), (rebiased + u32(1 << 22)) >> u32(23)
        )

    sign = (bits >> u32(31)) << u32(fmt.bits - 1)
    if not fmt.signed:
        code = tirx.Select(bits > u32(0x7FFFFFFF), u32(0), code)
    elif fmt.special == "fnuz":
        code = code | tirx.Select(magnitude > bits_of(fmt.min_subnormal / 2), sign, u32(0))
    else:
        code = code | sign
    nan = fmt._max_code if fmt._nan_code is None else fmt._nan_code
    return convert(fmt.storage, tirx.Select(magnitude > bits_of(math.inf), u32(nan), code))
