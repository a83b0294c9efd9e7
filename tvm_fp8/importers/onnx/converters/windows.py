"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from tvm.relax import op as R

from ..builder import Size, are_equal, is_same, larger, prim, require, simplify, smaller, unsupported
from ..table import converter
from ..tensors import Tensor, constant, describe, emit, equal, full, is_static, power, where
from .elementwise import absolute, is_nan
from .indexing import checked, pad_axis, scatter
from .reductions import largest, mean, total
from .shapes import lengths_in

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None

_RANKS = "It has 1 to 3 spatial axes."


class _Window(NamedTuple):
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[Size]  # before each axis, then after each

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]


def _window(x: Tensor, kernel: Sequence[Size], strides: Ints, dilations: Ints, pads: Ints) -> _Window:
    rank = x.ndim - 2
    if not 1 <= rank <= 3 or not is_static(kernel):
        raise unsupported("it must have 1 to 3 spatial axes, and a kernel of fixed size")
    window = _Window(
        list(kernel), strides or [1] * rank, dilations or [1] * rank, list(pads or [0] * 2 * rank)
    )
    require(
        all(len(each) == rank and min(each) > 0 for each in window[:3]),
        "a positive kernel, stride and dilation for each axis",
    )
    require(len(window.pads) == 2 * rank and min(window.pads) >= 0, "two pads for each axis, none negative")
    return window


def _halves(amounts: Sequence[Size], is_upper: bool) -> list[Size]:
    lesser = [simplify(amount // 2) for amount in amounts]
    greater = [simplify(amount - half) for amount, half in zip(amounts, lesser, strict=True)]
    return lesser + greater if is_upper else greater + lesser


def _padded(x: Tensor, window: _Window, auto_pad: AutoPad) -> _Window:
    require(auto_pad == "NOTSET" or not any(window.pads), "either auto_pad or pads")
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.extents, strict=True)
    amounts = [larger(extent - 1 - (size - 1) % stride, 0) for size, stride, extent in axes]
    return window._replace(pads=_halves(amounts, auto_pad == "SAME_UPPER"))


def _slide(op: str, x: Tensor, window: _Window, fill: float, *operands: object, **options: object) -> Tensor:
    """Calls Relax's operator for this rank, which takes only fixed pads."""
    rank, pads = len(window.kernel), window.pads
    for axis, extent in enumerate(window.extents):
        room = x.shape[2 + axis] + pads[axis] + pads[rank + axis]
        require(prim(room) >= extent, f"{describe(x.shape)} to be no smaller than its kernel")
    if not is_static(pads):
        x, pads = _pad(x, pads, fill), [0] * 2 * rank
    function = getattr(R.nn, op.format(rank))
    return emit(
        function(
            x.expr, *operands, strides=window.strides, padding=pads, dilation=window.dilations, **options
        )
    )


def _pad(x: Tensor, pads: Sequence[Size], fill: float) -> Tensor:
    for axis in range(rank := x.ndim - 2):
        x = pad_axis(x, 2 + axis, pads[axis], pads[rank + axis], constant(fill, x.dtype))
    return x


def _sum_dtype(x: Tensor) -> str:
    return "float32" if x.dtype in ("float16", "bfloat16") else x.dtype


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y + bias.fit([y.shape[1]], "its bias and its channels").widened().along(1, y.ndim) if bias else y


def _check_weight(x: Tensor, w: Tensor, group: int, kernel_shape: Ints) -> None:
    if not is_static(w.shape):
        raise unsupported("its weight must have a fixed shape")
    require(
        w.ndim == x.ndim and group > 0 and w.shape[0] % group == 0,
        "a weight of its input's rank, in whole groups",
    )
    require(kernel_shape in (None, w.shape[2:]), "the kernel_shape of its weight")


@converter("Conv", limits=_RANKS)
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    _check_weight(x, w, group, kernel_shape)
    window = _padded(x, _window(x, w.shape[2:], strides, dilations, pads), auto_pad)
    x = x.fit([x.shape[0], w.shape[1] * group, *x.shape[2:]], "its input and its weight")
    y = _slide("conv{}d", x, window, 0, w.expr, groups=group, out_dtype=_sum_dtype(x))
    return _with_bias(y, bias).astype(x.dtype)


@converter("ConvTranspose", widens=True, limits=_RANKS)
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    _check_weight(x, w, group, kernel_shape)
    window, rank = _window(x, w.shape[2:], strides, dilations, pads), x.ndim - 2
    require(auto_pad == "NOTSET" or not any(window.pads), "either auto_pad or pads")
    x = x.fit([x.shape[0], w.shape[0], *x.shape[2:]], "its input and its weight")
    function = getattr(R.nn, f"conv{rank}d_transpose")
    y = emit(function(x.expr, w.expr, window.strides, dilation=window.dilations, groups=group))
    extra, crops = output_padding or [0] * rank, window.pads
    require(
        len(extra) == rank == len(output_shape or extra),
        "an output_padding and an output_shape for each spatial axis",
    )
    if output_shape or auto_pad.startswith("SAME"):
        sizes = output_shape or [
            size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)
        ]
        excess = [simplify(y.shape[2 + axis] + extra[axis] - sizes[axis]) for axis in range(rank)]
        crops = _halves([larger(each, 0) for each in excess], auto_pad == "SAME_UPPER")
        extra = [more - smaller(each, 0) for more, each in zip(extra, excess, strict=True)]
    y = _pad(_pad(y, [0] * rank + extra, 0), [-each for each in crops], 0)
    return _with_bias(y, bias)


