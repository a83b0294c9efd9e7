"""Finds `x * cos + rotate_half(x) * sin` on the way into attention, and makes one call of it for q and k."""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import tvm_ffi
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import mutator

from ..ops import AppendHeads, Rotary
from ..schedules.attention.problem import View
from ..schedules.core.tensors import FLOAT_DTYPES
from . import graph, operators, views
from .formulas import Columns, sliced_columns
from .graph import Bindings, dtype_of, last_size, producer, shape_of
from .rewriting import BlockRewriter, rewrite_blocks


class _Embedding(NamedTuple):
    x: ir.Expr
    cos: ir.Expr
    sin: ir.Expr


class _Heads(NamedTuple):
    """An operand of attention, as the embedding of some of a tensor's heads."""

    embedding: _Embedding
    axes: views.Axes | None  # of x, unless its elements lie in the operand's order
    view: View
    heads: int
    width: int
    out_dtype: str


def _origin(expr: ir.Expr, width: int | None, bindings: Bindings) -> Columns:
    """The same values as columns of heads of this width, through any slices and exact casts."""
    whole, start = graph.before_widening(expr, bindings), 0
    while last_size(whole) != width and (part := sliced_columns(bindings.get(whole, whole), bindings)):
        whole, start = graph.before_widening(part.whole, bindings), start + part.start
    return Columns(whole, start, last_size(expr) or 0)


def _are(expr: ir.Expr, expected: Columns, bindings: Bindings) -> bool:
    found = _origin(expr, last_size(expected.whole), bindings)
    return found.whole.same_as(expected.whole) and found[1:] == expected[1:]


def _joined_pair(expr: ir.Expr, bindings: Bindings) -> list[ir.Expr]:
    """The two tensors that it puts side by side, or none."""
    if (call := producer(expr, "concat", bindings)) is None or call.attrs.axis is None:
        return []
    parts = bindings.get(call.args[0], call.args[0])
    is_a_pair = isinstance(parts, relax.Tuple) and len(parts.fields) == 2
    return list(parts.fields) if is_a_pair and graph.is_last_axis([call.attrs.axis], expr) else []


def _is_rotate_half(expr: ir.Expr, x: Columns, bindings: Bindings) -> bool:
    if not (parts := _joined_pair(expr, bindings)):
        return False
    negation, half = bindings.get(parts[0], parts[0]), x.width // 2
    is_negative = graph.op_name(negation) == "negative"
    second, factor = (
        (negation.args[0], -1) if is_negative else views.multiple_of(negation, bindings) or (x, 0)
    )
    return (
        factor == -1
        and _are(second, Columns(x.whole, half, half), bindings)
        and _are(parts[1], Columns(x.whole, 0, half), bindings)
    )


def _embedding(expr: ir.Expr, bindings: Bindings) -> _Embedding | None:
    turned, *copied = _joined_pair(expr, bindings) or [expr]
    if (total := producer(turned, "add", bindings)) is None:
        return None
    terms, width = [producer(term, "multiply", bindings) for term in total.args], last_size(expr) or 0
    for plain, crossed in itertools.permutations([term for term in terms if term is not None], 2):
        for (x, cos), (rotated, sin) in itertools.product(
            *map(itertools.permutations, (plain.args, crossed.args))
        ):
            found = _origin(x, width, bindings)
            rest = Columns(found.whole, found.width, width - found.width)
            if (
                found.start == found.width % 2 == 0
                and tvm_ffi.structural_equal(found.whole.ty.shape, expr.ty.shape)
                and last_size(cos) == last_size(sin) == found.width
                and _is_rotate_half(rotated, found, bindings)
                and all(_are(each, rest, bindings) for each in copied)
            ):
                return _Embedding(found.whole, cos, sin)
    return None


def _table(table: ir.Expr, axes: views.Axes, own: views.Axes, bindings: Bindings) -> ir.Expr | None:
    """Where it is stored, if its rows follow the tokens, or their last axes, and all heads share them."""
    rows = views.joined(views.broadcast_from(axes, table)[:-1])
    if all(rows != views.joined(own[first:-2]) for first in range(len(own) - 1)):
        return None
    stored = graph.before_widening(table, bindings)
    while graph.op_name(value := bindings.get(stored, stored)) in views.RESHAPES:
        if last_size(value.args[0]) != last_size(table):
            break
        stored = graph.before_widening(value.args[0], bindings)
    return stored


