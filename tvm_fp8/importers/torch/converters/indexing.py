"""Operators that read or write where a tensor of indices says. Every such index is checked."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx
from tvm.relax import op as R

from ....relax.graph import dtype_of
from ...signature import Check
from ..empties import may_be_zero
from .table import Context, Tensor, are_same, axis_of, converts, is_empty, is_known, sizes, working

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def _with_an_axis(c: Context, x: Tensor) -> Tensor:
    return x if x.ty.ndim else c.reshape(x, [1])


@converts("embedding")
def embedding(c: Context, table: Tensor, indices: Tensor, *for_gradients: Any) -> Tensor:
    return c.take(table, c.checks.index(indices, sizes(table)[0], c.where, wraps=False), 0)


@converts("index_select")
def index_select(c: Context, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x, axis = _with_an_axis(c, x), axis_of(x, dim)
    indices = c.checks.index(_with_an_axis(c, indices), sizes(x)[axis], c.where, wraps=False)
    return c.reshape(c.take(x, indices, axis), c.shape)


@converts("gather")
def gather(c: Context, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, axis = _with_an_axis(c, x), axis_of(x, dim)
    indices = c.checks.index(_with_an_axis(c, indices), sizes(x)[axis], c.where, wraps=False)
    return c.reshape(c.emit(R.gather_elements(x, indices, axis)), c.shape)


class _Indexed:
    """A tensor with its indexed axes merged into one, `axis`, and the `positions` along that."""

    def __init__(self, c: Context, x: Tensor, indices: Sequence[Tensor | None], is_checked: bool) -> None:
        given = {axis: each for axis, each in enumerate(indices) if each is not None}
        if any(dtype_of(each) in ("bool", "uint8") for each in given.values()):
            raise NotImplementedError("it has a mask among other indices, or a mask of uint8")
        shape, axes = sizes(x), list(given)
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # NumPy's rule
        others = [axis for axis in range(len(shape)) if axis not in given]
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        self.before, self.after = (
            [shape[a] for a in part] for part in (others[: self.axis], others[self.axis :])
        )
        merged = [*self.before, math.prod(shape[axis] for axis in axes), *self.after]
        self.tensor = c.reshape(c.permute(x, self.order), merged)
        for axis, each in given.items():
            if is_checked:
                each = c.checks.index(each, shape[axis], c.where)
            else:
                each = c.cast(each, "int64")
                each = c.select(c.op(R.less, each, 0), c.op(R.add, each, shape[axis]), each)
                each = c.clamp_index(each, shape[axis])
            if axis != axes[0]:
                each = c.op(R.add, c.op(R.multiply, self.positions, shape[axis]), each)
            self.positions: Tensor = each


def _masked(c: Context, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, int, Tensor] | None:
    """If the only index is a mask, gives x with the mask's axes merged, that axis, and the flat mask."""
    (axis, mask), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    if others or dtype_of(mask) != "bool":
        return None
    shape, count = sizes(x), math.prod(sizes(mask))
    return c.reshape(x, [*shape[:axis], count, *shape[axis + mask.ty.ndim :]]), axis, c.reshape(mask, [count])


@converts("index.Tensor")
def index(c: Context, x: Tensor, indices: list[Tensor | None], is_checked: bool = True) -> Tensor:
    if masked := _masked(c, x, indices):
        flat_x, axis, mask = masked
        return c.take(flat_x, _selected(c, mask), axis)
    indexed = _Indexed(c, x, indices, is_checked)
    return c.take(indexed.tensor, indexed.positions, indexed.axis)


