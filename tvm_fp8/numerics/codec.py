"""The plain NumPy definition of each format's codes. Compiled casts must give the same bits."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .formats import Format, get_format

Rounding = Literal["nearest_even", "toward_zero", "stochastic"]
# Says whether each value rounds away from zero. It gets the fraction of the way to the next value, and
# whether a tie rounds away.
_RoundsOut = Callable[[NDArray, NDArray], NDArray]


def encode(
    x: ArrayLike,
    format: str | Format,
    saturate: bool = True,
    rounding: Rounding = "nearest_even",
    seed: int | None = None,
) -> NDArray[np.unsignedinteger]:
    """Rounds `x` once, and gives the codes as uint8 (uint16 above 8 bits, uint32 for tf32).

    Overflow and infinity give the largest finite value. With `saturate=False` they give
    infinity, or NaN in a format without one. NaN stays NaN. Stochastic rounding needs a `seed`.
    """
    fmt, rounds_out = get_format(format), _rounder(rounding, seed)
    if hasattr(x, "detach"):  # a torch tensor, whose bfloat16 and FP8 NumPy cannot take
        tensor = x.detach().cpu()
        x = tensor.double() if tensor.is_floating_point() else tensor
    with np.errstate(invalid="ignore"):  # widening a signalling NaN is harmless
        values = np.asarray(x).astype(np.float64, casting="same_kind")
    is_nan = np.isnan(values)
    if fmt._nan_code is None and is_nan.any():
        raise ValueError(f"the input holds NaN, for which format {fmt.name!r} has no code")
    if rounding == "toward_zero":  # a number never becomes infinite on its way towards zero
        values = np.where(np.isinf(values), values, np.clip(values, -_largest(fmt), _largest(fmt)))
    codes = (_table_codes if fmt.values else _layout_codes)(values, fmt, saturate, rounds_out)
    return np.asarray(codes).astype(fmt.storage)


def _largest(fmt: Format) -> float:
    return float(np.abs(sorted_table(fmt)[0]).max()) if fmt.values else fmt.max


def check_rounding(rounding: Rounding, seed: int | None) -> None:
    if rounding not in get_args(Rounding):
        raise ValueError(f"rounding must be one of {get_args(Rounding)}, not {rounding!r}")
    if (rounding == "stochastic") != (seed is not None):
        raise ValueError("stochastic rounding needs a seed, and the other roundings take none")


def _rounder(rounding: Rounding, seed: int | None) -> _RoundsOut:
    check_rounding(rounding, seed)
    if rounding == "nearest_even":
        return lambda fraction, at_a_tie: (fraction > 0.5) | ((fraction == 0.5) & at_a_tie)
    if rounding == "toward_zero":
        return lambda fraction, _: fraction >= 1
    return lambda fraction, _: np.random.default_rng(seed).random(fraction.shape) < fraction


def _layout_codes(values: NDArray, fmt: Format, saturate: bool, rounds_out: _RoundsOut) -> NDArray:
    magnitude = np.fmin(np.abs(values), 2 * fmt.max)
    if not fmt.subnormals:
        magnitude = np.maximum(magnitude, fmt.min_normal)
    exponent = np.frexp(np.maximum(magnitude, fmt.min_normal))[1] - 1
    fraction, steps = np.modf(np.ldexp(magnitude, fmt.mantissa_bits - exponent))
    # A mantissa that rounds up to 2 carries into the exponent through this sum.
    codes = ((exponent + fmt.bias - 1) << fmt.mantissa_bits) + steps.astype(np.int64)
    # With no mantissa at all, the hidden 1 is odd, so ties go up.
    codes = codes + rounds_out(fraction, (codes % 2 == 1) | (not fmt.subnormals))
    overflows_to_special = not saturate and fmt.special != "finite"
    codes = np.minimum(codes, fmt._max_code + overflows_to_special)

    nan, is_nan = fmt._nan_code or 0, np.isnan(values)
    if not fmt.signed:
        codes = np.where(values < 0, nan if overflows_to_special else 0, codes)
    if not fmt.subnormals and overflows_to_special:
        codes = np.where(values == 0, nan, codes)
    codes = np.where(is_nan, nan, codes)
    negative = np.signbit(values) & fmt.signed & ((codes != 0) | (fmt.special != "fnuz"))
    return np.where(negative, codes | fmt._sign_bit, codes)


@functools.cache
def sorted_table(fmt: Format) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """A table's finite values in order, -0 before 0, and the first code of each."""
    first = {
        (v, not np.signbit(v)): code for code, v in reversed(list(enumerate(fmt.values))) if np.isfinite(v)
    }
    return np.array([value for value, _ in sorted(first)]), np.array([first[key] for key in sorted(first)])


def _table_codes(values: NDArray, fmt: Format, saturate: bool, rounds_out: _RoundsOut) -> NDArray:
    table, table_codes = sorted_table(fmt)
    inside = np.clip(np.nan_to_num(values), table[0], table[-1])
    # The neighbours on the side of zero and away from it. For -0 or 0, the former has its sign.
    negative, last = np.signbit(inside), len(table) - 1
    near = np.where(
        negative, np.searchsorted(table, inside, "left"), np.searchsorted(table, inside, "right") - 1
    )
    far = np.clip(np.where(negative, near - 1, near + 1), 0, last)
    gap = table[far] - table[near]
    fraction = (inside - table[near]) / np.where(gap == 0, 1, gap)
    # Dividing can round a near miss to a tie, so the side of the midpoint is settled by comparing.
    beyond = (inside - (table[near] + table[far]) / 2) * np.sign(gap)
    fraction = np.where((fraction == 0.5) & (beyond != 0), np.nextafter(0.5, 0.5 + np.sign(beyond)), fraction)
    chosen = np.where(
        rounds_out(fraction, (table_codes[near] % 2 == 1) & (table_codes[far] % 2 == 0)), far, near
    )
    codes = np.where(np.isnan(values), fmt._nan_code or 0, table_codes[chosen])
    for infinity in () if saturate else (np.inf, -np.inf):
        code = fmt.values.index(infinity) if infinity in fmt.values else fmt._nan_code
        codes = codes if code is None else np.where(values == infinity, code, codes)
    return codes


def decode(codes: ArrayLike, format: str | Format) -> NDArray[np.float32]:
    """The float32 value of each code, which is always exact."""
    fmt = get_format(format)
    indices, values = np.asarray(codes), _values(fmt)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"codes must be integers, not {indices.dtype}: pass codes.view(np.{fmt.storage})")
    if indices.size and not 0 <= indices.min() <= indices.max() < len(values):
        raise ValueError(f"codes of {fmt.name} lie between 0 and {len(values) - 1}")
    return np.asarray(values[indices])


@functools.cache
def _values(fmt: Format) -> NDArray[np.float32]:
    if fmt.values:
        return np.array(fmt.values, np.float32)
    exponent, mantissa = np.divmod(np.arange(fmt._sign_bit), 1 << fmt.mantissa_bits)
    least = int(fmt.subnormals)
    significand = mantissa + np.where(exponent >= least, 1 << fmt.mantissa_bits, 0)
    positive = np.ldexp(
        significand.astype(np.float64), np.maximum(exponent, least) - fmt.bias - fmt.mantissa_bits
    )
    positive[fmt._max_code + 1 :] = np.nan
    if fmt.special == "ieee":
        positive[fmt._max_code + 1] = np.inf
    values = np.concatenate([positive, -positive] if fmt.signed else [positive]).astype(np.float32)
    if fmt.special == "fnuz":
        values[fmt._sign_bit] = np.nan
    return values
