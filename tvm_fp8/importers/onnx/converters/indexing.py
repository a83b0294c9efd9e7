"""Slices, padding, gathers and scatters. No index reaches memory unchecked."""

import math
from collections.abc import Sequence
from typing import Literal

from tvm import relax, tirx
from tvm.relax import op as R

from ....relax import graph
from ..builder import Size, current, is_same, larger, prim, proves, require, simplify, smaller, unsupported
from ..table import converter
from ..tensors import (
    Tensor,
    arange,
    axis_of,
    check,
    concat,
    constant,
    describe,
    emit,
    emit_all,
    equal,
    full,
    maximum,
    minimum,
    numbers_in,
    of_size,
    of_sizes,
    replaced,
    sizes_in,
    where,
    wrap,
)
from .shapes import any_in_row, axes_in, chosen_axes, count_of, lengths_in

Reduction = Literal["none", "add", "mul", "max", "min"]

_NO_MEAN = "The reduction is not `mean`."


def clamped(indices: Tensor, size: Size) -> Tensor:
    return minimum(maximum(indices, 0), of_size(size - 1))


def checked(indices: Tensor, size: Size, wraps: bool = True) -> Tensor:
    """Counts indices from the start, in int64. One out of range is an error, and reads no stray memory."""
    indices, limit = indices.astype("int64"), of_size(size)
    if not is_same(indices.size, 0) and current().is_given_by_inputs(size):
        require(prim(size) >= 1, "an axis that is not empty")
    indices = where(indices < 0, indices + limit, indices) if wraps else indices
    check(
        (indices >= 0) & (indices < limit),
        f"indices within an axis of size {describe([size])[1:-1]}",
        "IndexError",
    )
    return clamped(indices, size)


