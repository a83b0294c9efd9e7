"""Pooling and antialiased resizing, one axis at a time: each output reads a window of the input."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tvm import relax, tirx
from tvm.relax import op as R

from ....relax.graph import constant_value, dtype_of
from .layers import per_axis
from .reductions import NO_PLACE, exactly, first_place
from .table import Context, Tensor, converts, is_float, sizes

_MOST_UNROLLED = 4  # a GPU would give each of so short a reduction a block of threads
_MOST_SLICES = 16


class _Windows(NamedTuple):
    """Output i reads from `starts[i]` on, `step` apart, at most `width` times, and only before `ends[i]`."""

    axis: int
    starts: Tensor  # a column, as are the ends
    ends: Tensor
    width: Any
    step: int = 1

    def read(self, c: Context, x: Tensor, taps: Tensor, outside: float) -> Tensor:
        """The taps become a new axis, after the windows'."""
        positions = c.op(R.add, self.starts, c.op(R.multiply, taps, self.step))
        clamped = c.clamp_index(positions, sizes(x)[self.axis])
        is_inside = c.op(R.logical_and, c.op(R.equal, positions, clamped), c.op(R.less, positions, self.ends))
        if (known := constant_value(is_inside)) is not None and known.numpy().all():
            return c.take(x, clamped, self.axis)
        is_inside = c.reshape(is_inside, [*sizes(is_inside), *[1] * (x.ty.ndim - self.axis - 1)])
        return c.select(is_inside, c.take(x, clamped, self.axis), outside)

    def pooled(self, c: Context, x: Tensor, outside: float, combine: Callable, reduce: Callable) -> Tensor:
        if isinstance(self.width, int) and self.width <= _MOST_UNROLLED:
            parts = (self.read(c, x, c.cast(tap, "int64"), outside) for tap in range(self.width))
            return c.emit(
                R.squeeze(functools.reduce(functools.partial(c.op, combine), parts), [self.axis + 1])
            )
        return c.emit(reduce(self.read(c, x, c.iota(self.width), outside), [self.axis + 1]))


