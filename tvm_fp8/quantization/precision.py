"""The dtype of a compiled model's activations on a GPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..schedules.core.tensors import FLOAT_DTYPES
from .layers import LayerPlan

# Of a model's output. One FP8 layer costs about as much.
MOST_ROUNDING_ERROR = 2**-5
# Narrower tensors cost no time, and are more often statistics or coordinates than activations.
LEAST_WIDTH = 32
FLOAT16_LIMIT = 65504 / 16  # which leaves room for other inputs
SMALL_VALUES = 65504 / 128  # more room, for a model that was never run in float16


class Precision(NamedTuple):
    dtype: str
    reason: str


WIDE_RANGE = Precision("bfloat16", "which has the range of float32")


def check_dtype(dtype: object) -> str | None:
    """torch's dtypes are taken too."""
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    if name not in (None, *FLOAT_DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}, not {dtype!r}")
    return name


def choose_precision(
    dtype: str | None, plan: Sequence[LayerPlan], budget: float | None, by_model: Callable[[], Precision]
) -> Precision:
    """16 bits are the default only where FP8 layers hide their rounding."""
    if dtype:
        return Precision(dtype, "as was asked")
    if budget is not None:
        return Precision("float32", "since the budget was measured in float32")
    if not any(layer.scheme for layer in plan):
        return Precision("float32", "since no layer is quantized")
    return by_model()
