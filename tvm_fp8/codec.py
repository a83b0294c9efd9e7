"""The plain NumPy definition of each format's codes. Compiled casts must give the same bits."""

import functools

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .formats import Format, get_format


def encode(x: ArrayLike, format: str | Format, saturate: bool = True) -> NDArray[np.unsignedinteger]:
    """Round `x` once, to nearest even, and give the codes as uint8 (uint16 above 8 bits).

    Overflow and infinity give the largest finite value. With `saturate=False` they give
    infinity, or NaN in a format without one. NaN stays NaN.
    """
    fmt = get_format(format)
    with np.errstate(invalid="ignore"):  # widening a signalling NaN is harmless
        values = np.asarray(x).astype(np.float64, casting="same_kind")
    is_nan = np.isnan(values)
    if fmt.nan_code is None and is_nan.any():
        raise ValueError(f"the input holds NaN, for which format {fmt.name!r} has no code")

    magnitude = np.fmin(np.abs(values), 2 * fmt.max)
    exponent = np.frexp(np.maximum(magnitude, fmt.min_normal))[1] - 1
    steps = np.rint(np.ldexp(magnitude, fmt.mantissa_bits - exponent)).astype(np.int64)
    # A mantissa that rounds up to 2 carries into the exponent through this sum.
    codes = ((exponent + fmt.bias - 1) << fmt.mantissa_bits) + steps
    can_overflow = not saturate and fmt.special != "finite"
    codes = np.minimum(codes, fmt.max_code + can_overflow)
    codes = np.where(is_nan, fmt.nan_code or 0, codes)

    negative = np.signbit(values) & ((codes != 0) | (fmt.special != "fnuz"))
    return np.where(negative, codes | fmt.sign_bit, codes).astype(np.uint8 if fmt.bits <= 8 else np.uint16)


def decode(codes: ArrayLike, format: str | Format) -> NDArray[np.float32]:
    """The float32 value of each code, which is always exact."""
    fmt = get_format(format)
    indices = np.asarray(codes)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"codes must be integers, not {indices.dtype}: pass codes.view(np.uint8)")
    if indices.size and not 0 <= indices.min() <= indices.max() < 1 << fmt.bits:
        raise ValueError(f"codes of {fmt.name} lie between 0 and {(1 << fmt.bits) - 1}")
    return np.asarray(_values(fmt)[indices])


@functools.cache
def _values(fmt: Format) -> NDArray[np.float32]:
    codes = np.arange(fmt.sign_bit)
    exponent, mantissa = np.divmod(codes, 1 << fmt.mantissa_bits)
    significand = mantissa + np.where(exponent > 0, 1 << fmt.mantissa_bits, 0)
    positive = np.ldexp(
        significand.astype(np.float64), np.maximum(exponent, 1) - fmt.bias - fmt.mantissa_bits
    )
    positive[fmt.max_code + 1 :] = np.nan
    if fmt.special == "ieee":
        positive[fmt.max_code + 1] = np.inf
    values = np.concatenate([positive, -positive]).astype(np.float32)
    if fmt.special == "fnuz":
        values[fmt.sign_bit] = np.nan
    return values
