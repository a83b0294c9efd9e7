"""Exact conversions to pairs of 16-bit values, in registers."""

from collections.abc import Sequence

import numpy as np
from tvm import ir
from tvm.script import tirx as T

from ..numerics.formats import BUILT_IN
from .ptx import PTX_TYPES, bind, emit, permute_bytes, register


def widen_pair(codes: ir.Expr, source_dtype: str, dtype: str) -> ir.Expr:
    """Two FP8 codes in a uint16 to two float16 or bfloat16 values in a uint32, with cvt."""
    halves = register("uint32")
    emit(f"cvt.rn.f16x2.{PTX_TYPES[source_dtype]}x2", halves, codes)
    if dtype == "float16":
        return halves
    floats = [register("float32"), register("float32")]
    for value, half in zip(floats, (halves, halves >> 16), strict=True):
        emit("cvt.f32.f16", value, T.Cast("uint16", half))
    return pack_pair(floats, dtype)


def pack_pair(floats: Sequence[ir.Expr], dtype: str) -> ir.Expr:
    """Two float32 values that the 16-bit dtype holds exactly."""
    if dtype == "bfloat16":
        low, high = (T.reinterpret("uint32", value) for value in floats)
        return permute_bytes(low, high, 0x7632)
    packed = register("uint32")
    emit("cvt.rn.f16x2.f32", packed, floats[1], floats[0])
    return packed


def _both(half: int) -> ir.Expr:
    return T.uint32(half * 0x10001)


def scale_pair(pair: ir.Expr, factor: float, dtype: str) -> ir.Expr:
    result, negative_zero = register("uint32"), _both(0x8000)
    emit(
        f"fma.rn.{PTX_TYPES[dtype]}x2",
        result,
        pair,
        _both(int(np.array(factor, dtype).view(np.uint16))),
        negative_zero,
    )
    return result


def _widen_with_bits(high_bytes: ir.Expr, source_dtype: str, dtype: str) -> ir.Expr:
    """Moves each code's fields into place, and corrects the bias with a product, which handles subnormals."""
    source, wide = BUILT_IN[source_dtype], BUILT_IN[dtype]
    shift = wide.exponent_bits - source.exponent_bits
    if shift == 0:  # e5m2 is the top half of a float16
        return high_bytes

    magnitudes = bind((high_bytes >> shift) & _both(0x7F00 >> shift))
    # The sum carries into the next bit only from NaN or infinity, whose wider exponent must be all ones.
    is_special = (magnitudes + _both((0x7F - source._max_code) << 8 >> shift)) & _both(0x8000 >> shift)
    small = (high_bytes & _both(0x8000)) | magnitudes | is_special * T.uint32((1 << shift) - 1)
    return scale_pair(small, 2.0 ** (wide.bias - source.bias), dtype)


def widen_quad(codes: ir.Expr, source_dtype: str, dtype: str, has_cvt: bool) -> list[ir.Expr]:
    """Four FP8 codes in a uint32 to two pairs."""
    if has_cvt and (source_dtype, dtype) != ("float8_e5m2", "float16"):
        halves = [register("uint16"), register("uint16")]
        emit("mov.b32", *halves, codes)
        return [widen_pair(half, source_dtype, dtype) for half in halves]
    spread = (permute_bytes(codes, T.uint32(0), selector) for selector in (0x1404, 0x3424))
    return [_widen_with_bits(high_bytes, source_dtype, dtype) for high_bytes in spread]


def bfloat16_terms(values: Sequence[ir.Expr], count: int) -> list[list[ir.Expr]]:
    """float32 values as the sum of `count` terms, the largest first, each as pairs. Three hold any value."""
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
