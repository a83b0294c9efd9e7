"""Softmax and the normalizations."""

from collections.abc import Callable, Sequence
from typing import Literal

from tvm.relax import op as R

from ..builder import are_equal, is_same, require, simplify
from ..table import converter
from ..tensors import Tensor, arange, constant, emit, equal, full, power, where
from .elementwise import absolute, exp, log1p, sqrt
from .indexing import pad_axis
from .reductions import largest, mean, place_of, total
from .shapes import flattened

# Statistics are in float32, or in float64 for that dtype.
StashType = Literal[1]


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int, opset: int) -> Tensor:
        """Before opset 13, all the axes from this one on count as one."""
        axis = x.axis(axis)
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        return function(flattened(x, axis), 1).reshape(x.shape)

    return convert


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term is 1, and is left out of the sum so that it does not absorb the others."""
    shifted = x - x.reduce("max", [axis])
    is_top = equal(shifted, 0)
    ties = total(is_top.astype(x.dtype), [axis]) - 1
    return shifted - log1p(total(where(is_top, 0, exp(shifted)), [axis]) + ties)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = arange(x.shape[axis]).along(axis, x.ndim)
    return equal(places, place_of(x, largest(x, [axis]), axis)).astype(x.dtype)


converter("Softmax", widens=True)(_along_axis(lambda x, axis: emit(R.nn.softmax(x.expr, axis))))
converter("LogSoftmax", widens=True)(_along_axis(_log_softmax))
converter("Hardmax", widens=True)(_along_axis(_hardmax))


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the standardized tensor, the mean and the standard deviation."""
    centre = mean(x, axes)
    centred = x - centre
    deviation = sqrt(mean(centred * centred, axes) + epsilon)
    return centred / deviation, centre, deviation


def _is_plain(x: Tensor, axis: int, *weights: Tensor) -> bool:
    """Whether Relax's own operator fits, which our kernels take in."""
    fits = all(
        each.ndim == 1 and is_same(each.shape[0], x.shape[-1]) and each.dtype == x.dtype for each in weights
    )
    return fits and axis == x.ndim - 1 and x.dtype in ("float16", "float32")


@converter("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: StashType
) -> tuple[Tensor, Tensor, Tensor]:
    axis, bias = x.axis(axis), bias or full(scale.shape, 0, x.dtype)
    normal, centre, deviation = _standardized(x.widened(), range(axis, x.ndim), epsilon)
    if _is_plain(x, axis, scale, bias):
        y = emit(R.nn.layer_norm(x.expr, scale.expr, bias.expr, [axis], epsilon))
    else:
        y = (normal * scale.widened() + bias.widened()).astype(x.dtype).fit(x.shape)
    return y, centre.astype("float32"), (constant(1, deviation.dtype) / deviation).astype("float32")


@converter("RMSNormalization")
def _rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: StashType) -> Tensor:
    if _is_plain(x, axis := x.axis(axis), scale):
        return emit(R.nn.rms_norm(x.expr, scale.expr, [axis], epsilon))
    wide = x.widened()
    normal = wide / sqrt(mean(wide * wide, range(axis, x.ndim)) + epsilon)
    return (normal * scale.astype(wide.dtype)).astype(scale.dtype).fit(x.shape)


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    require(x.ndim >= 2, "an axis of channels")
    return [each.fit([x.shape[1]], "its channels").astype(x.dtype).along(1, x.ndim) for each in vectors]


@converter("BatchNormalization", widens=True, limits="It does not train.")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
    is_test: Literal[1] = 1,
    outputs: int,
) -> Tensor:
    """The momentum acts only in training, which older opsets ask for by more outputs."""
    require(outputs == 1, "one output, as in inference")
    scale, bias, centre, variance = _by_channel(x, scale, bias, centre, variance)
    return (x - centre) * (scale / sqrt(variance + epsilon)) + bias


@converter("InstanceNormalization", widens=True)
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    scale, bias = _by_channel(x, scale, bias)
    return _standardized(x, range(2, x.ndim), epsilon)[0] * scale + bias


@converter("GroupNormalization", widens=True)
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: StashType = 1,
    opset: int,
) -> Tensor:
    require(
        x.ndim >= 2 and num_groups > 0 and are_equal(x.shape[1] % num_groups, 0), "whole groups of channels"
    )
    groups = x.reshape([x.shape[0], num_groups, simplify(x.shape[1] // num_groups), *x.shape[2:]])
    normal = _standardized(groups, range(2, groups.ndim), epsilon)[0]
    normal = normal.reshape(x.shape) if opset >= 21 else normal  # before, a group has one scale
    scale, bias = _by_channel(normal, scale, bias)
    return (normal * scale + bias).reshape(x.shape)


@converter("LpNormalization", widens=True)
def _lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    norm = total(absolute(x), [x.axis(axis)]) if p == 1 else sqrt(total(x * x, [x.axis(axis)]))
    return where(equal(norm, 0), 0, x / norm)


@converter("LRN", widens=True)
def _lrn(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    require(x.ndim >= 2 and size > 0, "an axis of channels, and a size of 1 or more")
    squares = pad_axis(x * x, 1, (size - 1) // 2, size // 2, constant(0, x.dtype))
    windows = squares.take(arange(x.shape[1]).along(0, 2) + arange(size), 1)
    return x / power(windows.reduce("sum", [2], False) * (alpha / size) + bias, beta)
