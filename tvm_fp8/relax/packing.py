"""Turns a decoder's forward pass into one step of generation, over packed tokens and a paged cache.

Outside attention, a decoder's token depends only on itself and on its position. So the new tokens of all
sequences can be one row, whose positions are an input. After the last attention, only each sequence's last
token goes on. The batch is always one, but stays symbolic, so that the forward pass's kernels serve.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax import op as R

from ..ops import AppendHeads, Attention, StoreHeads
from ..schedules.core.operator import Operand
from . import graph, operators, views
from .masks import HIDES
from .token_axis import TokenAxis

PAGE_TOKENS = 16


class CannotPack(Exception):
    """Why a model cannot generate."""


class StepInputs(NamedTuple):
    """All are int32. The first four have an element for each token, and the rest a row for each sequence."""

    tokens: ir.Expr  # as one row. -1 - n stands for the token that the step before chose in its row n.
    positions: ir.Expr
    totals: ir.Expr  # the length of the token's sequence, with any tokens that later steps will bring
    slots: ir.Expr
    ends: ir.Expr
    lengths: ir.Expr
    table: ir.Expr


class Packed(NamedTuple):
    # "main" gives (logits,) from the `StepInputs`, what the step before chose, the pools and the weights.
    graph: ir.IRModule
    pools: list[Operand]  # of one page. Their first axis grows with the pages.
    vocabulary: int


def pack(main: relax.Function, fills: Mapping[int, int], inputs: int, reads_length: bool) -> Packed:
    """`fills` has the value of each input, by its place, but for the token ids.

    With `reads_length`, a token may depend on its sequence's length too. The caller then knows when that
    makes the cache stale.
    """
    return _Packer(main, fills, inputs, reads_length).packed()


def _integers(name: str, *shape: int | ir.Expr) -> ir.Var:
    return relax.Var(name, relax.TensorType(list(shape), "int32"))


class _Packer:
    def __init__(
        self, main: relax.Function, fills: Mapping[int, int], inputs: int, reads_length: bool
    ) -> None:
        params, self.bindings, self.builder = list(main.params), graph.bindings_of(main), relax.BlockBuilder()
        self.fills, self.weights = {params[place]: fill for place, fill in fills.items()}, params[inputs:]
        (self.ids,) = (each for each in params[:inputs] if each not in self.fills)
        batch, length = self.ids.ty.shape.values
        routes = (each for each in self.bindings.values() if graph.op_name(each) == operators.ROUTE)
        picks = {graph.last_size(each.args[0]) or 1 for each in routes}
        self.axis, self.reads_length = TokenAxis(batch, length, picks), reads_length
        self.sequences, self.pages = tirx.Var("sequences", "int64"), tirx.Var("pages", "int64")
        self.inputs = StepInputs(
            _integers("tokens", batch, length),
            _integers("positions", length),
            _integers("totals", length),
            _integers("slots", batch * length),
            _integers("ends", self.sequences),
            _integers("lengths", self.sequences),
            _integers("table", self.sequences, tirx.Var("columns", "int64")),
        )
        self.chosen = _integers("chosen", tirx.Var("rows", "int64"), 2)
        self.pools: dict[ir.Var, Operand] = {}
        self.values: dict[ir.Expr, ir.Expr] = {}
        self.picked: dict[ir.Expr, ir.Expr] = {}  # for the sequences' last tokens
        self.paddings: set[ir.Expr] = set()
        result = self.bindings.get(main.body.body, main.body.body)
        self.logits = result.fields[0] if isinstance(result, relax.Tuple) else main.body.body
        if (self.axis.of(self.logits), self.logits.ty.ndim, graph.dtype_of(self.logits)) != (1, 3, "float32"):
            raise CannotPack("its main output is not a row of logits for each token")

    def packed(self) -> Packed:
        builder = self.builder
        # Which pools there are is known only afterwards, so the function is put together by hand.
        builder.begin_scope([*self.inputs, self.chosen])
        builder._begin_dataflow_block()
        try:
            self._emit_inputs()
            self._emit_layers()
            logits = self._new(self.logits, picks=True)
            result = builder.emit_output(relax.Tuple([logits]))  # or else TVM would copy a reshape
        finally:
            block = builder._end_block()
            builder.end_scope()
        params = [*self.inputs, self.chosen, *self.pools, *self.weights]
        main = relax.Function(params, builder.normalize(relax.SeqExpr([block], result)))
        main = relax.analysis.remove_all_unused(main).with_attr("global_symbol", "main")
        return Packed(ir.IRModule({"main": main}), list(self.pools.values()), graph.last_size(logits) or 0)

    def _emit_layers(self) -> None:
        needed = self._needed()
        attended = [var for var in needed if self._attention(self.bindings[var]) is not None]
        if not attended:
            raise CannotPack("it has no attention that could be fused")
        for var in attended:
            self._check(self._attention(self.bindings[var]))
        tail = {attended[-1]}
        for var in needed:
            if tail.isdisjoint(self._operands(value := self.bindings[var])):
                self.values[var] = self.builder.emit(self._packed(value))
            else:
                tail.add(var)
                self.picked[var] = self.builder.emit(self._rebuilt(value, picks=True))

    def _attention(self, value: ir.Expr) -> ir.Call | None:
        """The call to attention that `value` is the result of, if there is one."""
        is_item = isinstance(value, relax.TupleGetItem)
        return graph.producer(value.tuple_value, operators.ATTENTION, self.bindings) if is_item else None

    def _emit_inputs(self) -> None:
        tokens, zero, one = self.inputs.tokens, relax.const(0, "int32"), relax.const(1, "int32")
        places = R.multiply(R.subtract(R.negative(tokens), one), relax.const(2, "int32"))
        earlier = R.take(R.flatten(self.chosen), places, 0, "clip")
        ids = R.where(R.less(tokens, zero), earlier, tokens)
        self.values[self.ids] = self.builder.emit(R.astype(ids, graph.dtype_of(self.ids)))
        self.last = self.builder.emit(R.subtract(self.inputs.ends, one))
        for var, fill in self.fills.items():
            everywhere = R.broadcast_to(relax.const(fill, graph.dtype_of(var)), var.ty.shape)
            self.values[var] = self.builder.emit(everywhere)

    def _needed(self) -> list[ir.Var]:
        """The bindings that the logits need. Checks are left out, since the host has seen the tokens."""
        needed = {self.logits}
        for var, value in reversed(list(self.bindings.items())):
            if var in needed:
                needed.update(self._operands(value))
        return [var for var in self.bindings if var in needed]

    def _operands(self, value: ir.Expr) -> Iterable[ir.Expr]:
        if (call := self._attention(value)) is not None:
            return [x for _, x in self._heads(call)]
        return () if self._is_length(value) else relax.analysis.free_vars(value)

    def _is_length(self, value: ir.Expr) -> bool:
        """Whether it gives each token the length of its sequence."""
        if not self.reads_length or graph.op_name(value) != "broadcast_to" or self.axis.of(value) is None:
            return False
        while graph.op_name(value) in ("broadcast_to", "reshape", "astype"):
            value = self.bindings.get(value.args[0], value.args[0])
        is_a_size = graph.op_name(value) == "shape_to_tensor"
        return is_a_size and tvm_ffi.structural_equal(value.args[0], relax.ShapeExpr([self.axis.length]))

    def _packed(self, value: ir.Expr) -> ir.Expr:
        if (call := self._attention(value)) is not None:
            return self._paged(call)
        if graph.op_name(value) == "arange" and value.args[1].same_as(self.axis.length):
            start, _, step = graph.integers(relax.Tuple(list(value.args)))
            if (start, step) == (0, 1):
                return R.astype(self.inputs.positions, graph.dtype_of(value))
        if self._is_length(value):
            shape = [self.axis.length] + [1] * (value.ty.ndim - 1 - (self.axis.of(value) or 0))
            totals = R.reshape(R.astype(self.inputs.totals, graph.dtype_of(value)), shape)
            return R.broadcast_to(totals, value.ty.shape)
        return self._rebuilt(value, picks=False)

    def _rebuilt(self, value: ir.Expr, picks: bool) -> ir.Expr:
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(self._new(value.tuple_value, picks), value.index)
        if not isinstance(value, ir.Call):
            return self._new(value, picks)
        if not self.axis.keeps_tokens_apart(value):
            name = graph.op_name(value).removeprefix("nn.")
            raise CannotPack(f"outside attention, its operator {name} may mix the tokens of a sequence")
        return ir.Call(value.op, [self._new(each, picks) for each in value.args], attrs=value.attrs)

    def _new(self, expr: ir.Expr, picks: bool) -> ir.Expr:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self._new(each, picks) for each in expr.fields])
        if picks and isinstance(expr, relax.ShapeExpr):
            return relax.ShapeExpr([self._for_sequences(size) for size in expr.values])
        if picks and expr not in self.picked and graph.dtype_of(expr) and self.axis.is_in(expr.ty):
            self.picked[expr] = self._last_tokens(expr)
        return self.picked[expr] if picks and expr in self.picked else self.values.get(expr, expr)

    def _for_sequences(self, size: ir.Expr) -> ir.Expr:
        def replaced(var: ir.Var) -> ir.Var:
            return self.sequences if var.same_as(self.axis.length) else var

        return tvm_ffi.structural_map(size, (ir.Var, replaced))

    def _last_tokens(self, var: ir.Expr) -> ir.Expr:
        if not (narrow := graph.before_widening(var, self.bindings)).same_as(var):
            return self.builder.emit(R.astype(self._new(narrow, True), "float32"))
        if (axis := self.axis.of(var)) is None:
            raise CannotPack("its last layer holds a tensor whose tokens cannot be told apart")
        rows = self.builder.emit(R.take(self.values[var], self.last, axis, "clip"))
        return self.builder.emit(views.reshaped(rows, list(self._new(var.ty.shape, True).values)))

    def _heads(self, call: ir.Call) -> list[tuple[StoreHeads, ir.Expr]]:
        """How q, k and v are stored, and from what."""
        op, inputs = operators.read_call(call)
        assert isinstance(op, Attention)
        heads = []
        for name in "qkv":
            if name in op.encodings:
                store, sources = operators.read_call(self.bindings[self.bindings[inputs[name]].tuple_value])
                assert isinstance(store, StoreHeads)
                heads.append((store, sources["x"]))
            else:
                dtype = graph.dtype_of(inputs[name])
                heads.append((StoreHeads(op.heads_of(name), op.width, dtype, dtype), inputs[name]))
        return heads

    def _is_padding(self, bias: ir.Expr) -> bool:
        """Whether it only hides keys, by the inputs that generation fills in."""
        waiting = [bias]
        for expr in waiting:
            value, is_float = self.bindings.get(expr), "float" in graph.dtype_of(expr)
            if expr in self.paddings or expr in self.fills:
                continue
            if value is None or (
                is_float and graph.op_name(value) not in ("where", "broadcast_to", "reshape")
            ):
                return False
            numbers = (
                [graph.number(each) for each in value.args if not isinstance(each, ir.Var)]
                if is_float
                else []
            )
            if any(number and number > HIDES for number in numbers):
                return False
            self.paddings.add(expr)
            waiting += relax.analysis.free_vars(value)
        return True

    def _check(self, attention: ir.Call) -> None:
        op, inputs = operators.read_call(attention)
        assert isinstance(op, Attention)
        if op.bias and not (op.has_spans and self._is_padding(inputs["bias"])):
            raise CannotPack("its attention has a bias, such as ALiBi, or a mask that is more than padding")
        if not op.is_causal or any(self.axis.of(inputs[name]) != 1 for name in "qkv"):
            raise CannotPack("its attention is not causal")

    def _paged(self, call: ir.Call) -> ir.Expr:
        op, ((q, k, v), sources) = operators.read_call(call).op, zip(*self._heads(call), strict=True)
        assert isinstance(op, Attention)
        append, pools, emit = AppendHeads(q, k, v, PAGE_TOKENS), [], self.builder.emit
        for (name, (shape, dtype)), page in zip(
            append.pools(self.pages).items(), append.pools(1).values(), strict=True
        ):
            pools.append(relax.Var(f"{name}{len(self.pools)}", relax.TensorType(list(shape), dtype)))
            self.pools[pools[-1]] = page
        q = emit(
            operators.call_of(append, [*(self.values[each] for each in sources), self.inputs.slots, *pools])
        )
        parts = [relax.TupleGetItem(q, nth) for nth in (0, 1)] if op.encodings else [q]
        op = dataclasses.replace(
            op, bias=None, has_spans=False, lengths_dtype="int32", page_tokens=PAGE_TOKENS
        )
        places = self.inputs.lengths, self.inputs.ends, self.inputs.table
        out = relax.TupleGetItem(emit(operators.call_of(op, [*parts, *pools, *places])), 0)
        return R.reshape(out, call.ty.fields[0].shape)
