"""Which casts between formats lose nothing."""

import functools

import numpy as np

from . import codec
from .formats import Format


def finite_values(fmt: Format) -> np.ndarray:
    values = codec.decode(np.arange(len(fmt.values) or 1 << fmt.bits), fmt)
    return values[np.isfinite(values)]


@functools.cache
def holds(wide: Format | None, fmt: Format | None) -> bool:
    """Whether a cast from `fmt` to `wide` is exact. None stands for float32."""
    if wide is None or fmt is None:
        return wide is None
    is_ieee = wide.special == "ieee" and wide.bits >= 16
    return wide == fmt or (is_ieee and bool(np.isin(finite_values(fmt), finite_values(wide)).all()))


@functools.cache
def significant_bits(fmt: Format | None) -> int:
    """The most significant bits that any value of the format has, from its first 1 to its last."""
    if fmt is None:
        return 24
    significands = np.ldexp(np.frexp(finite_values(fmt))[0], 24).astype(np.int64)
    every = int(np.bitwise_or.reduce(np.abs(significands)))
    return 25 - (every & -every).bit_length()


def bfloat16_terms(*factors: Format | None) -> int:
    """How many bfloat16 values add up to any product of values of these formats. Three hold any float32."""
    bits = sum(count for count in map(significant_bits, factors) if count > 1)
    return min(3, max(1, -(-bits // 8)))