@converter("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    builder, axis = current(), x.axis(axis)
    size = x.shape[axis]
    if x.constant is not None and indices.known is None and any(map(indices.expr.same_as, builder.inputs)):
        builder.rows[indices.expr] = min(size, builder.rows.get(indices.expr, size))  # checked on the host
        return x.take(indices, axis)
    indices = checked(indices, size)
    if x.known is None and indices.known is not None and not indices.ndim:
        return x.narrow(axis, sizes_in(indices)[0], 1).reshape(replaced(x.shape, axis))
    return x.take(indices, axis)


def _flat(x: Tensor) -> Tensor:
    return x.reshape([x.size])


def _offsets(shape: Sequence[Size], indices: Sequence[Tensor]) -> Tensor:
    """Where the elements with these indices lie in a tensor of this shape."""
    offsets = indices[0]
    for size, index in zip(shape[1:], indices[1:], strict=True):
        offsets = offsets * of_size(size) + index
    return offsets


def _element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    require(indices.ndim == x.ndim, "indices of its input's rank")
    each_axis = [arange(size).along(own, x.ndim) for own, size in enumerate(indices.shape)]
    for own in set(range(x.ndim)) - {axis}:
        requirement = f"indices of {describe(indices.shape)} to be no larger than {describe(x.shape)}"
        require(prim(indices.shape[own]) <= x.shape[own], requirement)
    each_axis[axis] = checked(indices, x.shape[axis])
    return _offsets(x.shape, each_axis)


def _rows_and_offsets(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """Merges the indexed axes of x into one, and gives that with the indices into it."""
    if not indices.ndim or not isinstance(depth := indices.shape[-1], int):
        raise unsupported("the last size of its indices must be fixed")
    require(
        0 <= batch_dims < indices.ndim and 1 <= depth <= x.ndim - batch_dims,
        "1 index or more, and no more than axes",
    )
    indices = indices.fit([*x.shape[:batch_dims], *indices.shape[batch_dims:]])
    each_axis = [arange(x.shape[axis]).along(axis, indices.ndim - 1) for axis in range(batch_dims)]
    for index in range(depth):
        column = indices.narrow(indices.ndim - 1, index, 1).reshape(indices.shape[:-1])
        each_axis.append(checked(column, x.shape[batch_dims + index]))
    indexed, rest = x.shape[: len(each_axis)], x.shape[len(each_axis) :]
    return x.reshape([simplify(math.prod(indexed)), *rest]), _offsets(indexed, each_axis)


@converter("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return _flat(x).take(_element_offsets(x, indices, x.axis(axis)), 0)


@converter("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, offsets = _rows_and_offsets(x, indices, batch_dims)
    return rows.take(offsets, 0)


def scatter(rows: Tensor, offsets: Tensor, updates: Tensor, reduction: Reduction = "none") -> Tensor:
    """The offsets lie within the first axis."""
    updates = updates.fit([*offsets.shape, *rows.shape[1:]], "its updates and its indices")
    if is_same(offsets.size, 0):
        return rows
    if rows.dtype == "bool":
        return scatter(rows.astype("int32"), offsets, updates.astype("int32"), reduction) > 0
    operands = rows, offsets.reshape([offsets.size, 1]), updates.reshape([offsets.size, *rows.shape[1:]])
    return emit(
        R.scatter_nd(*(each.expr for each in operands), "update" if reduction == "none" else reduction)
    )


@converter("Scatter", widens=True)
@converter("ScatterElements", widens=True, limits=_NO_MEAN)
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return scatter(_flat(x), _element_offsets(x, indices, x.axis(axis)), updates, reduction).reshape(x.shape)


@converter("ScatterND", widens=True, limits=_NO_MEAN)
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return scatter(*_rows_and_offsets(x, indices), updates, reduction).reshape(x.shape)


@converter("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, opset: int) -> Tensor:
    axis, depth = axis_of(axis, indices.ndim + 1), depth.astype("int64").reshape([])
    check(depth >= 1, "a depth of 1 or more")
    classes = arange(sizes_in(maximum(depth, 1))[0]).along(axis, indices.ndim + 1)
    indices = indices.astype("int64").reshape([*indices.shape[:axis], 1, *indices.shape[axis:]])
    indices = where(indices < 0, indices + depth, indices) if opset >= 11 else indices
    values = values.fit([2], "its values and a pair")
    return where(equal(indices, classes), values.narrow(0, 1, 1), values.narrow(0, 0, 1))


def _end_of_slice(index: Size, size: Size, least: int, most: Size) -> Size:
    """Counts an end of a slice from the start, and holds it within the axis."""
    if isinstance(index, int):
        if abs(index) >= 2**31 - 1 and (not isinstance(size, int) or size < abs(index)):  # it means "all"
            return most if index > 0 else least
        return larger(smaller(index + size if index < 0 else index, most), least)
    if proves(index >= 0) and not proves(index > size) and current().is_given_by_inputs(index + size):
        # To cut a table of positions to the length, say. The result's size stays plain if that must fit.
        require(index <= size, f"{describe([index])} to lie within an axis of {describe([size])}")
        return smaller(index, most) if least else index
    return larger(smaller(tirx.Select(index < 0, index + size, index), most), least)


def _slice_at_run_time(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor, steps: Tensor) -> Tensor:
    is_named, sizes = chosen_axes(axes, x.ndim), of_sizes(x.shape)
    is_cut = any_in_row(is_named)
    start, end, step = (
        where(is_cut, where(is_named, each.astype("int64"), 0).reduce("sum", [1], False), otherwise)
        for each, otherwise in ((starts, 0), (ends, sizes), (steps, 1))
    )
    check(~equal(step, 0), "steps other than 0")
    longest = sizes + 1  # a longer step takes the same elements, and might overflow
    step = where(equal(step, 0), 1, minimum(maximum(step, -longest), longest))
    backwards = (step < 0).astype("int64")
    start = minimum(maximum(where(start < 0, start + sizes, start), 0), sizes - backwards)
    end = minimum(maximum(where(end < 0, end + sizes, end), -backwards), sizes - backwards)
    counts = maximum((end - start + step - 1 + backwards * 2) / step, 0)
    cut = range(x.ndim) if axes.constant is None else axes_in(axes, None, x.ndim) or ()
    for axis, count in enumerate(sizes_in(counts)):
        if axis in cut:
            x = x.take(arange(count) * step.narrow(0, axis, 1) + start.narrow(0, axis, 1), axis)
    return x


@converter("Slice")
def _slice(
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    along: Tensor | None = None,
    steps: Tensor | None = None,
    *,
    starts: list[int] | None = None,
    ends: list[int] | None = None,
    axes: list[int] | None = None,
) -> Tensor:
    first, last = first or of_sizes(starts or ()), last or of_sizes(ends or ())
    count = count_of(first)
    along, steps = along or of_sizes(axes or range(count)), steps or of_sizes([1] * count)
    require(
        all(count_of(each) == count for each in (last, along, steps)),
        "as many starts as ends, axes and steps",
    )
    if first.known is None or last.known is None or along.constant is None or steps.constant is None:
        return _slice_at_run_time(x, first, last, along, steps)
    cuts = axes_in(along, None, x.ndim) or (), sizes_in(first), sizes_in(last), numbers_in(steps, "steps")
    for axis, start, end, step in zip(*cuts, strict=True):
        require(step != 0, "steps other than 0")
        size, backwards, step = x.shape[axis], int(step < 0), max(min(step, 2**31), -(2**31))
        start = _end_of_slice(start, size, 0, size - backwards)
        end = _end_of_slice(end, size, -backwards, size - backwards)
        start = smaller(start, size - 1) if backwards else start
        length = larger(((start - end if backwards else end - start) + abs(step) - 1) // abs(step), 0)
        x = (
            x.narrow(axis, start, length)
            if step == 1
            else x.take(arange(length) * step + of_size(start), axis)
        )
    return x


def pad_axis(x: Tensor, axis: int, before: Size, after: Size, fill: Tensor | str) -> Tensor:
    """`fill` is a scalar, or the mode. A negative amount crops, after a scalar is added or before a mode."""
    cropped, before, after = (
        (larger(-prim(before), 0), larger(-prim(after), 0)),
        larger(before, 0),
        larger(after, 0),
    )
    if isinstance(fill, Tensor):
        sides = [fill.broadcast_to(replaced(x.shape, axis, amount)) for amount in (before, after)]
        x, before, after = concat([sides[0], x, sides[1]], axis), 0, 0
    size = simplify(x.shape[axis] - sum(cropped))
    require(prim(size) >= 0, f"to crop no more than its axis of {describe([x.shape[axis]])}")
    x = x.narrow(axis, cropped[0], size)
    if is_same(before, 0) and is_same(after, 0):
        return x
    require(prim(size) >= 1, "something to pad with")
    places = arange(size + before + after) - of_size(before)
    if fill != "edge":
        period = of_size(size if fill == "wrap" else larger(2 * size - 2, 1))
        places = (places % period + period) % period
        places = minimum(places, period - places) if fill == "reflect" else places
    return x.take(clamped(places, size), axis)


@converter("Pad", 2, limits="The pads are constants, or come from shapes. The axes are constants.")
def _pad(
    x: Tensor,
    given: Tensor | None = None,
    fill: Tensor | None = None,
    along: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
    pads: list[int] | None = None,
    value: float = 0,
) -> Tensor:
    amounts = lengths_in(given, "pads") if given else pads or []
    axes = axes_in(along, range(x.ndim), x.ndim) or []
    require(len(amounts) == 2 * len(axes), "two pads for each axis")
    fill = fill if fill and not is_same(fill.size, 0) else constant(value, x.dtype)
    require(is_same(fill.size, 1), "a value of one element")
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        x = pad_axis(x, axis, before, after, fill.reshape([]) if mode == "constant" else mode)
    return x


def _places_of(mask: Tensor) -> Tensor:
    """The indices at which a vector is true."""
    size, ones = mask.shape[0], mask.astype("int64")
    if mask.constant is not None:
        return constant(mask.constant.nonzero()[0], "int64")
    (count,) = sizes_in(ones.reduce("sum", [0]))
    slots = where(mask, emit(R.cumsum(ones.expr, 0)) - 1, of_size(size))  # the others go to a spare slot
    return scatter(full([size + 1], 0, "int64"), slots, arange(size)).narrow(0, 0, count)


@converter("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    places = _places_of(_flat(x).astype("bool"))
    if not x.ndim:
        return full([0, places.shape[0]], 0, "int64")
    strides = of_sizes([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)])
    return places / strides.along(0, 2) % of_sizes(x.shape).along(0, 2)


@converter("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require(condition.ndim == 1, "a condition of one axis")
    x, axis = (_flat(x), 0) if axis is None else (x, x.axis(axis))
    return x.take(checked(_places_of(condition), x.shape[axis]), axis)


@converter("Unique", widens=True, limits="It runs on the CPU only.")
def _unique(x: Tensor, *, sorted: bool, axis: int | None = None) -> tuple[Tensor, ...]:
    x, axis = (_flat(x), 0) if axis is None else (x, x.axis(axis))
    count = current().new_size()
    shapes = replaced(x.shape, axis, count), [count], [x.shape[axis]], [count]
    results = emit_all(R.unique(x.expr, bool(sorted), True, True, True, axis))
    return tuple(
        wrap(current().match(each, relax.TensorType(shape, graph.dtype_of(each))))
        for each, shape in zip(results, shapes, strict=True)
    )
