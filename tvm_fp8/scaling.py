"""Scales: `value = data * scale`, with one scale for each block of a matrix.

A tensor of any rank counts as the matrix whose rows run along its last axis.
"""

import math
from collections.abc import Sequence
from typing import Literal, get_args

Scaling = Literal["tensor", "row"]

# The least normal float32. It keeps the scale of a zero block finite and safe to divide by.
MIN_SCALE = 2.0**-126


def check_scaling(scaling: object) -> Scaling:
    for known in get_args(Scaling):
        if isinstance(scaling, str) and scaling == known:
            return known
    raise ValueError(f"scaling must be 'tensor' or 'row', not {scaling!r}")


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of a tensor of this shape."""
    return math.prod(shape[:-1]), shape[-1]


def scale_grid(rows: int, scaling: Scaling) -> tuple[int, int]:
    """The shape of the scales of a matrix with this many rows, which may be symbolic."""
    return (rows if scaling == "row" else 1, 1)