@converts("_unsafe_index.Tensor")
def unsafe_index(c: Context, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """torch's decompositions use it for indices that they have computed from sizes."""
    return index(c, x, indices, is_checked=False)


def _scattered(c: Context, x: Tensor, axis: int, indices: Tensor, updates: Tensor, how: str) -> Tensor:
    """The indices are in range and have the updates' shape. TVM needs x to have that too, off the axis."""
    shape, dtype = sizes(x), dtype_of(x)
    if not are_same(*([*each[:axis], *each[axis + 1 :]] for each in (shape, sizes(indices)))):
        positions = c.cast(0, "int64")
        for each, size in enumerate(sizes(indices)):
            along = indices if each == axis else c.iota(size, len(shape) - each - 1)
            positions = c.op(R.add, c.op(R.multiply, positions, shape[each]), along)
        x, indices, updates = (c.reshape(each, [math.prod(sizes(each))]) for each in (x, positions, updates))
        axis = 0
    x, updates = (c.cast(each, working(dtype)) for each in (x, updates))
    return c.cast(c.reshape(c.emit(R.scatter_elements(x, indices, updates, axis, how)), shape), dtype)


@converts("index_put", "_unsafe_index_put")
def index_put(
    c: Context, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given, values = [each for each in indices if each is not None], c.cast(values, c.dtype)
    if any(is_empty(sizes(each)) for each in given):
        return x
    if masked := _masked(c, x, indices):
        flat_x, axis, mask = masked
        after = flat_x.ty.ndim - axis - 1
        values = c.reshape(values, ([1] * flat_x.ty.ndim + sizes(values))[-flat_x.ty.ndim :])
        if not is_known(count := sizes(values)[axis], 1):
            ranks = _ranks(c, mask)
            problem = Check(
                "ValueError", f"a mask does not select as many places as there are values, in {c.where}"
            )
            c.checks.forbid(c.op(R.not_equal, c.emit(R.max(ranks)), count), problem)
            values = c.take(values, c.op(R.subtract, ranks, 1), axis)
        values = c.cast(c.op(R.add, *c.operands(flat_x, values)), c.dtype) if accumulate else values
        return c.reshape(c.select(c.reshape(mask, [*sizes(mask), *[1] * after]), values, flat_x), c.shape)
    indexed = _Indexed(c, x, indices, is_checked=True)
    before, middle, after = indexed.before, sizes(indexed.positions), indexed.after
    whole, flat = [*before, *middle, *after], [*before, math.prod(middle), *after]
    values = c.broadcast(c.reshape(values, sizes(values)[max(values.ty.ndim - len(whole), 0) :]), whole)
    positions = c.broadcast(c.reshape(indexed.positions, [math.prod(middle), *[1] * len(after)]), flat)
    how = "add" if accumulate else "update"
    result = _scattered(c, indexed.tensor, indexed.axis, positions, c.reshape(values, flat), how)
    result = c.reshape(result, [sizes(x)[axis] for axis in indexed.order])
    return c.permute(result, [indexed.order.index(axis) for axis in range(x.ty.ndim)])


@converts("scatter_reduce.two")
def scatter_reduce(
    c: Context,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Any,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Tensor:
    if is_empty(sizes(indices)):
        return x
    axis, (x, source) = axis_of(x, dim), c.operands(x, source)
    x, indices = _with_an_axis(c, x), _with_an_axis(c, indices)
    indices = c.checks.index(indices, sizes(x)[axis], c.where, wraps=False)
    for each, size in enumerate(sizes(indices) if source.ty.ndim else ()):
        source = c.narrow(source, each, 0, size)
    source, how = c.broadcast(source, sizes(indices)), _REDUCTIONS[reduce] if reduce else "update"

    def scattered(base: Tensor, updates: Any, how: str) -> Tensor:
        return _scattered(c, base, axis, indices, c.full(sizes(indices), updates, dtype_of(base)), how)

    if not include_self:
        x = scattered(x, {"add": 0, "mul": 1}.get(how, source), "update")
    result = scattered(x, source, how)
    if how in ("max", "min") and "float" in c.dtype:  # TVM drops a NaN
        result = c.select(scattered(c.is_nan(x), c.is_nan(source), "max"), math.nan, result)
    if reduce == "mean":
        counts = scattered(c.full(sizes(x), int(include_self), dtype_of(x)), 1, "add")
        result = c.op(R.divide if "float" in c.dtype else R.floor_divide, result, c.op(R.maximum, counts, 1))
    return c.cast(c.reshape(result, c.shape), c.dtype)


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    c: Context, x: Tensor, dim: int, indices: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    return scatter_reduce(c, x, dim, indices, source, reduce)


@converts("scatter_add")
def scatter_add(c: Context, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(c, x, dim, indices, source, "sum")


def _ranks(c: Context, mask: Tensor) -> Tensor:
    """For each element of a flat mask, how many are set up to it."""
    return c.emit(R.cumsum(c.cast(mask, "int64"), 0))


def _selected(c: Context, mask: Tensor) -> Tensor:
    """The flat positions that a mask selects."""
    symbols = [str(each) for each in c.node.meta.get("unbacked_bindings", ())]
    count = math.prod(sizes(mask))
    if isinstance(count, int) and count < 2:
        raise NotImplementedError("its mask has fewer than two elements")
    if len(symbols) != 1:
        raise NotImplementedError("the model assumes a size that depends on the values in a tensor")
    mask = c.reshape(c.cast(mask, "bool"), [count])
    ranks = _ranks(c, mask)
    found = c.emit(R.max(ranks, 0, keepdims=True))
    if not may_be_zero(c.node, symbols[0]):
        c.checks.forbid(c.op(R.equal, found, 0), Check("ValueError", f"no element is selected, in {c.where}"))
        found = c.op(R.maximum, found, 1)
    size = c.symbols.sizes[symbols[0]] = tirx.Var(f"selected{len(c.symbols.sizes)}", "int64")
    c.symbols.numbers[symbols[0]] = c.reshape(found, [])
    places = c.select(mask, c.op(R.subtract, ranks, 1), count)
    packed = _scattered(c, c.full([count + 1], 0, "int64"), 0, places, c.iota(count), "update")
    start, step = (relax.const([each], "int64") for each in (0, 1))
    kept = c.emit(R.dynamic_strided_slice(packed, start, found, step))
    return c.symbols.builder.match_cast(kept, relax.TensorType([size], "int64"))


@converts("masked_select")
def masked_select(c: Context, x: Tensor, mask: Tensor) -> Tensor:
    if not are_same(sizes(c.emit(R.where(mask, x, x))), sizes(x)):
        raise NotImplementedError("its mask is larger than its input, which torch's trace does not allow for")
    return c.take(c.reshape(x, [math.prod(sizes(x))]), _selected(c, c.broadcast(mask, sizes(x))), 0)


@converts("nonzero")
def nonzero(c: Context, x: Tensor) -> Tensor:
    positions, columns = c.emit(R.expand_dims(_selected(c, x), 1)), list[Tensor]()
    for size in reversed(sizes(x)):
        columns.insert(0, c.op(R.floor_mod, positions, size))
        positions = c.op(R.floor_divide, positions, size)
    return c.concat(columns, 1)


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    c: Context,
    edges: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """Counts the edges that come before each value."""
    if is_empty(sizes(edges)):
        return c.full(c.shape, 0, c.dtype)
    x = c.cast(x, dtype_of(x) if isinstance(x, relax.Expr) else "int64" if isinstance(x, int) else "float64")
    dtype = working(dtype_of(x)) if dtype_of(x) == dtype_of(edges) else "float64"
    x = c.reshape(c.cast(x, dtype), [*sizes(x), 1])
    edges = c.cast(edges if edges.ty.ndim == 1 else c.emit(R.expand_dims(edges, -2)), dtype)
    is_past = c.op(R.less_equal if right or side == "right" else R.less, edges, x)
    return c.emit(R.sum(c.cast(c.op(R.logical_or, is_past, c.is_nan(x)), c.dtype), -1))


@converts("bucketize.Tensor", "bucketize.Scalar")
def bucketize(c: Context, x: Any, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(c, edges, x, right=right)
