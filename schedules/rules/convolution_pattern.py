"""Recognises a convolution in a sum: its image and filters, their layouts, and the window."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm import ir, sym, tirx

from ...support.search import find
from ..core.windows import Slide, Window, fits
from .sums import NotAMatmul, Sum, has, require, require_exact, same, substitute, under_casts

_LARGE_SIDE = 2**20  # stands for a free side while the padding is worked out


@dataclass(frozen=True)
class Convolution:
    """Each order lists a tensor's axes as the kernels need them, with the channels last."""

    x: ir.Var
    w: ir.Var
    window: Window
    x_order: list[int]
    w_order: list[int]
    out_order: list[int]


def _guarded_load(factor: ir.Expr) -> tuple[ir.TensorLoad, list[ir.Expr]]:
    """A factor's load, and the conditions without which it is zero."""
    (value, casts), conditions = under_casts(factor), list[ir.Expr]()
    while not isinstance(value, ir.TensorLoad):
        if isinstance(value, tirx.Select):
            condition, value, otherwise = value.condition, value.true_value, value.false_value
        else:
            is_choice = isinstance(value, ir.Call) and getattr(value.op, "name", "").endswith("if_then_else")
            require(is_choice, "an operand is computed inside the sum: store its values first")
            condition, value, otherwise = value.args
        zero = under_casts(otherwise)[0]
        require(isinstance(zero, tirx.FloatImm | tirx.IntImm) and not zero.value, "its padding is not zero")
        value, more = under_casts(value)
        casts, conditions = casts + more, [*conditions, *_conjuncts(condition)]
    require_exact(value, casts)
    return value, conditions


def _conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    return (
        [*_conjuncts(condition.a), *_conjuncts(condition.b)]
        if isinstance(condition, tirx.And)
        else [condition]
    )


def _wide(value: ir.Expr) -> ir.Expr:
    return value.astype("int64")


def _margin(condition: ir.Expr) -> ir.Expr:
    """It is negative just where the condition fails."""
    require(isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE), "its padding follows no bound")
    less, more = (condition.a, condition.b)[:: 1 if isinstance(condition, tirx.LT | tirx.LE) else -1]
    return _wide(more - less) - int(isinstance(condition, tirx.LT | tirx.GT))


def _orders(rank: int) -> Iterator[list[int]]:
    yield list(range(rank))
    yield [0, *range(2, rank), 1]


