"""The tensors that converters compute with.

Exporters work out shapes with ordinary operators. So each operation here is done at once, by NumPy, if its
operands are known, even if only in terms of free sizes. Otherwise it becomes a Relax operator.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, relax, tirx
from tvm.relax import op as R

from ...numerics import codec
from ...numerics.formats import get_format
from ...relax import graph
from ..guards import spelled
from ..signature import Check
from .builder import (
    Size,
    are_equal,
    current,
    invalid,
    is_same,
    larger,
    prim,
    proves,
    require,
    simplify,
    smaller,
    unsupported,
)
from .terms import term_of

# More sizes than this in one tensor are data, not a shape.
_MOST_SIZES = 64


class Origin(NamedTuple):
    """The node that a tensor comes from."""

    op: str
    inputs: Sequence[Any]
    attributes: Mapping[str, Any]


class Tensor:
    """`known` holds its elements, if they depend on no input's. Free sizes make that an array of objects."""

    def __init__(self, dtype: str, shape: Sequence[Size], known: np.ndarray | None, expr: Any = None) -> None:
        self.dtype, self.shape, self.known, self._expr = dtype, list(shape), known, expr
        self.ndim, self.name = len(self.shape), ""
        self.origin: Origin | None = None

    @property
    def variable(self) -> ir.Var | None:
        """The variable that holds it, if it has been computed."""
        return self._expr if isinstance(self._expr, relax.DataflowVar) else None

    @property
    def constant(self) -> np.ndarray | None:
        return None if self.known is None or self.known.dtype == object else self.known

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def size(self) -> Size:
        return simplify(math.prod(self.shape))

    @property
    def expr(self) -> ir.Expr:
        if self._expr is None and self.constant is not None:
            self._expr = current().constant(self.constant, self.name)
        elif self._expr is None and self.known is not None:
            sizes = relax.ShapeExpr([prim(each).astype("int64") for each in self.known.flat])
            self._expr = emit(R.shape_to_tensor(sizes)).reshape(self.shape).astype(self.dtype).expr
        return self._expr

    def computed(self) -> "Tensor":
        """The same tensor, but what is done to it is done on each call."""
        return Tensor(self.dtype, self.shape, None, self.expr)

    def axis(self, axis: int) -> int:
        return axis_of(axis, self.ndim)

    def astype(self, dtype: str) -> "Tensor":
        """Rounds to the nearest. A float of 8 bits or fewer saturates."""
        if dtype == self.dtype:
            return self
        if self.constant is not None and is_small_float(dtype):
            return constant(codec.encode(self.constant.astype(np.float64), get_format(dtype)).view(dtype))
        if self.constant is not None:
            wide = self.constant.astype(np.float32) if is_small_float(self.dtype) else self.constant
            return constant(wide.astype(dtype))
        if self.known is not None and dtype in ("int32", "int64"):
            return _map(lambda each: prim(each).astype("int64"), dtype, self)
        if dtype == "bool":  # NaN is true
            return ~equal(self.astype("float32") if is_small_float(self.dtype) else self, 0)
        return emit(R.astype(self.expr, dtype))

    def widened(self) -> "Tensor":
        return self.astype("float32") if self.is_float and self.dtype != "float64" else self

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        """The caller has made sure that the shape has as many elements."""
        if len(shape) == self.ndim and all(map(is_same, shape, self.shape)):
            return self
        if self.known is not None and is_static(shape):
            return _folded(self.known.reshape(shape), self.dtype)
        if any(is_same(size, 0) for size in shape):  # to Relax's reshape, 0 means the size that was there
            return full(shape, 0, self.dtype)
        return emit(R.reshape(self.expr, relax.ShapeExpr([prim(size) for size in shape])))

    def along(self, axis: int, ndim: int) -> "Tensor":
        """Adds axes of size 1 around its own, so that they start at `axis`."""
        return self.reshape([1] * axis + self.shape + [1] * (ndim - axis - self.ndim))

    def fit(self, shape: Sequence[Size], what: str = "its operands") -> "Tensor":
        """Requires it to have this shape, which is then also how its own is written."""
        requirement = (
            f"the shapes of {what} to agree, and they are {describe(self.shape)} and {describe(shape)}"
        )
        require(len(shape) == self.ndim, requirement)
        for axis, size in enumerate(shape):
            if not current().is_given_by_inputs(agree := are_equal(self.shape[axis], size)):
                check(of_sizes([agree], "bool"), requirement)
                spare = full(replaced(self.shape, axis, 1), 0, self.dtype)  # for a failed check to read
                return concat([self, spare], axis).take(arange(size), axis).fit(shape, what)
            require(agree, requirement)
        differing = [axis for axis, size in enumerate(shape) if not is_same(size, self.shape[axis])]
        if differing and self.known is None:  # a reshape would divide by each size
            ends = [prim(0)] * len(differing), [prim(shape[axis]) for axis in differing]
            return emit(R.strided_slice(self.expr, differing, *ends, assume_inbound=True)).reshape(shape)
        return self.reshape(shape)

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        if list(axes) == list(range(self.ndim)):
            return self
        if self.known is not None:
            return _folded(self.known.transpose(axes), self.dtype)
        return emit(R.permute_dims(self.expr, list(axes)))

    def broadcast_to(self, shape: Sequence[Size]) -> "Tensor":
        require(self.ndim <= len(shape), f"{describe(self.shape)} to broadcast to {describe(shape)}")
        own = _aligned(self, shape)
        if own.ndim == len(shape) and all(map(is_same, shape, own.shape)):
            return own
        if own.known is not None and is_static(shape) and _may_fold([own], shape):
            return _folded(np.broadcast_to(own.known, shape), self.dtype)
        return emit(R.broadcast_to(own.expr, relax.ShapeExpr([prim(size) for size in shape])))

    def narrow(self, axis: int, start: Size, length: Size) -> "Tensor":
        """The caller has made sure that the range lies within the axis."""
        start, length = simplify(start), simplify(length)
        if is_same(start, 0) and is_same(length, self.shape[axis]):
            return self
        if self.known is not None and is_static([start, length]):
            return _folded(self.known[(slice(None),) * axis + (slice(start, start + length),)], self.dtype)
        ends = [prim(start)], [prim(simplify(start + length))]
        part = emit(R.strided_slice(self.expr, [axis], *ends, assume_inbound=True))
        return part.reshape(replaced(self.shape, axis, length))

    def take(self, indices: "Tensor", axis: int) -> "Tensor":
        """An index outside the axis gives an end of it, so the caller checks any that could be."""
        if self.known is not None and indices.constant is not None:
            taken = self.known.take(indices.constant.reshape(-1), axis, mode="clip")
            return _folded(taken.reshape(replaced(self.shape, axis, *indices.shape)), self.dtype)
        return emit(R.take(self.expr, indices.expr, axis, mode="clip"))

    def reduce(self, name: str, axes: Sequence[int], keepdims: bool = True) -> "Tensor":
        """`name` is sum, prod, max, min or mean."""
        if not axes:
            return self
        if self.constant is not None or (self.known is not None and name in ("sum", "prod")):
            result = getattr(np, name)(self.known, tuple(axes), keepdims=True)
            shape = [size for axis, size in enumerate(result.shape) if keepdims or axis not in axes]
            return _folded(result.reshape(shape), self.dtype)
        return emit(getattr(R, name)(self.expr, list(axes), keepdims))

    def __add__(self, other: Any) -> "Tensor":
        return _binary(R.add, operator.add, operator.add, self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return _binary(R.subtract, operator.sub, operator.sub, self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return constant(other, self.dtype) - self

    def __mul__(self, other: Any) -> "Tensor":
        return _binary(R.multiply, operator.mul, operator.mul, self, other)

    def __truediv__(self, other: Any) -> "Tensor":
        """Integers round towards zero. The caller has made sure that they can be divided."""
        fold = np.divide if self.is_float else lambda a, b: (a - np.fmod(a, b)) // b
        return _binary(R.divide, fold, tirx.truncdiv, self, other)

    def __mod__(self, other: Any) -> "Tensor":
        """The remainder has the sign of the dividend, as in C."""
        return _binary(R.mod, np.fmod, tirx.truncmod, self, other)

    def __neg__(self) -> "Tensor":
        return unary(R.negative, np.negative, self) if self.is_float else 0 - self

    def __lt__(self, other: Any) -> "Tensor":
        return _binary(R.less, operator.lt, operator.lt, self, other, "bool")

    def __le__(self, other: Any) -> "Tensor":
        return _binary(R.less_equal, operator.le, operator.le, self, other, "bool")

    def __gt__(self, other: Any) -> "Tensor":
        return _binary(R.greater, operator.gt, operator.gt, self, other, "bool")

    def __ge__(self, other: Any) -> "Tensor":
        return _binary(R.greater_equal, operator.ge, operator.ge, self, other, "bool")

    def __and__(self, other: Any) -> "Tensor":
        op, on_sizes = (R.logical_and, tirx.And) if self.dtype == "bool" else (R.bitwise_and, None)
        return _binary(op, operator.and_, on_sizes, self, other)

    def __or__(self, other: Any) -> "Tensor":
        op, on_sizes = (R.logical_or, tirx.Or) if self.dtype == "bool" else (R.bitwise_or, None)
        return _binary(op, operator.or_, on_sizes, self, other)

    def __xor__(self, other: Any) -> "Tensor":
        op = R.logical_xor if self.dtype == "bool" else R.bitwise_xor
        return _binary(op, operator.xor, None, self, other)

    def __lshift__(self, other: Any) -> "Tensor":
        return _binary(R.left_shift, operator.lshift, None, self, other)

    def __rshift__(self, other: Any) -> "Tensor":
        return _binary(R.right_shift, operator.rshift, None, self, other)

    def __invert__(self) -> "Tensor":
        if self.dtype != "bool":
            return unary(R.bitwise_not, np.invert, self)
        if self.known is not None:
            return _elementwise(R.logical_not, np.invert, tirx.Not, [self], "bool")
        return (self.astype("int32") ^ 1) > 0  # TVM would turn "not less" into "at least", which NaN is not


def is_small_float(dtype: str) -> bool:
    return dtype.startswith(("float8_", "float6_", "float4_"))


def is_static(sizes: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def describe(shape: Sequence[Size]) -> str:
    return f"({', '.join(spelled(term_of(size, current().labels)) for size in shape)})"


def axis_of(axis: int, ndim: int) -> int:
    require(-ndim <= axis < ndim, f"an axis from {-ndim} to {ndim - 1}, and has {axis}")
    return axis % ndim


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> list[Size]:
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def constant(value: Any, dtype: str | None = None) -> Tensor:
    array = np.asarray(value, dtype)
    return Tensor(array.dtype.name, array.shape, array)


def of_sizes(sizes: Sequence[Size], dtype: str = "int64") -> Tensor:
    array = np.empty(len(sizes), object)
    for index, size in enumerate(sizes):
        array[index] = simplify(size)
    is_free = any(isinstance(each, ir.Expr) for each in array)
    return Tensor(dtype, array.shape, array if is_free else array.astype(dtype))


def of_size(size: Size) -> Tensor:
    return of_sizes([size]).reshape([])


def sizes_in(x: Tensor) -> list[Size]:
    """Its elements. If those come from an input's, the caller has made sure that none is negative."""
    if x.known is not None:
        return x.known.reshape(-1).tolist()
    if not isinstance(count := x.size, int):
        raise unsupported("the number of axes must be fixed")
    sizes = [current().new_size() for _ in range(count)]
    if sizes:
        shape = current().emit(R.tensor_to_shape(x.astype("int64").reshape([count]).expr))
        current().match(shape, relax.ShapeType(sizes))
    return sizes


def numbers_in(x: Tensor, what: str) -> list[Any]:
    if x.constant is None and not is_same(x.size, 0):
        raise unsupported(f"its input {what} must be a constant")
    return [] if x.constant is None else x.constant.reshape(-1).tolist()


def wrap(var: ir.Var) -> Tensor:
    if (shape := graph.shape_of(var)) is None:
        raise unsupported("TVM cannot work out the shape of its result")
    return Tensor(graph.dtype_of(var), shape, None, var)


def emit(call: ir.Expr) -> Tensor:
    result = wrap(current().emit(call))
    is_empty = is_static(result.shape) and 0 in result.shape  # TVM divides by sizes to schedule a kernel
    return constant(np.zeros(result.shape, result.dtype)) if is_empty else result


def emit_all(call: ir.Expr) -> list[ir.Var]:
    whole = current().emit(call)
    return [current().emit(relax.TupleGetItem(whole, index)) for index in range(len(whole.ty.fields))]


def _folded(array: np.ndarray, dtype: str) -> Tensor:
    if array.dtype != object:
        return constant(array, dtype)
    flat = of_sizes(list(array.flat), dtype).known
    return Tensor(dtype, array.shape, np.reshape(flat, array.shape))  # type: ignore[arg-type]


def _may_fold(operands: Sequence[Tensor], shape: Sequence[Size]) -> bool:
    if all(each.constant is not None for each in operands):
        return True
    return all(each.known is not None and not each.is_float for each in operands) and (
        math.prod(shape) <= _MOST_SIZES
    )


def _map(function: Callable[..., Size], dtype: str, *operands: Tensor) -> Tensor:
    def as_expr(element: Any) -> ir.Expr:
        return tirx.IntImm("bool", int(element)) if isinstance(element, bool | np.bool_) else prim(element)

    elements = np.broadcast(*(np.asarray(each.known) for each in operands))
    return of_sizes([function(*map(as_expr, each)) for each in elements], dtype).reshape(elements.shape)


def common_shape(*shapes: Sequence[Size]) -> list[Size]:
    """What these broadcast to. A free size is never taken for a 1 that is to be repeated."""
    common: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if not is_same(simplify(size), 1) and (is_same(common[axis], 1) or isinstance(size, int)):
                common[axis] = size
    return common


def _aligned(x: Tensor, shape: Sequence[Size]) -> Tensor:
    pairs = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    return x.fit([1 if is_same(simplify(own), 1) else size for own, size in pairs])


def _elementwise(
    op: Callable, fold: Callable | None, on_sizes: Callable | None, operands: Sequence[Tensor], dtype: str
) -> Tensor:
    shape = common_shape(*(each.shape for each in operands))
    operands = [_aligned(each, shape) for each in operands]
    if fold and all(each.constant is not None for each in operands):
        with np.errstate(all="ignore"):
            return constant(fold(*(each.constant for each in operands)), dtype)
    if on_sizes and _may_fold(operands, shape):
        return _map(on_sizes, dtype, *operands)
    return emit(op(*(each.expr for each in operands)))


def _binary(
    op: Callable, fold: Callable, on_sizes: Callable | None, a: Tensor, b: Any, dtype: str = ""
) -> Tensor:
    b = b if isinstance(b, Tensor) else constant(b, a.dtype)
    if a.dtype != b.dtype:
        raise invalid(f"it mixes {a.dtype} and {b.dtype}")
    return _elementwise(op, fold, on_sizes, [a, b], dtype or a.dtype)


def unary(op: Callable, fold: Callable | None, x: Tensor, dtype: str = "") -> Tensor:
    return _elementwise(op, fold, None, [x], dtype or x.dtype)


def equal(a: Tensor, b: Any) -> Tensor:
    return _binary(R.equal, np.equal, tirx.EQ, a, b, "bool")


def maximum(a: Tensor, b: Any) -> Tensor:
    """What it makes of NaN depends on the target."""
    return _binary(R.maximum, np.maximum, larger, a, b)


def minimum(a: Tensor, b: Any) -> Tensor:
    return _binary(R.minimum, np.minimum, smaller, a, b)


def power(a: Tensor, b: Any) -> Tensor:
    return _binary(R.power, np.power, None, a, b)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    dtype = (a if isinstance(a, Tensor) else b).dtype
    a, b = (each if isinstance(each, Tensor) else constant(each, dtype) for each in (a, b))
    if condition.constant is not None and (condition.constant.all() or not condition.constant.any()):
        chosen = a if condition.constant.all() else b
        return chosen.broadcast_to(common_shape(condition.shape, a.shape, b.shape))
    return _elementwise(R.where, np.where, tirx.Select, [condition, a, b], dtype)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    require(len({part.ndim for part in parts}) == 1, "operands of one rank")
    shape = [
        next((n for n in sizes if isinstance(n, int)), sizes[0])
        for sizes in zip(*(p.shape for p in parts), strict=True)
    ]
    parts = [part.fit(replaced(shape, axis, part.shape[axis])) for part in parts]
    parts = [part for part in parts if not is_same(part.shape[axis], 0)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(part.known is not None for part in parts):
        return _folded(np.concatenate([part.known for part in parts], axis), parts[0].dtype)
    return emit(R.concat([part.expr for part in parts], axis))


def arange(count: Size) -> Tensor:
    count = simplify(count)
    if isinstance(count, int):
        return constant(np.arange(count, dtype=np.int64))
    return emit(R.arange(prim(0), count, prim(1), "int64")).reshape([count])


def full(shape: Sequence[Size], value: Any, dtype: str) -> Tensor:
    return constant(value, dtype).broadcast_to(shape)


def check(holds: Tensor, requirement: str, error: str = "ValueError") -> None:
    """Requires every element to be true. The model runs on even if one is not, and must be safe then."""
    if holds.constant is not None:
        require(bool(holds.constant.all()), requirement)
    elif holds.known is not None and all(map(current().is_given_by_inputs, holds.known.flat)):
        require(functools.reduce(tirx.And, [e for e in holds.known.flat if not proves(e)]), requirement)
    else:
        current().checks.forbid((~holds).expr, Check(error, f"{current().node} needs {requirement}"))
