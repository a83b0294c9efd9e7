"""Tensors that are made from numbers, numbers that are read from tensors, and assertions on those."""

from typing import Any

from tvm import relax, tirx
from tvm.relax import op as R

from ...signature import Check
from ..empties import may_be_zero
from ..symbols import SYMBOLIC
from .elementwise import logical_not
from .table import Context, Tensor, converts, is_float


@converts("full")
def full(c: Context, size: Any, value: Any, *, dtype: Any = None) -> Tensor:
    return c.full(c.shape, value, c.dtype)


@converts("full_like", "fill.Scalar", "fill.Tensor")
def full_like(c: Context, like: Tensor, value: Any, *, dtype: Any = None) -> Tensor:
    return c.full(c.shape, value, c.dtype)


@converts("scalar_tensor")
def scalar_tensor(c: Context, value: Any, *, dtype: Any = None) -> Tensor:
    return c.cast(value, c.dtype)


@converts("empty.memory_format", "empty_strided", "empty_permuted")
def empty(c: Context, size: Any, order_in_memory: Any = None, *, dtype: Any = None) -> Tensor:
    return c.full(c.shape, 0, c.dtype)


@converts("arange.start_step")
def arange(c: Context, start: Any, end: Any, step: Any, *, dtype: Any = None) -> Tensor:
    values = c.cast(c.iota(c.shape[0]), "float64" if is_float(c.dtype) else "int64")
    if not (isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1)):
        values = c.op(R.add, c.op(R.multiply, values, step), start)
    return c.cast(values, c.dtype)


@converts("prims.iota")
def iota(c: Context, length: Any, *, start: Any, step: Any, dtype: Any, requires_grad: bool) -> Tensor:
    return arange(c, start, None, step)


@converts(
    *(
        f"{name}_window{each}"
        for name in ("hann", "hamming", "blackman", "bartlett")
        for each in ("", ".periodic")
    ),
    *("hamming_window.periodic_alpha", "hamming_window.periodic_alpha_beta", "tril_indices", "triu_indices"),
)
def computed_by_torch(c: Context, *args: Any, **kwargs: Any) -> Tensor:
    if any(isinstance(each, SYMBOLIC) for each in args):
        raise NotImplementedError("its size is not fixed")
    values = c.node.target(*args, **kwargs)
    return c.cast(relax.const(values.double().numpy(), "float64"), c.dtype)


@converts("_local_scalar_dense")
def item(c: Context, x: Tensor) -> None:
    """Later nodes name the number by its symbol."""
    for symbol in c.node.meta.get("unbacked_bindings", ()):
        c.symbols.numbers[str(symbol)] = c.cast(c.reshape(x, []), "float64" if is_float(x) else "int64")


def size_from_number(c: Context, symbol: str) -> None:
    """Makes a size of what `item()` read."""
    number, size = c.reshape(c.symbols.numbers[symbol], [1]), tirx.Var(f"size_{symbol}", "int64")
    least = 0 if may_be_zero(c.node, symbol) else 1
    problem = Check("ValueError", f"a size is less than {least}, in {c.where}")
    c.checks.forbid(c.op(R.less, number, least), problem)
    shape = c.emit(R.tensor_to_shape(c.op(R.maximum, number, least)))
    c.symbols.builder.match_cast(shape, relax.ShapeType([size]))
    c.symbols.sizes[symbol] = size


@converts("_assert_async", "_assert_async.msg", "_assert_scalar")
def assertion(c: Context, condition: Any, message: str = "") -> None:
    if condition is not True:
        c.checks.forbid(logical_not(c, condition), Check("ValueError", f"{c.where} failed: {message}"))
