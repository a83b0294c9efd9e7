"""Neighbouring floats in global memory, held as float32 in registers, and fast arithmetic on them.

Every load stays behind `griddepcontrol.wait`. The compiler may hoist a plain one above it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.script import tirx as T

from .mma import CHUNK_BYTES, load_words, store_words
from .ptx import PTX_TYPES, assign, bind, emit, reduce_in_warp, register, when

_WORDS = CHUNK_BYTES // 4
LOG2_E, _SQRT_2 = 1.4426950216293335, 1.4142135381698608  # the nearest float32
# log2 of the normal distribution's tail beyond t, as a polynomial. It is a minimax fit of the tail itself.
_LOG2_TAIL = np.array(
    [2.6061778e-05, -0.00070392655, 0.007857775, -0.053062204, -0.45902735, -1.1511236, -1], np.float32
).tolist()
_TAIL_END = 14.0  # where that flushes to zero


def unpack(word: ir.Expr, dtype: str) -> list[ir.Expr]:
    if dtype == "float32":
        return [T.reinterpret("float32", word)]
    if dtype == "bfloat16":
        return [T.reinterpret("float32", half) for half in (word << 16, word & T.uint32(0xFFFF0000))]
    values = [register("float32"), register("float32")]
    for value, half in zip(values, (word, word >> 16), strict=True):
        emit("cvt.f32.f16", value, T.Cast("uint16", half))
    return values


def load(buffer: ir.Var, index: Any, count: int = 1) -> list[ir.Expr]:
    """`count` is a power of two, and `index` a multiple of it."""
    dtype, per_word = str(buffer.dtype), 32 // buffer.dtype.bits
    if count < per_word:
        half = register("uint16")
        emit("ld.global.b16", half, buffer.ptr_to([index]))
        return unpack(half.astype("uint32"), dtype)[:1]
    words = [register("uint32") for _ in range(count // per_word)]
    for start in range(0, len(words), _WORDS):
        load_words("global", words[start : start + _WORDS], buffer.ptr_to([index + start * per_word]))
    return [value for word in words for value in unpack(word, dtype)]


def pack(values: Sequence[ir.Expr], dtype: str) -> list[ir.Expr]:
    """Rounds to the dtype, and gives 32-bit words."""
    if dtype == "float32":
        return [T.reinterpret("uint32", bind(value)) for value in values]
    words = [register("uint32") for _ in values[::2]]
    for word, low, high in zip(words, values[::2], values[1::2], strict=True):
        emit(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", word, high, low)
    return words


def to_bfloat16(value: ir.Expr) -> ir.Expr:
    """Rounds, and stays float32. The conversion of a pair is four times as fast as that of one value."""
    return T.reinterpret("float32", pack([T.float32(0), value], "bfloat16")[0])


def pack_fp8(values: Sequence[ir.Expr], dtype: str) -> list[ir.Expr]:
    """Rounds to e4m3 or e5m2, saturating, and gives 32-bit words."""
    pairs = [register("uint16") for _ in values[::2]]
    for pair, low, high in zip(pairs, values[::2], values[1::2], strict=True):
        emit(f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32", pair, high, low)
    words = [register("uint32") for _ in pairs[::2]]
    for word, low, high in zip(words, pairs[::2], pairs[1::2], strict=True):
        emit("mov.b32", word, low, high)
    return words


def store(buffer: ir.Var, index: Any, values: Sequence[ir.Expr]) -> None:
    if len(values) == 1:
        assign(buffer[index], values[0].astype(buffer.dtype))
        return
    words, per_word = pack(values, str(buffer.dtype)), 32 // buffer.dtype.bits
    for start in range(0, len(words), _WORDS):
        store_words("global", buffer.ptr_to([index + start * per_word]), words[start : start + _WORDS])


def store_if(condition: ir.Expr, buffer: ir.Var, index: Any, values: Sequence[ir.Expr]) -> None:
    """Stores one value or two under a predicate, with no branch."""
    dtype, size = str(buffer.dtype), len(values) * buffer.dtype.bits
    words = pack([*values, *values][:2] if size == 16 else values, dtype)
    name = {16: "st.global.u16", 32: "st.global.b32", 64: "st.global.v2.b32"}[size]
    T.evaluate(T.ptx[name](buffer.ptr_to([index]), *words, pred=condition))


def exp2(x: ir.Expr) -> ir.Expr:
    """Runs in the special-function unit, as `reciprocal` does. Both flush subnormals to zero."""
    result = register("float32")
    emit("ex2.approx.ftz.f32", result, x)
    return result


def reciprocal(x: ir.Expr) -> ir.Expr:
    result = register("float32")
    emit("rcp.approx.ftz.f32", result, x)
    return result


def sigmoid(x: ir.Expr) -> ir.Expr:
    """Its error is at most 4 + |x| units of float32's last place."""
    return reciprocal(exp2(x * T.float32(-LOG2_E)) + T.float32(1))


