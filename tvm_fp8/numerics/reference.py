"""A slow, obvious quantizer for any block format, with which the kernels must agree."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codec import decode, encode
from .formats import Format
from .scaling import MIN_SCALE, BlockFormat


class Blocks(NamedTuple):
    """A quantized matrix: `value = data * scale * tensor_scale`."""

    codes: NDArray[np.unsignedinteger]  # one for each element, unpacked
    scales: NDArray  # the grid of the blocks, as float32 or as the codes of the scales' format
    tensor_scale: np.float32  # 1 if the block format has none


def quantize(x: NDArray, fmt: Format, block_format: BlockFormat) -> Blocks:
    """`x` is a finite matrix. Every division is made in float32, as in the kernels."""
    x = np.asarray(x, np.float32)
    if not np.isfinite(x).all() or (not fmt.signed and (x < 0).any()):
        raise ValueError("the reference takes finite values, and none below zero in a format with no sign")
    tensor_scale = _tensor_scale(x, fmt, block_format)
    grid = [len(_spans(size, side)) for size, side in zip(x.shape, block_format.shape, strict=True)]
    scales = np.empty(grid, np.float32)
    codes = np.empty(x.shape, fmt.storage)
    for index, block in _blocks(x.shape, block_format):
        scales[index] = _scale(np.abs(x[block]).max(initial=0), fmt, block_format, tensor_scale)
        codes[block] = encode(x[block] / (scales[index] * tensor_scale), fmt)
    scale_format = block_format.scale_format
    return Blocks(codes, encode(scales, scale_format) if scale_format else scales, tensor_scale)


def dequantize(blocks: Blocks, fmt: Format, block_format: BlockFormat) -> NDArray[np.float32]:
    scale_format = block_format.scale_format
    scales = decode(blocks.scales, scale_format) if scale_format else blocks.scales
    values = decode(blocks.codes, fmt)
    for index, block in _blocks(values.shape, block_format):
        values[block] *= scales[index] * blocks.tensor_scale
    return values


def pack(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Two 4-bit codes in each byte, with the even column in the low bits. A 0 fills an odd row."""
    even = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return (even[:, 0::2] | (even[:, 1::2] << 4)).astype(np.uint8)


def _spans(size: int, side: int | None) -> list[slice]:
    return [slice(None)] if side is None else [slice(start, start + side) for start in range(0, size, side)]


def _blocks(
    shape: tuple[int, ...], block_format: BlockFormat
) -> Iterator[tuple[tuple[int, int], tuple[slice, slice]]]:
    """Each block's place among the scales, and its part of the matrix."""
    for row, down in enumerate(_spans(shape[0], block_format.shape[0])):
        for column, across in enumerate(_spans(shape[1], block_format.shape[1])):
            yield (row, column), (down, across)


def _tensor_scale(x: NDArray[np.float32], fmt: Format, block_format: BlockFormat) -> np.float32:
    """Gives the largest block the largest scale.

    It is computed as an inverse, so that a file that stores the inverse loses nothing.
    """
    if not block_format.has_tensor_scale:
        return np.float32(1)
    reach = fmt.max * (block_format.scale_format.max if block_format.scale_format else 1)
    with np.errstate(divide="ignore", over="ignore"):
        return np.maximum(1 / (np.float32(reach) / np.abs(x).max(initial=0)), np.float32(MIN_SCALE))


def _scale(largest: np.float32, fmt: Format, block_format: BlockFormat, tensor_scale: np.float32) -> float:
    carries = block_format.scale_rounding == "exponent of two bits" and math.frexp(largest)[0] >= 0.875
    if not block_format.scale_rounding.startswith("exponent"):
        wanted = float(largest / np.float32(fmt.max) / tensor_scale)
    else:
        wanted = 2.0 ** (_exponent(float(largest / tensor_scale)) + carries - _exponent(fmt.max))
    if (scale_format := block_format.scale_format) is None:
        wanted, is_power = max(wanted, MIN_SCALE), block_format.scale_rounding == "up to a power of two"
        return 2.0 ** math.ceil(math.log2(wanted)) if is_power else wanted
    code = encode(max(wanted, scale_format.min_subnormal), scale_format)  # a scale is never zero
    if block_format.scale_rounding == "up" and decode(code, scale_format) < min(wanted, scale_format.max):
        code = code + 1
    return float(decode(code, scale_format))


def _exponent(value: float) -> float:
    """floor(log2(value))."""
    return math.frexp(value)[1] - 1 if value else -math.inf
