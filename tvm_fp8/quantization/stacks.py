"""The weights of a mixture of experts, as stacks of the shape (experts, N, K).

Each expert is quantized on its own, as a checkpoint holds it. In the stack, one grid of scales spans all
their rows, so it may repeat a scale: no block may reach from one matrix into the next.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..numerics.scaling import Encoding
from ..runtime.quantized import QuantizedTensor
from ..runtime.tensors import wrap
from .weights import quantize_weight

# transformers' names for them, and how many matrices each expert has there: the gate's comes first.
GATE_UP, DOWN = "gate_up_proj", "down_proj"
MATRICES = {GATE_UP: 2, DOWN: 1}


def matrix_rows(name: str, n: int) -> int:
    """The rows of each matrix in the stack of this name, which has N rows for each expert."""
    return n // MATRICES[name.rpartition(".")[2]]


def stack_encoding(encoding: Encoding, rows: int) -> Encoding:
    """The encoding of a stack of matrices, each of which has so many rows and this encoding."""
    height, width = encoding.block
    if height == 1:
        return encoding.joined
    return replace(encoding, scaling=(math.gcd(height, rows), width) if height and width else "row")


def spread(scale: Any, encoding: Encoding, rows: int, stacked: Encoding) -> Any:
    """The scales of a matrix with so many rows, as its part of a stack's."""
    if encoding.block == stacked.block:
        return scale
    return scale[np.arange(0, rows, stacked.block[0]) // (encoding.block[0] or rows)]


def gathered(scale: Any, encoding: Encoding, rows: int, stacked: Encoding) -> Any:
    """Undoes `spread`, for scales that repeat as this encoding needs."""
    return scale[:: (encoding.block[0] or rows) // (stacked.block[0] or rows)]


def joined(
    matrices: Iterable[QuantizedTensor], shape: tuple[int, ...], stacked: Encoding, like: Any
) -> QuantizedTensor:
    """A stack of the same kind as `like`, on its device. It takes one matrix at a time."""
    maker, rows, start = wrap(like, "a weight"), math.prod(shape[:-1]), 0
    data = maker.new(stacked.data_shape(*shape), stacked.data_dtype)
    scale = maker.new(stacked.grid(rows, shape[-1]), stacked.scale_dtype).value
    second = (
        maker.new(stacked.tensor_scale_shape(rows), "float32").value if stacked.has_tensor_scale else None
    )
    codes = data.view((rows, data.shape[-1]), stacked.format.storage)
    for matrix in matrices:
        own, height = matrix.shape[0], stacked.block[0] or 1
        codes[start : start + own] = wrap(matrix.data, "data").view(matrix.data.shape, stacked.format.storage)
        scales = wrap(matrix.scale, "scale").view(matrix.scale.shape, stacked.scale_dtype)
        scale[start // height : (start + own) // height] = spread(scales, matrix._encoding, own, stacked)
        if second is not None:
            second[start : start + own] = matrix.tensor_scale
        start += own
    return QuantizedTensor._unchecked(stacked, data.value, scale, second)


def quantize_stack(name: str, stack: Any, encoding: Encoding) -> tuple[QuantizedTensor, float]:
    """Also gives the root mean square of the matrices' relative errors. `stack` is NumPy's or torch's.

    A gate and its up projection share the scale of a whole tensor, since a server multiplies by both at once.
    """
    (experts, n, _), errors = stack.shape, []
    rows = matrix_rows(name, n)

    def matrices() -> Iterable[QuantizedTensor]:
        step = rows if encoding.block[0] and not encoding.has_tensor_scale else n
        for expert in range(experts):
            for start in range(0, n, step):
                matrix, error = quantize_weight(name, stack[expert, start : start + step], encoding)
                errors.append(error)
                yield matrix

    quantized = joined(matrices(), tuple(stack.shape), stack_encoding(encoding, rows), stack[0, :0])
    return quantized, math.sqrt(np.mean(np.square(errors)))
