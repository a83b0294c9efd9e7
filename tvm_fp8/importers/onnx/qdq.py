"""Reads the FP8 QuantizeLinear and DequantizeLinear around a matmul as a quantized layer."""

from typing import NamedTuple

import numpy as np

from ...numerics.formats import NATIVE, Format, get_format
from ...numerics.scaling import Encoding, Scaling
from ...quantization.scheme import Scheme
from ...quantization.weights import Prequantized
from ...runtime.quantized import QuantizedTensor
from .builder import current, invalid
from .tensors import Origin, Tensor, wrap


class _Codes(NamedTuple):
    """What a matrix was dequantized from."""

    data: np.ndarray
    scale: np.ndarray  # with an entry for each block
    block: tuple[int, int]

    def transposed(self) -> "_Codes":
        return _Codes(self.data.T, self.scale.T, self.block[::-1])


def _origin(x: Tensor, op: str) -> Origin | None:
    return x.origin if x.origin and x.origin.op == op else None


def _codes_of(w: Tensor) -> _Codes | None:
    if w.ndim != 2 or w.constant is None:
        return None
    if transpose := _origin(w, "Transpose"):  # one that moves no axis gives its input itself
        codes = _codes_of(transpose.inputs[0])
        return codes and codes.transposed()
    origin = _origin(w, "DequantizeLinear")
    if origin is None or not origin.inputs[0].dtype.startswith("float8"):
        return None
    data, scale = origin.inputs[:2]
    if not np.isfinite(w.constant.astype(np.float32)).all():
        raise invalid(f"{data.name} or its scale {scale.name} holds NaN or infinity")
    block, size = list(w.shape), origin.attributes.get("block_size", 0)
    if size and scale.ndim == 2:
        block = [1, 1]
    if block == [1, 1] or scale.size > 1:
        block[origin.attributes.get("axis", 1)] = size or 1
    grid = [-(-whole // part) for whole, part in zip(w.shape, block, strict=True)]
    return _Codes(data.constant, scale.constant.astype(np.float32).reshape(grid), (block[0], block[1]))


def _scaling(block: tuple[int, int], shape: tuple[int, ...]) -> Scaling:
    if block[1] < shape[1] or 1 < block[0] < shape[0]:
        return block
    return "row" if block[0] < shape[0] else "tensor"


def _static_scale(origin: Origin | None) -> float | None:
    scale = origin.inputs[1].constant if origin else None
    return scale.item() if scale is not None and scale.size == 1 and 0 < scale.item() < np.inf else None


def _static_input(x: Tensor) -> tuple[Tensor, Format, float] | None:
    """The input of a layer that quantizes it itself, with the format and the scale."""
    dequantize = _origin(x, "DequantizeLinear")
    if not dequantize or not (scale := _static_scale(dequantize)):
        return None
    codes = dequantize.inputs[0]
    if codes.dtype not in (each.name for each in NATIVE):
        return None
    quantize = _origin(codes, "QuantizeLinear")
    is_plain = (
        quantize and quantize.attributes.get("saturate", 1) and not quantize.attributes.get("precision")
    )
    # Otherwise the layer rounds again, to the codes that the values came from.
    if quantize and is_plain and _static_scale(quantize) == scale and quantize.inputs[0].dtype == x.dtype:
        x = wrap(current().shortcut(x.expr, quantize.inputs[0].expr))
    return x, get_format(codes.dtype), scale


def quantized_layer(x: Tensor, w: Tensor, is_n_by_k: bool) -> tuple[Tensor, Tensor, Prequantized | None]:
    """The operands, and the layer if w comes from FP8 codes. Without a static scale, it is weight-only."""
    if (codes := _codes_of(w)) is None:
        return x, w, None
    codes = codes if is_n_by_k else codes.transposed()
    data, scale = np.ascontiguousarray(codes.data), np.ascontiguousarray(codes.scale)
    weight = QuantizedTensor(data, scale, data.dtype.name, _scaling(codes.block, data.shape))
    own = Tensor(w.dtype, w.shape, w.known)  # layers that share a weight may differ in their inputs' scales
    own.name = w.name
    if static := _static_input(x):
        scheme = Scheme(weight._encoding, Encoding(static[1], "tensor"), is_static=True)
        return static[0], own, Prequantized(scheme, weight, static[2])
    return x, own, Prequantized(Scheme(weight._encoding, None), weight)
