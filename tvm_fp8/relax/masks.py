"""Reads what a graph does to attention's logits as a causal flag, a window, and a bias for what is left.

A flag is taken only from arithmetic on positions, so it holds for every input.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, relax
from tvm.relax import op as R

from . import graph, views
from .views import Axes, Size

HIDES = -1e4  # what a graph adds or fills in to hide a key is at most this
_LEAST_BIAS = -(2.0**90)  # the least that the kernels take, which swallows any logit
_COMPARISONS = {"greater_equal": (1, 0), "greater": (1, -1), "less_equal": (-1, 0), "less": (-1, -1)}


class Declined(Exception):
    """Why a kernel cannot take an attention."""


class Term(NamedTuple):
    """A tensor, with its axes as digits of the logits' (batch, heads, queries, keys)."""

    value: ir.Expr
    axes: Axes


class Step(NamedTuple):
    """The term is added to the logits. With a `fill`, it is a condition that keeps or replaces them."""

    term: Term
    fill: float | None = None
    shows: bool = True

    @property
    def key(self) -> tuple:
        return self.term.value, *map(tuple, self.term.axes), self.fill, self.shows


class Condition(NamedTuple):
    term: Term
    shows: bool  # whether a key is seen where the term is true, or where it is false


class Hiding(NamedTuple):
    """`fill` is added to a logit unless all the conditions show its key."""

    conditions: Sequence[Condition]
    fill: float


class Bound(NamedTuple):
    """by_query * query + by_key * key + number. As a condition, it says that this is not negative."""

    by_query: int
    by_key: int
    number: int

    def plus(self, other: "Bound", times: int) -> "Bound":
        return Bound(*(own + times * its for own, its in zip(self, other, strict=True)))


class Mask(NamedTuple):
    causal: bool = False
    window: int | None = None
    bias: ir.Expr | None = None  # float32, and (batch or 1, heads or 1, queries or 1, keys)
    spans: ir.Expr | None = None  # for each sequence, its first key with a bias, and the end of those seen

    def __str__(self) -> str:
        parts = {
            "causal": self.causal,
            f"a window of {self.window}": self.window,
            "padding as lengths": self.spans is not None,
            "a general mask or bias": self.bias is not None and self.spans is None,
        }
        return ", ".join(text for text, is_set in parts.items() if is_set) or "no mask"


