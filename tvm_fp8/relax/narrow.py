"""Stores a float32 model's activations in 16 bits between its matrix products.

Arithmetic stays in float32. What is rounded is a product's operands, its result, a gate's, and what lives on
across a later product, such as the residual stream. Whatever no product has touched, such as a table of
angles or a mask, is not rounded, and neither is what no further product reads, such as logits.
"""

import dataclasses
import math
from typing import Any

from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..ops import Attention, Convolution, GroupedLinear, Linear
from ..quantization.precision import LEAST_WIDTH
from . import graph, operators, views
from .convolutions import window_of, with_attributes

_MOVES = (*views.RESHAPES, "permute_dims", "strided_slice", "broadcast_to", operators.TAKE_ROWS)
_LAYERS = operators.LINEAR, operators.GROUPED_LINEAR, operators.CONVOLUTION
_READ_ANY_FLOAT = operators.QUANTIZE, operators.STORE_HEADS, operators.COMBINE_ROWS
_PRODUCTS = (*_LAYERS, operators.ATTENTION, "matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d")


def narrow_activations(main: relax.Function, inputs: int, dtype: str) -> tuple[relax.Function, list[str]]:
    """Gives the new function, and the name of the weight that each of its parameters is converted from."""
    narrower = _Narrower(main, inputs, dtype)
    body = narrower.visit_expr(main.body)
    sources = {weight: weight for weight in list(main.params)[inputs:]}
    sources |= {converted: weight for weight, converted in narrower.converted.items()}
    func = relax.Function([*list(main.params)[:inputs], *sources], body, None, main.is_pure, main.attrs)
    body = relax.analysis.remove_all_unused(func).body
    used = set(relax.analysis.free_vars(body))
    weights = [param for param in sources if param in used]
    func = relax.Function([*list(main.params)[:inputs], *weights], body, None, main.is_pure, main.attrs)
    return func, [str(sources[param].name) for param in weights]


class _Flow:
    """Where each value lies among the products."""

    def __init__(self, main: relax.Function, bindings: graph.Bindings) -> None:
        self.bindings, self.users = bindings, graph.users_of(bindings)
        operands = {var: relax.analysis.free_vars(value) for var, value in bindings.items()}
        self.products = {var for var, value in bindings.items() if graph.op_name(value) in _PRODUCTS}
        self.depth: dict[ir.Var, int] = {}
        for var in bindings:
            before = max((self.depth.get(each, 0) for each in operands[var]), default=0)
            self.depth[var] = before + (var in self.products)
        self.feeding: set[ir.Var] = set()  # what a product reads, however indirectly
        self.returned = set(relax.analysis.free_vars(main.body.body))  # as it is, or as a view
        for var, value in reversed(list(bindings.items())):
            if var in self.products or var in self.feeding:
                self.feeding.update(operands[var])
            if var in self.returned and graph.op_name(value) in ("", *views.RESHAPES):
                self.returned.update(operands[var])

    def may_round(self, var: ir.Var) -> bool:
        return var in self.feeding and var not in self.returned

    def outlives_a_product(self, var: ir.Var) -> bool:
        return any(self.depth[user] > self.depth[var] for user in self.users[var] - self.products)


