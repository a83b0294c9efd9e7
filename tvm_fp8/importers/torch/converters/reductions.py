"""Reductions, scans and sorts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from tvm import relax
from tvm.relax import op as R

from ....ops import TopK
from ....relax import operators
from ....relax.graph import dtype_of
from .table import Context, Tensor, axis_of, converts, is_empty, is_float, sizes

Dims = int | Sequence[int] | None

NO_PLACE = 2**62


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """No axis at all means every axis."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ty.ndim)
    return sorted(axis_of(x, dim) for dim in dims) if x.ty.ndim else []


def _count(x: Tensor, axes: Sequence[int]) -> Any:
    return math.prod(sizes(x)[axis] for axis in axes)


def _reduced(c: Context, op: Callable[..., Tensor], x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return c.emit(op(x, list(axes), keepdim)) if axes else x


def _summed(
    c: Context, op: Callable[..., Tensor], x: Tensor, dims: Dims, keepdim: bool, of_none: float
) -> Tensor:
    if is_empty(sizes(x)):
        return c.full(c.shape, of_none, c.dtype)
    axes, (x,) = _axes(x, dims), c.operands(x)
    from_values = [axis for axis in axes if free_unbacked_symbols(c.fake(0).shape[axis])]
    if op is R.prod or not from_values:
        return c.cast(_reduced(c, op, x, axes, keepdim), c.dtype)
    # Such a size may be 0, and TVM does not write a sum of no terms.
    sums = _reduced(c, R.sum, functools.reduce(c.with_a_zero, from_values, x), axes, keepdim)
    return c.cast(c.op(R.divide, sums, _count(x, axes)) if op is R.mean else sums, c.dtype)


@converts("sum.dim_IntList")
def total(c: Context, x: Tensor, dims: Dims, keepdim: bool, *, dtype: Any = None) -> Tensor:
    return _summed(c, R.sum, x, dims, keepdim, 0)


@converts("prod", "prod.dim_int")
def prod(c: Context, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _summed(c, R.prod, x, dim, keepdim, 1)


@converts("mean", "mean.dim")
def mean(c: Context, x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _summed(c, R.mean, x, dims, keepdim, math.nan)


@converts("var_mean.correction")
def var_mean(
    c: Context, x: Tensor, dims: Dims, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    if is_empty(sizes(x)):
        return [c.full(c.shape, math.nan, c.dtype)] * 2
    axes, (x,) = _axes(x, dims), c.operands(x)
    centre = _reduced(c, R.mean, x, axes, True)
    squares = c.op(R.square, c.op(R.subtract, x, centre))
    freedom = c.op(R.subtract, c.cast(_count(x, axes), dtype_of(x)), 1 if correction is None else correction)
    variance = c.op(R.divide, _reduced(c, R.sum, squares, axes, keepdim), c.op(R.maximum, freedom, 0))
    return [c.cast(variance, c.dtype), c.cast(c.reshape(centre, c.shape), c.dtype)]


@converts("var.correction")
def var(c: Context, x: Tensor, dims: Dims, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return var_mean(c, x, dims, correction=correction, keepdim=keepdim)[0]


@converts("any", "any.dim", "any.dims")
def any_(c: Context, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if is_empty(sizes(x)):
        return c.full(c.shape, 0, c.dtype)
    axes = [] if dims == [] else _axes(x, dims)
    return c.cast(_reduced(c, R.max, c.cast(c.cast(x, "bool"), "int32"), axes, keepdim), c.dtype)


def exactly(c: Context, x: Tensor, extreme: Callable[[Tensor], Tensor], is_max: bool = True) -> Tensor:
    """Mends a maximum or minimum of TVM's, which drops a NaN and starts from a finite number."""
    if not is_float(x):
        return extreme(x)
    sign = 1 if is_max else -1
    is_start = c.op(R.equal, x, -sign * math.inf)
    kind = extreme(c.select(c.is_nan(x), 2 * sign, c.select(is_start, c.cast(0, "int32"), sign)))
    result = c.select(c.op(R.equal, kind, 0), -sign * math.inf, extreme(x))
    return c.select(c.op(R.equal, kind, 2 * sign), math.nan, result)


def largest(c: Context, x: Tensor, axes: Sequence[int], keepdim: bool, is_max: bool = True) -> Tensor:
    """The largest values along the axes, or without `is_max` the least."""
    return exactly(c, x, lambda x: _reduced(c, R.max if is_max else R.min, x, axes, keepdim), is_max)


def first_place(c: Context, x: Tensor, best: Tensor, places: Tensor, axes: Sequence[int]) -> Tensor:
    """The least of the `places` at which x has its `best` value."""
    is_best = c.op(R.logical_or, c.op(R.equal, x, best), c.is_nan(x))
    return c.reshape(_reduced(c, R.min, c.select(is_best, places, NO_PLACE), axes, False), c.shape)


def _register_extremes(name: str, is_max: bool) -> None:
    @converts(f"a{name}", name)
    def value(c: Context, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return c.cast(largest(c, c.widened(x), _axes(x, dims), keepdim, is_max), c.dtype)

    @converts(f"{name}.dim")
    def value_and_index(c: Context, x: Tensor, dim: int | None, keepdim: bool) -> list[Tensor]:
        dtype = dtype_of(x)
        if dim is None or not x.ty.ndim:
            x, dim = c.reshape(x, [math.prod(sizes(x))]), 0
        axis = axis_of(x, dim)
        places = c.iota(sizes(x)[axis], x.ty.ndim - axis - 1)
        best = largest(c, x := c.widened(x), [axis], True, is_max)
        return [c.reshape(c.cast(best, dtype), c.shape), first_place(c, x, best, places, [axis])]

    converts(f"arg{name}")(lambda c, x, dim, keepdim: value_and_index(c, x, dim, keepdim)[1])


_register_extremes("max", is_max=True)
_register_extremes("min", is_max=False)


def _scanned(c: Context, scan: Callable[[Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """On a GPU, TVM can scan a free length only as a sum along the last axis."""
    if not x.ty.ndim:
        return c.cast(x, c.dtype)
    order = list(range(x.ty.ndim))
    order[dim], order[-1] = order[-1], order[dim]
    return c.cast(c.permute(scan(c.permute(c.operands(x)[0], order)), order), c.dtype)


@converts("cumsum")
def cumsum(c: Context, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return _scanned(c, lambda rows: c.emit(R.cumsum(rows, rows.ty.ndim - 1)), x, dim)


@converts("cumprod")
def cumprod(c: Context, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    def scan(rows: Tensor) -> Tensor:
        if isinstance(length := sizes(rows)[-1], int):
            return c.emit(R.cumprod(rows, rows.ty.ndim - 1))
        is_earlier = c.op(R.less_equal, c.iota(length), c.iota(length, 1))
        return c.emit(R.prod(c.select(is_earlier, c.emit(R.expand_dims(rows, -2)), 1), -1))

    return _scanned(c, scan, x, dim)


@converts("sort", "sort.stable")
def sort(
    c: Context, x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> list[Tensor]:
    """The sort is always stable, and a NaN sorts above infinity."""
    if not x.ty.ndim:
        return [x, c.cast(0, "int64")]
    axis, keys = axis_of(x, dim), c.cast(x, "float64" if is_float(x) else "int64")
    if is_float(x):
        keys = c.select(c.is_nan(keys), math.inf, c.op(R.minimum, keys, 1.7976931348623157e308))
    order = c.emit(R.argsort(keys, axis, descending, "int64"))
    return [c.emit(R.gather_elements(x, order, axis)), order]


@converts("topk")
def topk(c: Context, x: Tensor, k: Any, dim: int, is_largest: bool, is_sorted: bool) -> list[Tensor]:
    """The form that a router uses has a kernel of its own. Any other is a sort."""
    if x.ty.ndim == 2 and axis_of(x, dim) == 1 and is_largest and dtype_of(x) == "float32":
        columns, picks = sizes(x)[1], c.size(k)
        if isinstance(columns, int) and isinstance(picks, int) and (op := TopK(columns, picks)).has_kernel:
            pair = c.emit(operators.call_of(op, [x]))
            return [c.symbols.builder.emit(relax.TupleGetItem(pair, nth)) for nth in (0, 1)]
    results = sort(c, x, dim, is_largest)
    return [c.narrow(each, axis_of(x, dim), 0, c.size(k)) for each in results] if x.ty.ndim else results
