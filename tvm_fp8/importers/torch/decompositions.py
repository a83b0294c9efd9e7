"""Operators that are written in terms of others: by torch where it has a way, and otherwise here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from .converters import CONVERTERS

aten = torch.ops.aten

# torch has these, but leaves them out of its default set.
FROM_TORCH = (
    "_batch_norm_no_update", "_native_batch_norm_legit", "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d", "addmv", "as_strided_copy", "dist", "elu", "grid_sampler_2d", "hardtanh",
    "leaky_relu", "linalg_vector_norm", "narrow_copy", "native_batch_norm", "native_group_norm",
    "new_empty_strided", "permute_copy", "unbind_copy", "upsample_bicubic2d", "upsample_bilinear2d",
    "upsample_linear1d", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
    "upsample_trilinear3d", "view_copy",
)  # fmt: skip
OURS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OURS.update(dict.fromkeys(operators, function))
        return function

    return register


def _float_type(*operands: Any) -> torch.dtype:
    dtype = torch.result_type(operands[0], operands[-1])
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


@_decomposes(aten.exp2.default)
def _exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@_decomposes(aten.one_hot.default)
def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    """torch 2.11's own has no check, and gives a row of zeros for a class that is out of range."""
    if num_classes == -1:
        return NotImplemented
    aten._assert_async.msg(((x >= 0) & (x < num_classes)).all(), "a class is out of range")
    return (x.unsqueeze(-1) == torch.arange(num_classes)).long()


@_decomposes(aten.ldexp.Tensor)
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return (x.double() * torch.pow(2.0, exponent.double())).to(_float_type(x, exponent))


@_decomposes(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    """The tail is a continued fraction, since 1 - erf(x) has no digits left there."""
    wide = fraction = x.double()
    for term in range(8, 0, -1):
        fraction = wide + term / 2 / fraction
    tail = torch.exp(-wide * wide) / math.sqrt(math.pi) / fraction
    return torch.where(wide > 4, tail, 1 - wide.erf()).to(_float_type(x))


@_decomposes(aten.hypot.default)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    length = (x.double() ** 2 + y.double() ** 2).sqrt()
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(_float_type(x, y))


@_decomposes(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Tensor, sign: Any) -> Tensor:
    size = x.to(_float_type(x, sign)).abs()
    if not isinstance(sign, Tensor):
        return size * math.copysign(1, sign)
    return torch.where(sign.signbit(), -size, size)


@_decomposes(aten.fmax.default)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | y.isnan(), x, y)


@_decomposes(aten.fmin.default)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | y.isnan(), x, y)


@_decomposes(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], p, -1)


@_decomposes(aten.addbmm.default)
def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes(aten.bilinear.default)
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (x[..., :, None] * y[..., None, :]).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


_ENDS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


def _evenly(start: Any, end: Any, steps: int, dtype: torch.dtype | None) -> Tensor:
    """torch's kernels round the ends to the dtype first, and its own decompositions do not."""
    ends = (
        each if isinstance(each, Tensor) else torch.full((), each, dtype=torch.float64)
        for each in (start, end)
    )
    start, end = (each.to(dtype or torch.float32).double() for each in ends)
    places = torch.arange(steps, dtype=torch.float64)
    step = (end - start) / torch.sym_max(steps - 1, 1)
    return torch.where(
        places < torch.sym_max(steps // 2, 1), start + step * places, end - step * (steps - 1 - places)
    )


@_decomposes(*(getattr(aten.linspace, each) for each in _ENDS))
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **placement: Any) -> Tensor:
    return _evenly(start, end, steps, dtype).to(dtype or torch.float32)


@_decomposes(*(getattr(aten.logspace, each) for each in _ENDS))
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10, *, dtype: Any = None, **placement: Any
) -> Tensor:
    return torch.pow(base, _evenly(start, end, steps, dtype)).to(dtype or torch.float32)


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    return (x.clone(), torch.ones_like(x, dtype=torch.bool)) if train is False else NotImplemented


@_decomposes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    results = x.sort(dim=dim, stable=True)
    if not x.ndim:
        return tuple(results)
    return tuple(each.narrow(dim, k - 1, 1) if keepdim else each.select(dim, k - 1) for each in results)