def _sliding(
    c: Context, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> Iterator[_Windows]:
    """The last axis comes first. Windows end where the padding does."""
    rank = _rank(c)
    settings = (map(c.size, per_axis(each, rank)) for each in (kernel, stride or kernel, padding, dilation))
    for axis, width, apart, pad, step in reversed(
        [*zip(range(x.ty.ndim - rank, x.ty.ndim), *settings, strict=True)]
    ):
        starts = c.op(R.subtract, c.op(R.multiply, c.iota(c.shape[axis], 1), apart), pad)
        ends = c.op(R.minimum, c.op(R.add, starts, width * step), sizes(x)[axis] + pad)
        yield _Windows(axis, starts, ends, width, step)


def _adaptive(c: Context, x: Tensor) -> Iterator[_Windows]:
    for axis in reversed(range(x.ty.ndim - _rank(c), x.ty.ndim)):
        size, count = sizes(x)[axis], c.shape[axis]
        scaled = c.op(R.multiply, c.iota(count, 1), size)
        starts, ends = (
            c.op(R.floor_divide, c.op(R.add, scaled, more), count) for more in (0, size + count - 1)
        )
        is_even = isinstance(size, int) and isinstance(count, int) and size % count == 0
        yield _Windows(
            axis, starts, ends, size // count if is_even else c.size(tirx.min(size // count + 2, size))
        )


def _rank(c: Context) -> int:
    return 3 if "3d" in str(c.node.target) else 2


def _lowest(x: Tensor) -> float:
    return -math.inf if is_float(x) else int(np.iinfo(dtype_of(x)).min)


def _largest(c: Context, x: Tensor, every_axis: Iterator[_Windows]) -> list[Tensor]:
    """The indices come from a graph of their own, which is dropped if nothing reads them."""
    windows, (x,), first = list(every_axis), c.operands(x), x.ty.ndim - _rank(c)

    def maximum(x: Tensor) -> Tensor:
        for each in windows:
            x = each.pooled(c, x, _lowest(x), R.maximum, R.max)
        return x

    values, pooled = exactly(c, x, maximum), sizes(x)[first:]
    places = c.reshape(c.iota(math.prod(pooled)), [*[1] * first, *pooled])
    for each in windows:
        taps = c.iota(each.width)
        x, places = each.read(c, x, taps, _lowest(x)), each.read(c, places, taps, NO_PLACE)
    axes = range(first + 1, x.ty.ndim, 2)
    return [c.cast(values, c.dtype), first_place(c, x, c.emit(R.expand_dims(values, [*axes])), places, axes)]


def _largest_of_slices(
    c: Context, x: Tensor, kernel: list[int], strides: list[int], padding: list[int], dilation: list[int]
) -> Tensor:
    """Unlike gathers, these all fuse into one kernel. TVM's maximum drops a NaN, so that is put back."""
    (x,), axes = c.operands(x), list(range(x.ty.ndim - len(kernel), x.ty.ndim))
    widths = [0, 0] * axes[0] + [each for each in padding for _ in range(2)]
    x, taps = c.emit(R.nn.pad(x, widths, pad_value=-math.inf)) if any(padding) else x, []
    for starts in itertools.product(
        *(range(0, n * step, step) for n, step in zip(kernel, dilation, strict=True))
    ):
        ends = [
            at + (c.shape[axis] - 1) * step + 1 for at, axis, step in zip(starts, axes, strides, strict=True)
        ]
        taps.append(
            c.reshape(c.emit(R.strided_slice(x, axes, starts, ends, strides, assume_inbound=True)), c.shape)
        )
    has_nan = functools.reduce(functools.partial(c.op, R.logical_or), map(c.is_nan, taps))
    return c.cast(
        c.select(has_nan, math.nan, functools.reduce(functools.partial(c.op, R.maximum), taps)), c.dtype
    )


def _average(
    c: Context, x: Tensor, windows: Iterator[_Windows], counts_padding: bool, divisor: Any
) -> Tensor:
    shape, (x,), count = sizes(x), c.operands(x), c.cast(1, "int64")
    for each in windows:
        x = each.pooled(c, x, 0, R.add, R.sum)
        starts, ends = each.starts, each.ends
        if not counts_padding:
            starts, ends = c.op(R.maximum, starts, 0), c.op(R.minimum, ends, shape[each.axis])
        lengths = c.reshape(
            c.op(R.subtract, ends, starts), [sizes(ends)[0], *[1] * (len(shape) - each.axis - 1)]
        )
        count = c.op(R.multiply, count, lengths)
    return c.cast(c.op(R.divide, x, divisor or count), c.dtype)


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    c: Context, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Tensor]:
    """`ceil_mode` only decides the result's shape, here and below."""
    values, places = _largest(c, x, _sliding(c, x, kernel, stride, padding, dilation))
    settings = [
        [*map(c.size, per_axis(each, _rank(c)))] for each in (kernel, stride or kernel, padding, dilation)
    ]
    is_static = all(isinstance(each, int) for each in itertools.chain(*settings))
    if is_static and is_float(x) and not ceil_mode and math.prod(settings[0]) <= _MOST_SLICES:
        values = _largest_of_slices(c, x, *settings)
    return [values, places]


@converts("avg_pool2d", "avg_pool3d")
def avg_pool(
    c: Context,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: Any,
) -> Tensor:
    return _average(c, x, _sliding(c, x, kernel, stride, padding, 1), counts_padding, divisor)


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(c: Context, x: Tensor, size: Any) -> list[Tensor]:
    return _largest(c, x, _adaptive(c, x))


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(c: Context, x: Tensor, size: Any) -> Tensor:
    return _average(c, x, _adaptive(c, x), True, None)


@converts("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
def antialiased(c: Context, x: Tensor, size: Any, align_corners: bool, *scales: float | None) -> Tensor:
    """torch itself gives the weights, as its result for an identity matrix."""
    if not is_float(x) or not all(isinstance(each, int) for each in (*sizes(x)[2:], *c.shape[2:])):
        raise NotImplementedError("it needs floats, and a fixed height and width")
    (x,) = c.operands(x)
    for axis, scale in zip((2, 3), scales, strict=True):
        length, count = sizes(x)[axis], c.shape[axis]
        identity = torch.eye(length, dtype=torch.float64)[None, :, None]
        weights = c.node.target(identity, [1, count], align_corners, None, scale)[0, :, 0].T.numpy()
        width = max(int((weights != 0).sum(1).max()), 1)
        taps = np.argsort(weights == 0, axis=1, kind="stable")[:, :width]
        factors = np.take_along_axis(weights, taps, 1).reshape(count, width, *[1] * (3 - axis))
        terms = c.op(
            R.multiply, c.take(x, relax.const(taps, "int64"), axis), relax.const(factors, dtype_of(x))
        )
        x = c.emit(R.sum(terms, axis + 1))
    return c.cast(x, c.dtype)