@mutator
class _Narrower(PyExprMutator):
    def __init__(self, main: relax.Function, inputs: int, dtype: str) -> None:
        super().__init__()
        self.dtype, self.bindings, self.weights = (
            dtype,
            graph.bindings_of(main),
            set(list(main.params)[inputs:]),
        )
        self.flow = _Flow(main, self.bindings)
        self.narrow: dict[ir.Expr, ir.Expr] = {}  # for a float32 value of the old graph
        self.converted: dict[ir.Var, ir.Var] = {}
        self.rounded: set[ir.Var] = set()  # what comes from a rounded value
        self.biased: set[ir.Var] = set()  # the sums of a layer's product and its bias
        self.copies: dict[ir.Expr, ir.Expr] = {}  # rounded for products alone

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        self.copies.clear()  # whose variables end with their block
        return super().visit_dataflow_block_(block)

    def visit_dataflow_var_(self, var: ir.Var) -> ir.Expr:
        """Each reader widens for itself, so that the cast fuses into its kernel."""
        if var in self.narrow:
            return self.builder_.emit(R.astype(self.narrow[var], "float32"))
        return super().visit_dataflow_var_(var)

    def _narrowed(self, expr: ir.Expr) -> ir.Expr:
        if expr in self.narrow:
            return self.narrow[expr]
        source, value = graph.before_widening(expr, self.bindings), self.bindings.get(expr, expr)
        if graph.dtype_of(source) == self.dtype:
            return self.visit_expr(source)
        if source in self.weights:
            converted = relax.Var(
                f"{source.name}_{self.dtype}", relax.TensorType(source.ty.shape, self.dtype)
            )
            return self.converted.setdefault(source, converted)
        if graph.op_name(value) in _MOVES:  # so that the cast fuses with the arithmetic before it
            return self._moved(value)
        if (tensor := graph.constant_value(expr)) is not None:
            return relax.const(tensor.numpy().astype(self.dtype), self.dtype)
        if expr not in self.copies:
            self.copies[expr] = self.builder_.emit(R.astype(self.visit_expr(expr), self.dtype))
        return self.copies[expr]

    def _moved(self, call: ir.Call) -> ir.Expr:
        args = [self._narrowed(call.args[0]), *map(self.visit_expr, call.args[1:])]
        return self.builder_.emit(ir.Call(call.op, args, attrs=call.attrs))

    def _is_weight(self, expr: ir.Expr) -> bool:
        while graph.op_name(value := self.bindings.get(expr, expr)) in ("astype", *_MOVES):
            expr = value.args[0]
        return expr in self.weights or graph.constant_value(expr) is not None

    def _is_wide_layer(self, value: ir.Expr) -> bool:
        is_convolution = window_of(value) is not None
        if not (is_convolution or graph.op_name(value) == "matmul") or graph.dtype_of(value) != "float32":
            return False
        shape = graph.static_shape_of(value.args[1]) or []
        shape = [shape[0], math.prod(shape[1:])] if is_convolution else shape
        return len(shape) == 2 and min(shape) >= LEAST_WIDTH and self._is_weight(value.args[1])

    def _with_bias(self, var: ir.Var) -> ir.Var:
        """The sum of a layer's product and its bias, or the product if it has none."""
        user, *others = self.flow.users[var] or [var]
        if (
            not others
            and graph.op_name(call := self.bindings[user]) == "add"
            and var not in self.flow.returned
        ):
            for bias in call.args:
                if graph.shape_of(bias) == [graph.last_size(var)] and self._is_weight(bias):
                    self.biased.add(user)
                    return user
        return var

    def _layer(self, var: ir.Var, call: ir.Call) -> ir.Expr:
        total = self._with_bias(var)
        is_narrow = self.flow.may_round(total) and all(
            isinstance(each, relax.DataflowVar) for each in (var, total)
        )
        dtype = self.dtype if is_narrow else "float32"
        if graph.op_name(call) == "matmul":
            x, w = map(self._narrowed, call.args)
            if graph.transposed(call.args[1], self.bindings) is None:  # the kernels read a weight as (N, K)
                w = R.permute_dims(R.permute_dims(w))
            return R.matmul(x, w, out_dtype=dtype)
        if window_of(call):
            return with_attributes(call, [*map(self._narrowed, call.args)], out_dtype=dtype)
        op, (x, *rest) = operators.read_call(call).op, call.args
        assert isinstance(op, Linear)
        x = self.visit_expr(x) if "x" in op.encodings else self._narrowed(x)
        if isinstance(op, GroupedLinear | Convolution):
            w = self.visit_expr(rest[0]) if op.encodings else self._narrowed(rest[0])
            args = [x, w, *map(self.visit_expr, rest[1:])]
            return operators.call_of(dataclasses.replace(op, out_dtype=dtype), args)
        return operators.linear(
            [x, *map(self.visit_expr, rest)], op.encodings.get("x"), op.encodings["w"], dtype
        )

    def _attention(self, var: ir.Var, call: ir.Call) -> ir.Expr:
        op, inputs = operators.read_call(call)
        assert isinstance(op, Attention)
        plain: dict[str, Any] = {name: self.dtype for name in "qkv" if getattr(op, name) == "float32"}
        args = [
            self._narrowed(each) if name in plain else self.visit_expr(each) for name, each in inputs.items()
        ]
        users = self.flow.users[var]
        if op.out_dtype == "float32" and all(self.flow.may_round(user) for user in users):
            plain["out_dtype"] = self.dtype
        return operators.call_of(dataclasses.replace(op, **plain), args)

    def _value(self, var: ir.Var, value: ir.Expr) -> ir.Expr | None:
        """What stands for a binding in 16 bits, or reads them. None if it only has its operands widened."""
        name, is_float32 = graph.op_name(value), graph.dtype_of(var) == "float32"
        if name == operators.ATTENTION:
            return self._attention(var, value)
        if is_float32 and (name in _LAYERS or self._is_wide_layer(value)):
            return self._layer(var, value)
        if name in (*_MOVES, *_READ_ANY_FLOAT, "nn.relu") and value.args[0] in self.narrow:
            args = [self.narrow[value.args[0]], *map(self.visit_expr, value.args[1:])]
            return ir.Call(value.op, args, attrs=value.attrs)
        if var in self.biased and any(each in self.narrow for each in value.args):
            return R.add(*map(self._narrowed, value.args))
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(self.visit_expr(value.tuple_value), value.index)
        return None

    def _is_gate(self, var: ir.Var) -> bool:
        """The product of a layer's two halves, which its kernel stores only for the next one to quantize."""
        value, users = self.bindings.get(var), self.flow.users[var]
        if value is None or graph.op_name(value) != "multiply" or value.args[0].same_as(value.args[1]):
            return False
        while len(users) == 1 and graph.op_name(self.bindings[user := next(iter(users))]) in views.RESHAPES:
            users = self.flow.users[user]
        return (
            all(each in self.rounded and graph.shape_of(each) == graph.shape_of(var) for each in value.args)
            and any(each in self.narrow for each in value.args)
            and all(graph.op_name(self.bindings[user]) == operators.QUANTIZE for user in users)
        )

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        var, is_local = binding.var, isinstance(binding.var, relax.DataflowVar)
        value = self._value(var, binding.value) if self.builder_.current_block_is_dataflow() else None
        is_product = value is not None and var in self.flow.products
        if is_product or not self.rounded.isdisjoint(relax.analysis.free_vars(binding.value)):
            self.rounded.add(var)
        value = self.builder_.normalize(self.visit_expr(binding.value) if value is None else value)
        if graph.dtype_of(var) == "float32":
            may_round = var in self.rounded and self.flow.may_round(var)
            lives_on = may_round and (self.flow.outlives_a_product(var) or self._is_gate(var))
            is_activation = (graph.last_size(var) or 0) >= LEAST_WIDTH
            if is_local and lives_on and is_activation and graph.dtype_of(value) == "float32":
                value = self.builder_.normalize(R.astype(value, self.dtype))
            if graph.dtype_of(value) == self.dtype:
                if is_local:
                    self.narrow[var] = self.builder_.emit(value)
                    return
                value = self.builder_.normalize(R.astype(value, "float32"))
        new = (relax.DataflowVar if is_local else relax.Var)(var.name, value.ty)
        self.set_var_remap(var, new)
        self.builder_.emit_normalized(relax.VarBinding(new, value))