class _Reader:
    def __init__(self, found: Sum) -> None:
        self.extents: Mapping[ir.Var, ir.Expr] = found.extents
        self.found, self.analyzer = found, sym.Analyzer()
        for var, extent in found.extents.items():
            self.analyzer.bind(var, ir.Range.from_min_extent(tirx.const(0, var.ty.dtype), extent))

    def are_equal(self, left: ir.Expr, right: ir.Expr) -> bool:
        return self.analyzer.can_prove_equal(_wide(left), _wide(right))

    def number(self, value: ir.Expr, values: Mapping[ir.Var, int]) -> int:
        """The constant that `value` is at these values, with zero for any other axis."""
        known = sym.Analyzer().simplify(substitute(value, dict.fromkeys(self.extents, 0) | dict(values)))
        require(isinstance(known, tirx.IntImm), "its stride, dilation or padding is not a constant")
        return known.value

    def is_axis(self, load: ir.TensorLoad, place: int, axis: ir.Var) -> bool:
        return self.are_equal(load.indices[place], axis) and same(
            [load.source.shape[place]], [self.extents[axis]]
        )

    def slide(self, index: ir.Expr, size: ir.Expr, axis: ir.Var, tap: ir.Var) -> Slide:
        """How the window moves along one axis of the image, which has this size."""
        start, taps = self.number(index, {}), self.number(self.extents[tap], {})
        stride, dilation = (max(self.number(index, {var: 1}) - start, 1) for var in (axis, tap))
        is_affine = self.are_equal(index, _wide(axis) * stride + _wide(tap) * dilation + start)
        require(is_affine, "its image is not read by a stride and a dilation")
        free, last = (
            find(size, ir.Var),
            (_wide(self.extents[axis]) - 1) * stride + start + (taps - 1) * dilation,
        )
        sides = (dict.fromkeys(free, _LARGE_SIDE + more) for more in range(stride if free else 1))
        slide = Slide(
            taps, stride, dilation, -start, max(self.number(last + 1 - _wide(size), x) for x in sides)
        )
        require(
            self.are_equal(slide.outputs(_wide(size)), self.extents[axis]), "its padding is not a constant"
        )
        return slide

    def check_padding(
        self, x: ir.TensorLoad, places: Sequence[int], window: Window, guards: list[ir.Expr]
    ) -> None:
        """The guards must be the image's bounds: each that a window passes, and no other that can fail."""
        margins = [_margin(each) for each in guards if not self.analyzer.can_prove(each)]
        for place, slide in zip(places, window, strict=True):
            index, size = _wide(x.indices[place]), _wide(x.source.shape[place])
            for bound, padding in ((index, slide.before), (size - 1 - index, slide.after)):
                left = [each for each in margins if not self.are_equal(each, bound)]
                require(padding <= 0 or len(left) < len(margins), f"it reads past an edge of {x.source.name}")
                margins = left
        require(not margins, "its padding follows no bound")

    def filter_order(self, w: ir.TensorLoad, axes: Sequence[ir.Var]) -> list[int]:
        order: list[int] = []
        for axis in axes:
            places = (x for x in range(len(w.indices)) if x not in order and self.is_axis(w, x, axis))
            require(
                (place := next(places, None)) is not None, f"{w.source.name} is not indexed by its axes alone"
            )
            order.append(place or 0)
        return order

    def read(self, image: ir.Expr, filters: ir.Expr, x_order: list[int], out_order: list[int]) -> Convolution:
        (x, guards), (w, others) = _guarded_load(image), _guarded_load(filters)
        batch, *sides, column = (self.found.axes[place] for place in out_order)
        has_its_axes = len(x.indices) == len(w.indices) == len(self.found.reduced) + 1 == len(x_order)
        require(
            has_its_axes and not others and self.is_axis(x, 0, batch), "it is not an image and its filters"
        )
        taps, rest = [], list(self.found.reduced)
        for place in x_order[1:]:
            # An axis with one value may have been simplified away.
            named = [each for each in rest if has(find(x.indices[place], ir.Var), each)]
            own = named or [each for each in rest if same([self.extents[each]], [1])]
            require(own, "it is depthwise, or does not sum over its channels")
            taps.append(own[0])
            rest = [each for each in rest if not each.same_as(own[0])]
        require(
            self.is_axis(x, x_order[-1], taps[-1]), "it is grouped, or does not sum over all its channels"
        )
        window = tuple(
            self.slide(x.indices[place], x.source.shape[place], side, tap)
            for place, side, tap in zip(x_order[1:-1], sides, taps, strict=False)
        )
        require(fits(window), "its window is too large")
        self.check_padding(x, x_order[1:-1], window, guards)
        return Convolution(
            x.source, w.source, window, x_order, self.filter_order(w, [column, *taps]), out_order
        )


def convolution_in(found: Sum) -> Convolution:
    """Its image and its output may have the channels first or last, and its filters any order of axes."""
    rank, reader, reasons = len(found.axes), _Reader(found), []
    require(rank in (3, 4), "it sums over several axes, and is no convolution in one or two dimensions")
    require(len(found.factors) == 2, "it is not a product of two operands, each cast to float32")
    require(
        all(isinstance(x := found.extents[each], tirx.IntImm) and x.value for each in found.reduced),
        "K is symbolic or empty",
    )
    image, filters = sorted(
        found.factors, key=lambda each: -sum(has(find(each, ir.Var), x) for x in found.axes)
    )
    for out_order in _orders(rank):
        for x_order in _orders(rank):
            try:
                return reader.read(image, filters, x_order, out_order)
            except NotAMatmul as reason:
                reasons.append(reason)
    # The reason that counts is that of the layout in which the filters have the output's channels.
    raise reasons[0 if has(find(filters, ir.Var), found.axes[-1]) else -1]