def _normal_tail(t: ir.Expr) -> ir.Expr:
    """The normal distribution's tail beyond t, with an error under 2^-21 for t from 0 to `_TAIL_END`."""
    power = T.float32(_LOG2_TAIL[0])
    for coefficient in _LOG2_TAIL[1:]:
        power = fused(power, t, T.float32(coefficient))
    return exp2(power)


def gelu(x: ir.Expr) -> ir.Expr:
    """Its error is under 2^-21 |x|, and it takes a third of the instructions that erf does."""
    t = bind(T.min(T.abs(x), T.float32(_TAIL_END)))
    return fused(_negated(t), _normal_tail(t), maximum(x, T.float32(0)))


def one_plus_erf(x: ir.Expr) -> ir.Expr:
    """Its error is under 2^-20."""
    tail = bind(_normal_tail(bind(T.min(T.abs(x) * T.float32(_SQRT_2), T.float32(_TAIL_END)))) * T.float32(2))
    return T.Select(x < 0.0, tail, T.Select(x >= 0.0, T.float32(2) - tail, x))


def one_plus_tanh(x: ir.Expr) -> ir.Expr:
    return sigmoid(x * T.float32(2)) * T.float32(2)


def maximum(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Gives NaN if either operand is NaN."""
    result = register("float32")
    emit("max.NaN.f32", result, a, b)
    return result


def largest_in_warp(magnitude: ir.Expr) -> ir.Expr:
    """Magnitudes are in the order of their bits, with NaN last."""
    return T.reinterpret("float32", reduce_in_warp("max", T.reinterpret("uint32", magnitude)))


def fused(a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Expr:
    result = register("float32")
    emit("fma.rn.f32", result, a, b, c)
    return result


def _negated(value: ir.Expr) -> ir.Expr:
    result = register("float32")
    emit("neg.f32", result, value)
    return result


def divide_all(values: Sequence[ir.Expr], divisor: ir.Expr, clamps: bool = False) -> list[ir.Expr]:
    """IEEE's quotients by one positive divisor, wherever they lie between 2^-24 and 2^24.

    One reciprocal serves them all: Brisebarre, Muller and Raina (2004), algorithm 1. Where a quotient may be
    greater than that, or infinite, `clamps` makes it 2^24.
    """
    dividends, shifted = [bind(value) for value in values], bind(divisor)
    # A power of two brings the divisor to where neither its reciprocal nor a remainder underflows.
    with when(tirx.any(divisor < T.float32(2.0**-60), divisor > T.float32(2.0**60))):
        shift = bind(T.Select(divisor < T.float32(1), T.float32(2.0**70), T.float32(2.0**-70)))
        for each in (*dividends, shifted):
            assign(each, each * shift)
    reciprocal = register("float32")
    emit("rcp.rn.f32", reciprocal, shifted)
    finite = bind(T.min(shifted, T.float32(2.0**100)))  # so that a number over infinity is zero
    quotients = []
    for dividend in dividends:
        if clamps:
            emit("min.NaN.xorsign.abs.f32", dividend, dividend, finite * T.float32(2.0**24))
        estimate = bind(dividend * reciprocal)
        excess = fused(estimate, finite, _negated(dividend))  # this way round, -0 keeps its sign
        quotients.append(fused(_negated(excess), reciprocal, estimate))
    return quotients