@_decomposes(aten.median.dim)
def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    middle = _kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)
    largest = x.max(dim, keepdim)  # which is the first NaN, if there is one
    return tuple(torch.where(largest[0].isnan(), *pair) for pair in zip(largest, middle, strict=True))


@_decomposes(aten.median.default)
def _median(x: Tensor) -> Tensor:
    return _median_along(x.flatten(), 0)[0]


def _running(x: Tensor, dim: int, is_max: bool) -> tuple[Tensor, Tensor]:
    """Compares every pair of places, so its work grows with the square of the length."""
    rows = torch.atleast_1d(x).movedim(dim, -1)
    if not x.numel():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    places = torch.arange(rows.shape[-1])
    earlier = (places[:, None] - places).clamp(min=0)  # latest first, since the last of equals wins
    values, steps = (torch.max if is_max else torch.min)(rows[..., earlier], -1)
    return values.movedim(-1, dim).reshape(x.shape), (places - steps).movedim(-1, dim).reshape(x.shape)


_decomposes(aten.cummax.default)(functools.partial(_running, is_max=True))
_decomposes(aten.cummin.default)(functools.partial(_running, is_max=False))


@_decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    places = torch.arange(x.numel()).view(x.shape).diagonal(offset, dim1, dim2)
    return x.flatten().index_put([places], values.to(x.dtype)).view(x.shape)


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(x.shape)
    return torch.where(mask, source.flatten()[places], x)


@_decomposes(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any) -> Tensor:
    along = [-1 if axis == dim % max(x.ndim, 1) else 1 for axis in range(source.ndim)]
    return x.scatter_reduce(dim, index.long().view(along).expand(source.shape), source, reduce, **options)


@_decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@_decomposes(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    rows = torch.atleast_1d(x).movedim(dim, -1)
    places = torch.arange(rows.shape[-1])
    earlier = torch.where(places <= places[:, None], rows[..., None, :], -math.inf)
    return earlier.logsumexp(-1).movedim(-1, dim).reshape(x.shape)


@_decomposes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not (x.ndim and x.numel()):
        return torch.full((size, x.ndim), fill_value)
    is_set = x.flatten() != 0
    ranks = torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)
    places = torch.full((size + 1,), -1).scatter(0, ranks, torch.arange(x.numel()))[:size, None]
    columns = [places // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return torch.where(places < 0, fill_value, torch.cat(columns, 1))


def _require_shape(tensor: Tensor, shape: Any) -> Any:
    for got, size in zip(tensor.shape, shape, strict=True):
        torch._check(got == size)
    return NotImplemented


def _guard_index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    (axis, first), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    if first.dtype == torch.bool and not others:
        _require_shape(first, x.shape[axis : axis + first.ndim])
        count = (
            values.shape[axis - (x.ndim - first.ndim + 1)] if values.ndim > x.ndim - first.ndim - axis else 1
        )
        shape = [*x.shape[:axis], count, *x.shape[axis + first.ndim :]]
    elif any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices):
        return NotImplemented  # which the converter refuses
    else:
        shape = list(aten.index(x, indices).shape)
    values.expand([*[1] * (values.ndim - len(shape)), *shape])
    return NotImplemented


def _guard_masked_select(x: Tensor, mask: Tensor) -> Any:
    torch.broadcast_tensors(x, mask)
    return NotImplemented


# torch traces these without comparing their operands' sizes. Comparing them here leaves the guards, and
# NotImplemented then leaves the operator to its converter.
_GUARDED: dict[Any, Callable[..., Any]] = {
    aten.slice_scatter.default: lambda x, part, *where: _require_shape(part, aten.slice(x, *where).shape),
    aten.select_scatter.default: lambda x, part, dim, index: _require_shape(part, x.select(dim, 0).shape),
    aten.index_put.default: _guard_index_put,
    aten.masked_select.default: _guard_masked_select,
}


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table = dict(torch.export.default_decompositions().items())
    table |= get_decompositions([getattr(aten, name) for name in FROM_TORCH]) | OURS
    return {op: function for op, function in table.items() if str(op) not in CONVERTERS} | _GUARDED


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A copy, since torch changes the table that it is given."""
    return dict(_table())
