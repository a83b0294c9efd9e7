"""Quantizes one layer's weight, and measures what that costs it."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..numerics.scaling import Encoding
from ..runtime.quantize import quantize_to
from ..runtime.quantized import QuantizedTensor
from ..runtime.tensors import wrap
from .scheme import Scheme


class Prequantized(NamedTuple):
    """A layer as a checkpoint or an ONNX file holds it."""

    scheme: Scheme
    weight: QuantizedTensor
    input_scale: float | None = None


def quantize_weight(
    name: str, matrix: Any, encoding: Encoding, tensor_scale: Any = None
) -> tuple[QuantizedTensor, float]:
    """Also gives the relative error. `matrix` is a NumPy or torch tensor of the shape (N, K)."""
    quantized = quantize_to(matrix, encoding, tensor_scale)
    if not all(np.isfinite(wrap(each, "scale").numpy()).all() for each in quantized._parts[1:]):
        negative = "" if encoding.format.signed else ", or a negative value, which the format lacks"
        raise ValueError(f"the weight of {name} holds NaN or infinity{negative}")
    values = quantized.dequantize()  # used over and over, since a weight may be large
    values -= matrix
    values *= values
    squared_error = float(values.sum())
    values[...] = matrix
    values *= values
    return quantized, math.sqrt(squared_error / (float(values.sum()) or 1))
