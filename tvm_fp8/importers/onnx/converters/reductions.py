"""Reductions, scans and sorting."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm.relax import op as R

from ..builder import current, is_same, prim, require
from ..table import converter
from ..tensors import (
    Tensor,
    arange,
    constant,
    describe,
    emit,
    equal,
    full,
    numbers_in,
    of_size,
    where,
)
from .elementwise import absolute, exp, is_nan, log, sqrt
from .shapes import axes_in, lengths_in

_Reduce = Callable[[Tensor, Sequence[int]], Tensor]


def _of_nothing(x: Tensor, axes: Sequence[int], value: object) -> Tensor | None:
    is_empty = any(is_same(x.shape[axis], 0) for axis in axes)
    return (
        full([1 if axis in axes else n for axis, n in enumerate(x.shape)], value, x.dtype)
        if is_empty
        else None
    )


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _of_nothing(x, axes, 0) or x.reduce("sum", axes)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.is_float:
        return _of_nothing(x, axes, np.nan) or x.reduce("mean", axes)
    count = math.prod(x.shape[axis] for axis in axes)
    require(prim(count) >= 1, "elements to take the mean of")
    return (total(x.astype("int64"), axes) / of_size(count)).astype(x.dtype)


def largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype == "bool":
        return largest(x.astype("int32"), axes) > 0
    if not x.is_float:
        return _of_nothing(x, axes, np.iinfo(x.dtype).min) or x.reduce("max", axes)
    if empty := _of_nothing(x, axes, -np.inf):
        return empty
    # TVM starts from the least finite number, and may pass over NaN.
    kind = where(is_nan(x), 2, (x > -np.inf).astype("int32")).reduce("max", axes)
    return where(
        equal(kind, 1), x.reduce("max", axes), where(equal(kind, 0), constant(-np.inf, x.dtype), np.nan)
    )


def _least(x: Tensor, axes: Sequence[int]) -> Tensor:
    return -largest(-x, axes) if x.is_float else ~largest(~x, axes)


def _in_floats(reduce: _Reduce) -> _Reduce:
    return lambda x, axes: reduce(x if x.is_float else x.astype("float64"), axes).astype(x.dtype)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = largest(x, axes)
    top = where(absolute(top) < np.inf, top, 0)
    return log(total(exp(x - top), axes)) + top


def _reduction(reduce: _Reduce) -> Callable[..., Tensor]:
    def convert(
        x: Tensor,
        given: Tensor | None = None,
        *,
        keepdims: bool,
        axes: list[int] | None = None,
        noop_with_empty_axes: bool = False,
    ) -> Tensor:
        over = axes_in(given, axes, x.ndim) or ([] if noop_with_empty_axes else list(range(x.ndim)))
        result = reduce(x, over)
        return result.reshape([n for axis, n in enumerate(result.shape) if keepdims or axis not in over])

    return convert


_REDUCTIONS: dict[str, _Reduce] = {
    "Sum": total,
    "Mean": mean,
    "Max": largest,
    "Min": _least,
    "Prod": lambda x, axes: _of_nothing(x, axes, 1) or x.reduce("prod", axes),
    "L1": lambda x, axes: total(absolute(x), axes),
    "L2": _in_floats(lambda x, axes: sqrt(total(x * x, axes))),
    "SumSquare": lambda x, axes: total(x * x, axes),
    "LogSum": _in_floats(lambda x, axes: log(total(x, axes))),
    "LogSumExp": _in_floats(_log_sum_exp),
}
for _name, _reduce in _REDUCTIONS.items():
    converter(f"Reduce{_name}", widens=True, limits="The axes are constants.")(_reduction(_reduce))


def place_of(x: Tensor, extreme: Tensor, axis: int, is_last: bool = False) -> Tensor:
    """The first or the last index at which x has that value. NaN is the extreme wherever there is one."""
    if current().is_given_by_inputs(x.shape[axis]):
        require(prim(x.shape[axis]) >= 1, "an axis that is not empty")
    is_found = (equal(x, extreme) | is_nan(x)) if x.is_float else equal(x, extreme)
    places = arange(x.shape[axis]).along(axis, x.ndim)
    if is_last:
        return where(is_found, places, 0).reduce("max", [axis])
    return where(is_found, places, of_size(x.shape[axis])).reduce("min", [axis])


def _arg(reduce: _Reduce) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int, keepdims: bool, select_last_index: bool = False) -> Tensor:
        axis = x.axis(axis)
        places = place_of(x, reduce(x, [axis]), axis, select_last_index)
        return places.reshape([n for own, n in enumerate(places.shape) if keepdims or own != axis])

    return convert


converter("ArgMax", widens=True)(_arg(largest))
converter("ArgMin", widens=True)(_arg(_least))


def _scan(op: Callable) -> Callable[..., Tensor]:
    def convert(x: Tensor, along: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
        require(is_same(along.size, 1), "one axis")
        axis = x.axis(numbers_in(along, "axis")[0])
        size = x.shape[axis]
        backwards = of_size(size - 1) - arange(size)
        x = x.take(backwards, axis) if reverse else x
        x = emit(op(x.expr, axis, x.dtype, bool(exclusive)))
        return x.take(backwards, axis) if reverse else x

    return convert


converter("CumSum", widens=True, limits="The axis is a constant.")(_scan(R.cumsum))
converter("CumProd", widens=True, limits="The axis is a constant.")(_scan(R.cumprod))


@converter("TopK", widens=True, limits="K is a constant, or comes from shapes.")
def _top_k(
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int,
    k: int = 0,
    largest: bool = True,
    sorted: bool = True,
) -> tuple[Tensor, Tensor]:
    """The result is always sorted, which `sorted=0` allows too."""
    axis, count = x.axis(axis), lengths_in(given, "K")[0] if given else k
    for condition in (prim(count) >= 0, prim(count) <= x.shape[axis]):
        require(condition, f"a K of at most {describe([x.shape[axis]])}")
    # TVM sorts no narrower or unsigned integers.
    keys = x if x.is_float else (x ^ 2**63 if x.dtype == "uint64" else x).astype("int64")
    order = emit(R.argsort(keys.expr, axis, bool(largest), "int64")).narrow(axis, 0, count)
    return emit(R.gather_elements(x.expr, order.expr, axis)), order