class MaskReader:
    """For logits of one shape. `visit` gives a value of the old graph in the one that `builder` writes."""

    def __init__(
        self,
        shape: Sequence[Any],
        bindings: graph.Bindings,
        builder: relax.BlockBuilder,
        visit: Callable[[ir.Expr], ir.Expr],
    ) -> None:
        self.shape, self.own = list(shape), views.own_axes(shape)
        self.bindings, self.builder, self.visit = bindings, builder, visit

    def _behind_views(self, term: Term) -> tuple[Term, ir.Expr]:
        *_, last = views.sources(*term, self.bindings)
        return Term(*last), self.bindings.get(last[0], last[0])

    def _operands(self, call: ir.Call, axes: Axes) -> list[Term]:
        return [Term(each, views.broadcast_from(axes, each)) for each in call.args]

    def _number(self, term: Term) -> float | None:
        return views.number_behind(term.value, self.bindings)

    def _parts(self, steps: Sequence[Step]) -> Iterator[Term | Hiding]:
        for term, fill, shows in steps:
            if fill is None:
                yield from self._added(term)
            else:
                yield Hiding(list(self._conditions(term, shows)), min(fill, _LEAST_BIAS))

    def _added(self, term: Term) -> Iterator[Term | Hiding]:
        behind, value = self._behind_views(term)
        name = graph.op_name(value)
        if self._number(term) == 0:
            return
        if name == "add":
            for operand in self._operands(value, behind.axes):
                yield from self._added(operand)
            return
        if name == "where":
            condition, *choices = self._operands(value, behind.axes)
            numbers = [self._number(each) for each in choices]
            for shows, (kept, fill) in ((True, numbers), (False, numbers[::-1])):
                if kept == 0 and fill is not None and fill <= HIDES:
                    yield Hiding(list(self._conditions(condition, shows)), fill)
                    return
        if (tensor := graph.constant_value(value)) is not None and behind.value.ty.ndim:
            array = tensor.numpy().astype("float32")
            if len(fills := np.unique(array[array != 0])) == 1 and fills[0] <= HIDES:
                yield Hiding([Condition(Term(relax.const(array == 0), behind.axes), True)], float(fills[0]))
                return
        yield term

    def _is_flag(self, term: Term) -> bool:
        """Whether it holds only zeros and ones."""
        behind, value = self._behind_views(term)
        if graph.dtype_of(term.value) == "bool" or self._number(term) in (0, 1):
            return True
        if (tensor := graph.constant_value(value)) is not None:
            return bool(np.isin(tensor.numpy(), (0, 1)).all())
        name = graph.op_name(value)
        keeps = name in ("astype", "bitwise_and", "bitwise_or", "multiply", "where")
        return keeps and all(map(self._is_flag, self._operands(value, behind.axes)))

    def _conditions(self, term: Term, shows: bool) -> Iterator[Condition]:
        """Takes a conjunction apart."""
        behind, value = self._behind_views(term)
        name, number = graph.op_name(value), self._number(term)
        if number is not None and bool(number) == shows:
            return
        is_logic = name.startswith(("logical_", "bitwise_")) or name in (
            "astype",
            "multiply",
            "where",
            "equal",
        )
        operands = self._operands(value, behind.axes) if is_logic else []
        parts: list[Term] = []
        if operands and all(map(self._is_flag, operands)):
            last = self._number(operands[-1])
            if name in (
                ("logical_and", "bitwise_and", "multiply") if shows else ("logical_or", "bitwise_or")
            ):
                parts = operands
            elif name == "astype" or (name == "where" and last == 0 and shows):
                parts = operands[:2]
            elif name == "where" and last == 0 and self._number(operands[1]) == 1:
                parts = operands[:1]
            elif name == "logical_not" or (name, last) in (("logical_xor", 1), ("equal", 0)):
                parts, shows = operands[:1], not shows
        for part in parts:
            yield from self._conditions(part, shows)
        if not parts:
            yield Condition(term, shows)

    def _along(self, axes: Axes) -> Bound | None:
        for axis, bound in ((2, Bound(1, 0, 0)), (3, Bound(0, 1, 0))):
            if views.joined(axes) == self.own[axis]:
                return bound
        return None

    def _position(self, term: Term) -> Bound | None:
        """Integer arithmetic on the places of a query and a key."""
        behind, value = self._behind_views(term)
        name, tensor = graph.op_name(value), graph.constant_value(value)
        if graph.dtype_of(term.value) not in ("int32", "int64"):
            return None
        if (number := self._number(term)) is not None:
            return Bound(0, 0, int(number)) if abs(number) < 2**30 else None
        if name == "arange":
            start, _, step = graph.integers(relax.Tuple(list(value.args)))
            along = self._along(behind.axes)
            return along._replace(number=start) if along and start is not None and step == 1 else None
        if tensor is not None:
            places, along = tensor.numpy().ravel(), self._along(behind.axes)
            return along._replace(number=int(places[0])) if along and (np.diff(places) == 1).all() else None
        if name in ("add", "subtract"):
            left, right = map(self._position, self._operands(value, behind.axes))
            return left and right and left.plus(right, 1 if name == "add" else -1)
        return None

    def _bounds(self, condition: Condition) -> list[Bound] | None:
        """What it asks of positions, if it asks nothing else."""
        behind, value = self._behind_views(condition.term)
        name, tensor = graph.op_name(value), graph.constant_value(value)
        if name in _COMPARISONS:
            left, right = map(self._position, self._operands(value, behind.axes))
            if not (left and right):
                return None
            sign, margin = _COMPARISONS[name]
            bound = Bound(0, 0, margin).plus(left, sign).plus(right, -sign)
            return [bound if condition.shows else Bound(0, 0, -1).plus(bound, -1)]
        if tensor is None:
            return None
        is_seen = tensor.numpy().astype(bool) == condition.shows
        if is_seen.all():
            return []
        if not is_seen.any() or views.joined(behind.axes) != views.joined(self.own[2:]):
            return None
        is_seen, (queries, keys) = is_seen.reshape(self.shape[2:]), np.indices(self.shape[2:])
        ahead = keys - queries
        least, most = int(ahead[is_seen].min()), int(ahead[is_seen].max())
        is_a_band = np.array_equal(is_seen, (least <= ahead) & (ahead <= most))
        return [Bound(1, -1, most), Bound(-1, 1, -least)] if is_a_band else None

    def _always_holds(self, bound: Bound) -> bool:
        least: float = bound.number
        for factor, size in zip(bound, self.shape[2:], strict=False):
            if factor < 0:
                least += factor * (size - 1 if isinstance(size, int) else math.inf)
        return least >= 0

    def _flags(self, bounds: Sequence[Bound]) -> Mask | None:
        """With the kernels' causal flag, the last query sees the last key."""
        queries, keys = self.shape[2:]
        is_static = isinstance(queries, int) and isinstance(keys, int)
        if not (keys >= queries if is_static else Size.of(queries) == Size.of(keys)):
            return None
        past = keys - queries if is_static else 0
        windows = [each.number + past + 1 for each in bounds if each[:2] == (-1, 1)]
        causal = [each for each in bounds if each == (1, -1, past)]
        if not causal or len(causal) + len(windows) < len(bounds) or min(windows, default=1) < 1:
            return None
        return Mask(True, min(windows, default=None))

    def read(self, steps: Sequence[Step], ignores_padding: bool) -> Mask:
        """A finite fill gives a query that sees no key the mean of all values, which flags would not.

        With `ignores_padding`, such a query is padding, and gets zeros as from torch's own attention.
        """
        parts = list(self._parts(steps))
        terms = [each for each in parts if isinstance(each, Term)]
        positional, others, bounds = list[Hiding](), list[Hiding](), list[Bound]()
        for hiding in (each for each in parts if isinstance(each, Hiding)):
            for condition in hiding.conditions:
                found = self._bounds(condition)
                binding = list(itertools.filterfalse(self._always_holds, found or ()))
                if found is None or binding:
                    (positional if binding else others).append(Hiding([condition], hiding.fill))
                bounds += binding
        is_exact = not (terms or others) or all(each.fill == -math.inf for each in positional)
        flags = self._flags(bounds) if is_exact or ignores_padding else None
        if flags:
            hidings = others if is_exact else [each._replace(fill=-math.inf) for each in others]
        else:
            hidings = [each for each in parts if isinstance(each, Hiding)] if positional else others
        mask = flags or Mask()
        if (bias := self._bias(terms, hidings)) is None:
            return mask
        is_by_key = all(Size.of(size) == views.ONE for size in (graph.shape_of(bias) or [])[1:3])
        # In a window, a query may see none of the keys before the end, and then needs those after it.
        has_spans = is_by_key and (
            not mask.window or (not terms and all(each.fill == -math.inf for each in hidings))
        )
        if not has_spans:
            return mask._replace(bias=bias)
        bias = self.builder.emit(R.broadcast_to(bias, relax.ShapeExpr([self.shape[0], 1, 1, self.shape[3]])))
        return mask._replace(bias=bias, spans=self._spans(bias))

    def _as_logits(self, term: Term) -> ir.Expr:
        """The term with the logits' four axes, each of size 1 where it repeats."""
        for source, axes in reversed(list(views.sources(*term, self.bindings))):
            for kept in itertools.product((False, True), repeat=4):
                if views.covers(axes, list(itertools.compress(self.own, kept))):
                    shape = [size if is_kept else 1 for size, is_kept in zip(self.shape, kept, strict=True)]
                    return views.gathered(self.visit(source), axes, shape, self.builder)
        raise Declined("its mask repeats over only a part of an axis")

    def _bias(self, terms: Sequence[Term], hidings: Sequence[Hiding]) -> ir.Expr | None:
        addends, zero = [R.astype(self._as_logits(term), "float32") for term in terms], _float(0)
        for fill in dict.fromkeys(each.fill for each in hidings):
            addend = zero
            for term, shows in (
                each for hiding in hidings if hiding.fill == fill for each in hiding.conditions
            ):
                choices = (addend, _float(fill)) if shows else (_float(fill), addend)
                addend = R.where(R.astype(self._as_logits(term), "bool"), *choices)
            addends += [addend] * (addend is not zero)
        if not addends:
            return None
        bias = self.builder.emit(sum(addends[1:], addends[0]))
        is_huge = R.logical_and(R.less(bias, _float(_LEAST_BIAS)), R.greater(bias, _float(-math.inf)))
        shape = [*(graph.shape_of(bias) or [])[:3], self.shape[3]]
        return self.builder.emit(
            R.broadcast_to(R.where(is_huge, _float(_LEAST_BIAS), bias), relax.ShapeExpr(shape))
        )

    def _spans(self, bias: ir.Expr) -> ir.Expr:
        """A sequence that hides all its keys keeps them all, since it may take their mean."""
        batch, _, _, keys = self.shape
        bias = self.builder.emit(R.reshape(bias, relax.ShapeExpr([batch, keys])))
        places = R.astype(R.arange(0, keys, 1, "int64"), "int32")
        zero, one, every = (relax.const(each, "int32") for each in (0, 1, 2**31 - 1))  # which kernels clamp
        first = R.min(R.where(R.equal(bias, _float(0)), every, places), [1], True)
        end = self.builder.emit(
            R.max(R.where(R.less_equal(bias, _float(HIDES)), zero, places + one), [1], True)
        )
        return self.builder.emit(R.concat([first, R.where(R.equal(end, zero), every, end)], 1))


def _float(value: float) -> ir.Expr:
    return relax.const(value, "float32")
