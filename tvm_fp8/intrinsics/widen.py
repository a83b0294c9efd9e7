"""Exact conversions to pairs of 16-bit values, in registers."""

from collections.abc import Sequence

import numpy as np
from tvm import ir
from tvm.script import tirx as T

from ..numerics.exact import holds
from ..numerics.formats import BUILT_IN, E5M2, Format
from .ptx import PTX_TYPES, bind, emit, permute_bytes, register


def widen_pair(codes: ir.Expr, source_dtype: str, dtype: str) -> ir.Expr:
    """Widens two FP8 codes in a uint16 to two float16 or bfloat16 values in a uint32, with cvt."""
    halves = register("uint32")
    emit(f"cvt.rn.f16x2.{PTX_TYPES[source_dtype]}x2", halves, codes)
    if dtype == "float16":
        return halves
    floats = [register("float32"), register("float32")]
    for value, half in zip(floats, (halves, halves >> 16), strict=True):
        emit("cvt.f32.f16", value, T.Cast("uint16", half))
    return pack_pair(floats, dtype)


def pack_pair(floats: Sequence[ir.Expr], dtype: str) -> ir.Expr:
    """Packs two float32 values that the 16-bit dtype holds exactly."""
    if dtype == "bfloat16":
        low, high = (T.reinterpret("uint32", value) for value in floats)
        return permute_bytes(low, high, 0x7632)
    packed = register("uint32")
    emit("cvt.rn.f16x2.f32", packed, floats[1], floats[0])
    return packed


def _both(half: int) -> ir.Expr:
    return T.uint32(half * 0x10001)


def scale_pair(pair: ir.Expr, factor: float | ir.Expr, dtype: str) -> ir.Expr:
    """Multiplies a pair by one number, or by another pair."""
    result, negative_zero = register("uint32"), _both(0x8000)
    if isinstance(factor, int | float):
        factor = _both(int(np.array(factor, dtype).view(np.uint16)))
    emit(f"fma.rn.{PTX_TYPES[dtype]}x2", result, pair, factor, negative_zero)
    return result


def by_bits(fmt: Format, dtype: str) -> bool:
    """Whether `widen_bytes` or `widen_nibbles` takes a format of their size."""
    wide = BUILT_IN[dtype]
    if fmt.values or not (fmt.signed and fmt.subnormals and fmt.bias >= 0 and holds(wide, fmt)):
        return False
    has_room = fmt.exponent_bits < wide.exponent_bits or fmt == E5M2
    return has_room and (fmt.special != "fn" or fmt.mantissa_bits > 0)


def correction(fmt: Format, dtype: str) -> float:
    return 2.0 ** (BUILT_IN[dtype].bias - fmt.bias)


def _widen_with_bits(signed: ir.Expr, fmt: Format, dtype: str, factor: float) -> ir.Expr:
    """Each half of `signed` has a code at the top of its low byte, and copies of the sign above that.

    One shift moves the fields into place. A product with `correction` then makes the bias right, and also
    handles subnormals.
    """
    wide = BUILT_IN[dtype]
    lowest, spare = wide.mantissa_bits - fmt.mantissa_bits, wide.exponent_bits - fmt.exponent_bits
    fields, moved = (fmt._sign_bit - 1) << lowest, signed << wide.mantissa_bits - 7 + fmt.exponent_bits
    small = bind(moved & _both(0x8000 | fields))
    if fmt.special == "fnuz":  # the sum reaches the sign's bit from any magnitude but zero
        is_nan = bind(small & ~((moved & _both(fields)) + _both(0x7FFF)) & _both(0x8000))
        small = small | is_nan - (is_nan >> 15)
    elif fmt.special != "finite" and spare:
        # The sum carries into the next bit only from NaN or infinity, whose wider exponent must be all ones.
        carry = (small + _both(fields - (fmt._max_code << lowest))) & _both(fmt._sign_bit << lowest)
        small = small | carry * T.uint32((1 << spare) - 1)
    factor *= correction(fmt, dtype)
    return small if factor == 1 else scale_pair(small, factor, dtype)


def widen_bytes(word: ir.Expr, half: int, fmt: Format, dtype: str, factor: float = 1) -> ir.Expr:
    """Widens the two 8-bit codes in one half of a word, and multiplies them by a power of two."""
    if (fmt, dtype, factor) == (E5M2, "float16", 1):  # it is the top half of one
        return permute_bytes(word, T.uint32(0), (0x1404, 0x3424)[half])
    return _widen_with_bits(permute_bytes(word, word, (0x9180, 0xB3A2)[half]), fmt, dtype, factor)


def widen_nibbles(word: ir.Expr, byte: ir.Expr, fmt: Format, dtype: str, factor: float) -> ir.Expr:
    """Widens the two 4-bit codes in one byte of a word, and multiplies them by a power of two."""
    signed = permute_bytes(word << 4, word, byte * T.uint32(0x1111) + T.uint32(0xC480))
    return _widen_with_bits(signed, fmt, dtype, factor)


def in_both_halves(pair: ir.Expr, half: int) -> ir.Expr:
    """Repeats one value of a pair. In this form, an instruction can read it with no move before it."""
    halves, result = [register("uint16"), register("uint16")], register("uint32")
    emit("mov.b32", *halves, pair)
    emit("mov.b32", result, halves[half], halves[half])
    return result


def widen_powers(word: ir.Expr) -> ir.Expr:
    """Widens the two e8m0 codes in the low half of a word to bfloat16."""
    exponents, result = permute_bytes(word, T.uint32(0), 0x4140) << 7, register("uint32")
    emit("fma.rn.bf16x2", result, exponents, T.uint32(0), exponents)  # infinity becomes NaN
    emit("max.NaN.bf16x2", result, result, _both(0x0040))  # and zero 2^-127
    return result


def widen_quad(codes: ir.Expr, source_dtype: str, dtype: str, has_cvt: bool) -> list[ir.Expr]:
    """Widens four FP8 codes in a uint32 to two pairs."""
    if has_cvt and (source_dtype, dtype) != ("float8_e5m2", "float16"):
        halves = [register("uint16"), register("uint16")]
        emit("mov.b32", *halves, codes)
        return [widen_pair(half, source_dtype, dtype) for half in halves]
    return [widen_bytes(codes, half, BUILT_IN[source_dtype], dtype) for half in (0, 1)]


def bfloat16_terms(values: Sequence[ir.Expr], count: int) -> list[list[ir.Expr]]:
    """Splits each float32 into `count` bfloat16 terms that add up to it.

    The largest term comes first, and each is packed in pairs. Three terms hold any value.
    """
    terms = []
    for _ in range(count):
        heads = [
            bind(T.reinterpret("float32", T.reinterpret("uint32", value) & T.uint32(0xFFFF0000)))
            for value in values
        ]
        terms.append([pack_pair(heads[i : i + 2], "bfloat16") for i in range(0, len(heads), 2)])
        # Infinity minus itself would be NaN.
        values = [
            bind(T.Select(v == head, T.float32(0), v - head)) for v, head in zip(values, heads, strict=True)
        ]
    return terms


def clamp_bfloat16_pair(pair: ir.Expr) -> ir.Expr:
    """Makes two bfloat16 values finite, for a product with a smaller term, which is often zero."""
    clamped = register("uint32")
    emit("min.bf16x2", clamped, pair, T.uint32(0x7F7F7F7F))
    emit("max.bf16x2", clamped, clamped, T.uint32(0xFF7FFF7F))
    return clamped
