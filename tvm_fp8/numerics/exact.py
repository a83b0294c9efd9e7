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
