"""Operators that move values by a rule that depends only on sizes."""

import itertools
import math
from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from tvm import ir, tirx
from tvm.relax import op as R

from .table import Context, Tensor, axis_of, converts, is_empty, is_known, sizes


def _position(c: Context, index: Any, size: Any) -> Any:
    """A negative index counts from the end."""
    index = c.size(index)
    if isinstance(index, int):
        return index if index >= 0 else c.size(tirx.max(tirx.const(index, "int64") + size, 0))
    return tirx.Select(index < 0, tirx.max(index + size, 0), index)


@converts("alias", "clone", "detach", "lift_fresh_copy")
def same(c: Context, x: Tensor) -> Tensor:
    return x


@converts("view", "_unsafe_view")
def view(c: Context, x: Tensor, size: Any) -> Tensor:
    return c.reshape(x, c.shape)


@converts("unsqueeze")
def unsqueeze(c: Context, x: Tensor, dim: int) -> Tensor:
    return c.emit(R.expand_dims(x, dim))


@converts("squeeze.dims")
def squeeze(c: Context, x: Tensor, dims: list[int]) -> Tensor:
    axes = [axis_of(x, dim) for dim in dims if x.ty.ndim and is_known(sizes(x)[dim], 1)]
    return c.emit(R.squeeze(x, axes)) if axes else x


@converts("permute")
def permute(c: Context, x: Tensor, dims: list[int]) -> Tensor:
    return c.permute(x, [axis_of(x, dim) for dim in dims])


@converts("expand")
def expand(c: Context, x: Tensor, size: Any, *, implicit: bool = False) -> Tensor:
    return c.broadcast(x, c.shape)


@converts("repeat")
def repeat(c: Context, x: Tensor, repeats: list[Any]) -> Tensor:
    shape = [1] * (len(repeats) - x.ty.ndim) + sizes(x)
    x = c.reshape(x, [each for size in shape for each in (1, size)])
    pairs = zip(map(c.size, repeats), shape, strict=True)
    return c.reshape(c.broadcast(x, [each for pair in pairs for each in pair]), c.shape)