def _overhang(x: Tensor, window: _Window, ceil_mode: bool) -> list[Size]:
    """What the last window needs beyond the pads, if sizes round up. No window starts past the input."""
    rank, amounts = len(window.kernel), []
    for axis, (stride, extent) in enumerate(zip(window.strides, window.extents, strict=True)):
        end = x.shape[2 + axis] + window.pads[axis]
        room = end + window.pads[rank + axis]
        start = smaller((room - extent + stride - 1) // stride, (end - 1) // stride) * stride
        amounts.append(larger(start + extent - room, 0) if ceil_mode and stride > 1 else 0)
    return [0] * rank + amounts


def _extended(window: _Window, overhang: Sequence[Size]) -> _Window:
    return window._replace(pads=[simplify(a + b) for a, b in zip(window.pads, overhang, strict=True)])


def _window_means(x: Tensor, window: _Window) -> Tensor:
    return _slide("avg_pool{}d", x, window, 0, window.kernel, count_include_pad=True)


def _window_maxima(x: Tensor, window: _Window, least: float) -> Tensor:
    return _slide("max_pool{}d", x, window, least, window.kernel)


@converter("MaxPool", widens=True, limits=f"{_RANKS} It gives no indices, and skips NaN.")
def _max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: bool = False,
    storage_order: bool = False,
) -> Tensor:
    """The storage order is only that of the indices."""
    window = _padded(x, _window(x, kernel_shape, strides, dilations, pads), auto_pad)
    window = _extended(window, _overhang(x, window, ceil_mode and auto_pad == "NOTSET"))
    if not x.is_float:
        return _window_maxima(x, window, np.iinfo(x.dtype).min)
    # ONNX's evaluator skips NaN. TVM may start anew after one, and starts from the least finite number.
    kind = _window_maxima(where(is_nan(x), 0, (x > -np.inf).astype("int8") + 1), window, 0)
    maxima = _window_maxima(where(is_nan(x), -np.inf, x), window, -np.inf)
    return where(equal(kind, 2), maxima, where(equal(kind, 1), constant(-np.inf, x.dtype), np.nan))


@converter("AveragePool", widens=True, limits=f"{_RANKS} If it counts the pads, no window ends past them.")
def _average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    window = _padded(x, _window(x, kernel_shape, strides, dilations, pads), auto_pad)
    overhang = _overhang(x, window, ceil_mode and auto_pad == "NOTSET")
    extended = _extended(window, overhang)
    if count_include_pad:
        for amount in overhang:  # ONNX's reference would count that part of a window, and PyTorch would not
            if (fits := are_equal(amount, 0)) is False:
                raise unsupported(
                    "count_include_pad is ambiguous where ceil_mode takes a window past the pads"
                )
            require(fits, "windows that end within its pads")
        return _window_means(x, window)
    if all(is_same(each, 0) for each in extended.pads):
        return _window_means(x, extended)
    return _window_means(x, extended) / _window_means(full([1, 1, *x.shape[2:]], 1, x.dtype), extended)


@converter("LpPool", 2, widens=True, limits=_RANKS)
def _lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: list[int],
    p: int,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: bool = False,
) -> Tensor:
    require(p > 0, "a positive p")
    window = _padded(x, _window(x, kernel_shape, strides, dilations, pads), auto_pad)
    window = _extended(window, _overhang(x, window, ceil_mode and auto_pad == "NOTSET"))
    return power(_window_means(power(absolute(x), p), window) * math.prod(kernel_shape), 1 / p)


converter("GlobalAveragePool", widens=True)(lambda x: mean(x, range(2, x.ndim)))
converter("GlobalMaxPool", widens=True)(lambda x: largest(x, range(2, x.ndim)))


@converter("GlobalLpPool", widens=True)
def _global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    require(p > 0, "a positive p")
    return power(total(power(absolute(x), p), range(2, x.ndim)), 1 / p)


@converter("MaxUnpool", widens=True, limits="The output's shape is a constant, or comes from shapes.")
def _max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: list[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    require(
        x.ndim - 2 == rank == len(strides) == len(pads) / 2,
        "a kernel, a stride and two pads for each spatial axis",
    )
    sizes = (
        lengths_in(shape, "output_shape")
        if shape
        else x.shape[:2]
        + [
            simplify((size - 1) * strides[axis] + kernel_shape[axis] - pads[axis] - pads[rank + axis])
            for axis, size in enumerate(x.shape[2:])
        ]
    )
    for size in sizes:
        require(prim(size) >= 0, "sizes that are not negative")
    count = simplify(math.prod(sizes))
    return scatter(full([count], 0, x.dtype), checked(indices, count, wraps=False), x).reshape(sizes)