def _heads(operand: ir.Expr, bindings: Bindings) -> _Heads | None:
    shape = shape_of(operand) or []
    if dtype_of(operand) not in FLOAT_DTYPES or len(shape) < 3:
        return None
    own, size = views.own_axes(shape), views.Size.of(*shape)
    aliases = collections.ChainMap[ir.Var, ir.Expr]({}, bindings)  # type: ignore[arg-type]
    result, axes = list(views.sources(operand, own, bindings))[-1]
    while (cast := producer(result, "astype", bindings)) is not None and dtype_of(
        cast.args[0]
    ) in FLOAT_DTYPES:
        aliases[result] = cast.args[0]
        result, axes = list(views.sources(operand, own, aliases))[-1]
    is_whole = views.Size.of(*shape_of(result) or ()) == size and views.covers(axes, own)
    if not is_whole or views.joined(axes[-1:]) != own[-1] or not (found := _embedding(result, bindings)):
        return None
    cos, sin = (_table(table, axes, own, bindings) for table in (found.cos, found.sin))
    if cos is None or sin is None or not tvm_ffi.structural_equal(cos.ty, sin.ty):
        return None
    if not {dtype_of(found.x), dtype_of(cos)} <= set(FLOAT_DTYPES) or not isinstance(found.x, ir.Var):
        return None
    # With the embedding taken out, the operand is a view of what went into it.
    aliases[result], (count, width) = found.x, shape[-2:]
    in_order = [
        source
        for source, its_axes in views.sources(found.x, axes, bindings)
        if views.joined(its_axes) == views.joined(own)
    ]
    source, first, all_heads = views.columns(operand, aliases) or ([found.x, *in_order][-1], 0, count)
    order = None if in_order or all_heads > count else axes
    return _Heads(
        _Embedding(source, cos, sin), order, View(first, all_heads), count, width, dtype_of(operand)
    )


def _continues(first: _Heads, second: _Heads) -> bool:
    """Whether one kernel can take both."""
    return (
        all(a.same_as(b) for a, b in zip(first.embedding, second.embedding, strict=True))
        and second.view == (first.view.first_head + first.heads, first.view.all_heads)
        and (first.width, first.out_dtype) == (second.width, second.out_dtype)
    )


def _operands(value: ir.Expr) -> list[ir.Expr]:
    if graph.op_name(value) not in operators.READ_HEADS:
        return []
    return [each for name, each in operators.read_call(value).inputs.items() if name in ("q", "k", "x")]


@mutator
class _Fuser(BlockRewriter):
    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[ir.Expr, tuple[list[_Heads], _Heads]] = {}  # each with those that share its call
        self.calls: dict[int, ir.Var] = {}

    def finds_work(self) -> bool:
        self.parts, self.calls, bindings = {}, {}, self.bindings
        operands = dict.fromkeys(operand for value in bindings.values() for operand in _operands(value))
        run: list[_Heads] = []
        for operand in operands:
            if heads := _heads(operand, bindings):
                if run and _continues(run[-1], heads):
                    run.append(heads)
                elif run and _continues(heads, run[0]):
                    run.insert(0, heads)
                else:
                    run = [heads]
                self.parts[operand] = run, heads
        return bool(self.parts)

    def rewrite(self, call: ir.Call) -> ir.Expr | None:
        if not any(operand in self.parts for operand in _operands(call)):
            return None
        if graph.op_name(call) == operators.APPEND_HEADS and (whole := self._appended(call)) is not None:
            return whole
        args = [self._part(each) if each in self.parts else self.visit_expr(each) for each in call.args]
        return ir.Call(call.op, args, attrs=call.attrs)

    def _source(self, heads: _Heads, rows: list) -> ir.Expr:
        x, shape = self.visit_expr(heads.embedding.x), [*rows, heads.view.all_heads, heads.width]
        x = views.gathered(x, heads.axes, shape, self.builder_) if heads.axes else views.reshaped(x, shape)
        return self.builder_.normalize(x)

    def _appended(self, call: ir.Call) -> ir.Expr | None:
        """The kernel that appends heads to a cache turns them too, if q and k share their tables."""
        op, inputs = operators.read_call(call)
        assert isinstance(op, AppendHeads)
        found = {name: self.parts[inputs[name]][1] for name in "qk" if inputs[name] in self.parts}
        if len(found) < 2 or len({each.embedding[1:] for each in found.values()}) > 1:
            return None
        (_, cos, sin), rows = found["q"].embedding, (shape_of(inputs["q"]) or [])[:-2]
        sources = {name: self._source(heads, rows) for name, heads in found.items()}
        args = [sources[name] if name in sources else self.visit_expr(each) for name, each in inputs.items()]
        parts = {
            name: dataclasses.replace(getattr(op, name), view=heads.view) for name, heads in found.items()
        }
        op = dataclasses.replace(op, **parts)
        return operators.call_of(op, [*args, self.visit_expr(cos), self.visit_expr(sin)])

    def _part(self, operand: ir.Expr) -> ir.Expr:
        (run, own), rows = self.parts[operand], (shape_of(operand) or [])[:-2]
        first = run[0]
        if id(run) not in self.calls:
            x, heads = self._source(first, rows), sum(each.heads for each in run)
            cos, sin = map(self.visit_expr, first.embedding[1:])
            dtypes = dtype_of(x), dtype_of(cos), first.out_dtype
            op = Rotary(heads, first.width, last_size(cos) or 0, *dtypes, first.view)
            self.calls[id(run)] = self.builder_.emit(
                operators.call(operators.ROTARY, [x, cos, sin], **op.attributes)
            )
        if len(run) == 1:
            return self.calls[id(run)]
        start = own.view.first_head - first.view.first_head
        part = R.strided_slice(self.calls[id(run)], [len(rows)], [start], [start + own.heads])
        return self.builder_.emit(part)


def fuse_rotary(mod: ir.IRModule) -> ir.IRModule:
    """It leaves q and k as slices of one result, which `view_heads` then lets attention read in place."""
    return rewrite_blocks(mod, _Fuser())
