"""The casts of a format that is given as a table: one lookup to decode, a binary search to encode."""

import functools
from collections.abc import Callable

import numpy as np
from tvm import ir, tirx

from ..numerics import codec
from ..numerics.formats import Format
from .lanes import constant, convert, float_bits, reinterpret

# Where each part starts in a format's words: each code's value, the thresholds, each rank's code.
_VALUES, _THRESHOLDS, _CODES = 0, 256, 512


def _key(bits: np.ndarray) -> np.ndarray:
    """Maps float32 bits to integers in the order of their values."""
    return bits ^ np.where(bits >> 31, 0xFFFFFFFF, 0x80000000)


def _value(key: np.ndarray) -> np.ndarray:
    return (key ^ np.where(key >> 31, 0x80000000, 0xFFFFFFFF)).astype(np.uint32).view(np.float32)


@functools.cache
def words(fmt: Format) -> tuple[int, ...]:
    """The uint32 constants that the casts look up.

    Each threshold is the least float32 that the NumPy codec rounds to its rank, so the two agree.
    """
    table, codes = codec.sorted_table(fmt)
    keys = _key(table.astype(np.float32).view(np.uint32).astype(np.int64))
    below, above = keys[:-1], keys[1:]
    for _ in range(32):
        middle = (below + above + 1) // 2
        reaches = codec.encode(_value(middle), fmt) == codes[1:]
        below, above = np.where(reaches, below, middle), np.where(reaches, middle, above)
    values = [float_bits(value) for value in fmt.values]
    parts = (values, float_bits(np.nan)), ([0, *above.tolist()], 0xFFFFFFFF), (codes.tolist(), 0)
    return tuple(word for part, padding in parts for word in part + [padding] * (256 - len(part)))


def decode(code: ir.Expr, lookup: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    return reinterpret("float32", lookup(convert("int32", code)))


def encode(
    value: ir.Expr, fmt: Format, lookup: Callable[[ir.Expr], ir.Expr], keep: Callable[[ir.Expr], ir.Expr]
) -> ir.Expr:
    """`keep` evaluates an expression once."""

    def u32(number: int) -> ir.Expr:
        return constant(number, "uint32", value)

    def i32(number: int) -> ir.Expr:
        return constant(number, "int32", value)

    bits = reinterpret("uint32", value)
    key = keep(bits ^ tirx.Select(bits > u32(0x7FFFFFFF), u32(0xFFFFFFFF), u32(0x80000000)))
    rank = i32(0)
    for step in (1 << power for power in reversed(range(fmt.bits))):
        rank = keep(tirx.Select(key >= lookup(rank + i32(_THRESHOLDS + step)), rank + i32(step), rank))
    nan = int(codec.sorted_table(fmt)[1][-1]) if fmt._nan_code is None else fmt._nan_code
    is_nan = (bits & u32(0x7FFFFFFF)) > u32(float_bits(np.inf))
    return convert("uint8", tirx.Select(is_nan, u32(nan), lookup(rank + i32(_CODES))))