@converts("flip")
def flip(c: Context, x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.ty.ndim else ():
        x = c.emit(R.flip(x, axis_of(x, dim)))
    return x


@converts("cat")
def cat(c: Context, tensors: list[Tensor], dim: int) -> Tensor:
    return c.concat([c.cast(each, c.dtype) for each in tensors], dim % len(c.shape))


@converts("slice.Tensor")
def slice_(c: Context, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    """The result's length is torch's. TVM's own is a minimum that it cannot simplify later."""
    axis, step = axis_of(x, dim), c.size(step)
    start, length = (
        _position(c, start or 0 if isinstance(start, int | None) else start, sizes(x)[axis]),
        c.shape[axis],
    )
    if isinstance(step, int):
        return c.narrow(x, axis, start, length, step)
    return c.take(x, c.op(R.add, c.op(R.multiply, c.iota(length), step), start), axis)


@converts("select.int")
def select(c: Context, x: Tensor, dim: int, index: Any) -> Tensor:
    axis = axis_of(x, dim)
    if not isinstance(index, int) or free_unbacked_symbols(c.fake(0).shape[axis]):
        return c.take(x, c.checks.index(c.cast(index, "int64"), sizes(x)[axis], c.where), axis)
    return c.emit(R.squeeze(c.narrow(x, axis, _position(c, index, sizes(x)[axis]), 1), [axis]))


@converts("split_with_sizes")
def split_with_sizes(c: Context, x: Tensor, lengths: list[Any], dim: int) -> list[Tensor]:
    lengths = [c.size(length) for length in lengths]
    starts = itertools.accumulate(lengths, initial=0)
    return [c.narrow(x, axis_of(x, dim), *each) for each in zip(starts, lengths, strict=False)]


def spread(c: Context, x: Tensor, axis: int, start: Any, step: Any, background: Tensor, size: Any) -> Tensor:
    """Along an axis of this size, the values of x are `step` apart, from `start` on."""
    length, trailing = sizes(x)[axis], x.ty.ndim - axis - 1
    offsets = c.op(R.subtract, c.iota(size), start)
    nearest = c.clamp_index(c.op(R.floor_divide, offsets, step), length)
    is_hit = c.op(R.equal, c.op(R.multiply, nearest, step), offsets)
    if not isinstance(length, int | ir.Var):  # it may be 0
        x, is_hit = c.with_a_zero(x, axis), c.op(R.logical_and, is_hit, c.op(R.greater_equal, nearest, 0))
    return c.select(c.reshape(is_hit, [size, *[1] * trailing]), c.take(x, nearest, axis), background)


@converts("slice_scatter")
def slice_scatter(c: Context, x: Tensor, part: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    if is_empty(sizes(part)):
        return x
    axis = axis_of(x, dim)
    start = 0 if start is None else _position(c, start, sizes(x)[axis])
    return spread(c, c.cast(part, c.dtype), axis, start, c.size(step), x, sizes(x)[axis])


@converts("select_scatter")
def select_scatter(c: Context, x: Tensor, part: Tensor, dim: int, index: Any) -> Tensor:
    axis = axis_of(x, dim)
    index = c.checks.index(c.cast(index, "int64"), sizes(x)[axis], c.where)
    is_hit = c.op(R.equal, c.iota(sizes(x)[axis], x.ty.ndim - axis - 1), index)
    return c.select(is_hit, c.emit(R.expand_dims(c.cast(part, c.dtype), axis)), x)


@converts("constant_pad_nd")
def constant_pad(c: Context, x: Tensor, widths: list[Any], value: Any) -> Tensor:
    if is_empty(sizes(x)):
        return c.full(c.shape, value, c.dtype)
    for nth in range(len(widths) // 2):
        axis, (before, after) = x.ty.ndim - 1 - nth, map(c.size, widths[2 * nth : 2 * nth + 2])
        if not (is_known(before, 0) and is_known(after, 0)):
            x = spread(c, x, axis, before, 1, c.cast(value, c.dtype), c.shape[axis])
    return x


@converts("unfold")
def unfold(c: Context, x: Tensor, dim: int, width: int, step: int) -> Tensor:
    if not x.ty.ndim:
        return c.reshape(x, c.shape)
    axis = axis_of(x, dim)
    positions = c.op(R.add, c.op(R.multiply, c.iota(c.shape[axis], 1), step), c.iota(c.size(width)))
    order = [each for each in range(x.ty.ndim + 1) if each != axis + 1]
    return c.permute(c.take(x, positions, axis), [*order, axis + 1])


@converts("diagonal")
def diagonal(c: Context, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = [axis_of(x, first), axis_of(x, second)]
    x = c.permute(x, [*(each for each in range(x.ty.ndim) if each not in axes), *axes])
    *leading, rows, columns = sizes(x)
    start = offset if offset >= 0 else -offset * columns
    positions = c.op(R.add, c.op(R.multiply, c.iota(c.shape[-1]), columns + 1), start)
    return c.take(c.reshape(x, [*leading, rows * columns]), positions, len(leading))


@converts("as_strided")
def as_strided(c: Context, x: Tensor, shape: list[Any], strides: list[Any], offset: Any) -> Tensor:
    """Reads x in the order in which torch would have it in memory."""
    fake, count = c.fake(0), math.prod(sizes(x))
    order = fake.dim_order()
    start = 0 if offset is None else offset - fake.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not fake.permute(order).is_contiguous() or start < 0 or last >= fake.numel():
        raise NotImplementedError("it may read memory that is not its operand's")
    positions = c.cast(start, "int64")
    for axis, (size, stride) in enumerate(zip(c.shape, strides, strict=True)):
        positions = c.op(R.add, positions, c.op(R.multiply, c.iota(size, len(shape) - axis - 1), stride))
    return c.take(c.reshape(c.permute(x, order), [count]), positions, 0)
