"""Follows a tensor's elements back through reshapes, transposes, broadcasts and slices.

An index along an axis is a number in a mixed radix, whose digits each count something in the tensor that
the walk started from. A reshape regroups the digits, and a transpose reorders them.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from . import graph

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


@dataclasses.dataclass(frozen=True)
class Size:
    """A number times symbolic factors."""

    number: int = 1
    symbols: tuple[str, ...] = ()
    values: tuple[Any, ...] = dataclasses.field(default=(), compare=False)  # of the symbols

    @classmethod
    def of(cls, *sizes: Any) -> "Size":
        return math.prod(map(_size, sizes), start=cls())

    def __mul__(self, other: "Size") -> "Size":
        pairs = zip(self.symbols + other.symbols, self.values + other.values, strict=True)
        ordered = sorted(pairs, key=lambda pair: pair[0])
        return Size(self.number * other.number, *map(tuple, zip(*ordered, strict=True)))

    def over(self, other: "Size") -> "Size | None":
        """The quotient, if it is whole."""
        if not other.number or self.number % other.number or Counter(other.symbols) - Counter(self.symbols):
            return None
        left = tuple((Counter(self.symbols) - Counter(other.symbols)).elements())
        values = dict(zip(self.symbols, self.values, strict=True))
        return Size(self.number // other.number, left, tuple(values[each] for each in left))

    @property
    def value(self) -> Any:
        """An int if it is static."""
        return math.prod(self.values, start=self.number)


ONE = Size()


def _size(size: Any) -> Size:
    if isinstance(size, int | tirx.IntImm):
        return Size(int(size))
    if isinstance(size, tirx.Mul):
        return _size(size.a) * _size(size.b)
    return Size(1, (f"{size} {[hash(each) for each in tirx.analysis.undefined_vars(size)]}",), (size,))


@dataclasses.dataclass(frozen=True)
class Digit:
    """Each step of it moves `unit` elements in the first tensor. A slice takes `count` steps from `start`."""

    size: Size
    unit: Size
    count: Size
    start: int = 0

    @property
    def is_whole(self) -> bool:
        return self.size == self.count


Axes = list[list[Digit]]


def joined(axes: Sequence[Sequence[Digit]]) -> list[Digit]:
    """All the digits, with neighbours that count as one merged."""
    digits: list[Digit] = []
    for low in (digit for axis in axes for digit in axis):
        high = digits[-1] if digits else None
        follows = high and low.is_whole and (high.count == ONE or high.unit == low.size * low.unit)
        if high and follows and (high.is_whole or not low.size.symbols):
            start = high.start * low.size.number
            digits[-1] = Digit(high.size * low.size, low.unit, high.count * low.size, start)
        else:
            digits.append(low)
    return digits


def _split(digit: Digit, high: Size) -> tuple[Digit, Digit] | None:
    low = digit.size.over(high)
    if low is None or (count := digit.count.over(low)) is None:
        return None
    if digit.start and (low.symbols or digit.start % low.number):
        return None
    return Digit(high, digit.unit * low, count, digit.start // low.number), Digit(low, digit.unit, low)


def regrouped(digits: Sequence[Digit], shape: Sequence[Any]) -> Axes | None:
    waiting, axes = list(digits), Axes()
    for size in shape:
        left = Size.of(size)
        axes.append([])
        while left != ONE:
            if not waiting:
                return None
            if (rest := left.over(waiting[0].size)) is not None:
                left = rest
                axes[-1].append(waiting.pop(0))
            elif parts := _split(waiting[0], left):
                waiting[:1] = parts
            else:
                return None
    return None if waiting else axes


def own_axes(shape: Sequence[Any]) -> Axes:
    """The axes of the tensor that a walk starts from."""
    sizes = [Size.of(size) for size in shape]
    units = [Size.of(*shape[axis + 1 :]) for axis in range(len(shape))]
    return [[Digit(size, unit, size)] * (size != ONE) for size, unit in zip(sizes, units, strict=True)]


def broadcast_from(axes: Axes, operand: ir.Expr) -> Axes:
    shape = graph.shape_of(operand) or []
    pairs = zip(axes[len(axes) - len(shape) :], shape, strict=True)
    return [[] if Size.of(size) == ONE else digits for digits, size in pairs]


def _unsliced(axes: Axes, call: ir.Call) -> Axes | None:
    lists = [graph.integers(each) for each in call.args[1:]]
    if len(lists[0]) != 1 or lists[3:] not in ([], [[1]]):
        return None
    (axis,), (start,) = lists[:2]
    if axis is None or start is None or start < 0:
        return None
    first, *inner = joined([axes[axis]]) or [Digit(ONE, ONE, ONE)]
    step = math.prod((digit.size for digit in inner), start=ONE)
    size = Size.of((graph.shape_of(call.args[0]) or [])[axis]).over(step)
    if size is None or size.symbols or step.symbols or start % step.number:
        return None
    whole = list(axes)
    whole[axis] = [Digit(size, first.unit, first.count, first.start + start // step.number), *inner]
    return whole


def through(value: ir.Expr, axes: Axes) -> Axes | None:
    """The axes of a view's operand. None if `value` is no view, or if they cannot be told."""
    name = graph.op_name(value)
    if not name or not value.args or (shape := graph.shape_of(value.args[0])) is None:
        return None
    if name in RESHAPES:
        return regrouped(joined(axes), shape)
    if name == "permute_dims":
        order = value.attrs.axes or range(len(shape) - 1, -1, -1)
        places = [int(axis) % len(shape) for axis in order]
        return [axes[places.index(axis)] for axis in range(len(shape))]
    if name == "broadcast_to":
        return broadcast_from(axes, value.args[0])
    return _unsliced(axes, value) if name == "strided_slice" else None


def sources(expr: ir.Expr, axes: Axes | None, bindings: graph.Bindings) -> Iterator[tuple[ir.Expr, Axes]]:
    """`expr`, and then each tensor that it is a view of, with their axes."""
    while axes is not None:
        yield expr, axes
        if (value := bindings.get(expr)) is None:
            return
        if isinstance(value, ir.Var):
            expr = value
        elif (axes := through(value, axes)) is not None:
            expr = value.args[0]


def reshaped(x: ir.Expr, shape: Sequence[Any]) -> ir.Expr:
    is_same = [*map(Size.of, graph.shape_of(x) or ())] == [*map(Size.of, shape)]
    return x if is_same and x.ty.ndim == len(shape) else R.reshape(x, relax.ShapeExpr(list(shape)))


def gathered(source: ir.Expr, axes: Axes, shape: Sequence[Any], builder: relax.BlockBuilder) -> ir.Expr:
    """The elements of `source` in the order of the first tensor, by at most one slice and one transpose.

    `shape` leaves out what a broadcast has repeated.
    """
    digits, value = joined(axes), source
    if not all(digit.is_whole for digit in digits) or _order(digits) != sorted(_order(digits)):
        value = builder.emit(reshaped(value, [digit.size.value for digit in digits]))
        for axis, digit in enumerate(digits):
            if not digit.is_whole:
                bounds = [digit.start], [digit.start + digit.count.number]
                value = builder.emit(R.strided_slice(value, [axis], *bounds, assume_inbound=True))
        if (order := _order(digits)) != sorted(order):
            value = builder.emit(R.permute_dims(value, order))
    return builder.normalize(reshaped(value, shape))


def _order(digits: Sequence[Digit]) -> list[int]:
    """The digits' places, with the most significant first. Each unit divides all greater ones."""
    moving = [place for place, digit in enumerate(digits) if digit.count != ONE]
    ranked = iter(
        sorted(moving, key=lambda at: (len(digits[at].unit.symbols), digits[at].unit.number), reverse=True)
    )
    return [next(ranked) if place in moving else place for place in range(len(digits))]


def covers(axes: Axes, expected: Axes) -> bool:
    """Whether they count the same elements of the first tensor, in whatever order."""
    digits = joined(axes)
    taken = (digits[place] for place in _order(digits) if digits[place].count != ONE)
    return joined([[Digit(each.count, each.unit, each.count) for each in taken]]) == joined(expected)


def columns(expr: ir.Expr, bindings: graph.Bindings) -> tuple[ir.Expr, int, int] | None:
    """If `expr` is a run of heads in a wider tensor: that tensor, the first head, and all its heads."""
    *rows, heads, width = shape = graph.shape_of(expr) or []
    found, own = None, own_axes(shape)
    for source, axes in sources(expr, own, bindings):
        whole = Size.of(*graph.shape_of(source) or ()).over(Size.of(*rows, width))
        if whole is None or whole.symbols or whole.number <= heads:
            continue
        if (regular := regrouped(joined(axes), [*rows, whole.number, width])) is None:
            continue
        run, *others = joined([regular.pop(-2)])
        is_a_run = not others and run.count == Size(heads) and (heads == 1 or run.unit == Size(width))
        if is_a_run and [joined([axis]) for axis in regular] == [*own[:-2], own[-1]]:
            found = source, run.start, whole.number
    return found


def number_behind(expr: ir.Expr, bindings: graph.Bindings) -> float | None:
    """The value of a constant that fills the tensor."""
    while graph.op_name(value := bindings.get(expr, expr)) in (*RESHAPES, "broadcast_to", "permute_dims"):
        expr = value.args[0]
    if graph.op_name(value) in ("zeros", "ones"):
        return float(graph.op_name(value) == "ones")
    return graph.number(value)


def multiple_of(value: ir.Expr, bindings: graph.Bindings) -> tuple[ir.Expr, float] | None:
    """For a tensor that is multiplied or divided by a constant: the tensor, and the factor."""
    name = graph.op_name(value)
    for place in {"multiply": (0, 1), "divide": (0,)}.get(name, ()):
        x, number = value.args[place], number_behind(value.args[1 - place], bindings)
        if number and math.isfinite(number) and tvm_ffi.structural_equal(x.ty, value.ty):
            return x, number if name == "multiply" else 1 / number
    return None


@mutator
class _Shortener(PyExprMutator):
    def __init__(self, bindings: graph.Bindings) -> None:
        super().__init__()
        self.bindings = bindings

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if graph.op_name(binding.value) == "permute_dims" and (shape := graph.shape_of(binding.var)):
            own = own_axes(shape)
            for source, axes in sources(binding.value.args[0], through(binding.value, own), self.bindings):
                if joined(axes) == joined(own):
                    value = self.builder_.normalize(reshaped(self.visit_expr(source), shape))
                    binding = relax.VarBinding(binding.var, value)
        super().visit_var_binding_(binding)


def cancel_transposes(func: relax.Function) -> relax.Function:
    """A transpose that undoes earlier ones becomes a reshape, which moves nothing."""
    return relax.analysis.remove_all_unused(_Shortener(graph.bindings_of(func)).visit_expr(func))
