"""Makes one layer of those that multiply the same input, such as Q, K and V. No value changes."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.runtime import Tensor

from ..ops.linear import Linear
from . import graph, operators
from .weights import Weight, source_of

_ROW_MULTIPLE = 16  # which keeps each layer's part of the output aligned for vector loads


Values = MutableMapping[ir.Var, Weight | Tensor]


class _Layer(NamedTuple):
    product: ir.Var
    call: ir.Call
    result: ir.Var  # the sum of the product and the bias, or else the product
    bias: ir.Expr | None = None  # as it is stored


@dataclasses.dataclass
class _Group:
    layers: list[_Layer]
    sources: tuple[Hashable, ...]  # of each layer's data, scales and bias
    merged: ir.Var | None = None


def _linear(call: ir.Call) -> Linear:
    op = operators.read_call(call).op
    assert isinstance(op, Linear)
    return op


def _operands(call: ir.Call) -> tuple[list[ir.Expr], list[ir.Expr]]:
    """The operands that make up x, and those that make up w."""
    count = len(_linear(call).encodings["w"].parts)
    return list(call.args)[:-count], list(call.args)[-count:]


def merge_layers(
    functions: Mapping[str, relax.Function], values: Mapping[str, Values]
) -> dict[str, relax.Function]:
    """`values` are those of each function's weights that are parameters. Merged ones replace their parts.

    Functions that share a weight merge it only if all do so alike, since it would else be stored twice.
    """
    finders = {name: _Finder(func, values[name]) for name, func in functions.items()}
    groups = {name: list(finder.groups()) for name, finder in finders.items()}
    ways = collections.defaultdict(set)
    for name, finder in finders.items():
        own: dict[Hashable, set[tuple]] = {source: set() for source in finder.sources()}
        for group in groups[name]:
            for source in group.sources:
                own.setdefault(source, set()).add(group.sources)
        for source, way in own.items():
            ways[source].add(frozenset(way))
    merged, joined = dict(functions), dict[Hashable, Weight]()
    for name, func in functions.items():
        agreed = [
            each for each in groups[name] if all(len(ways[x]) == 1 for x in each.sources if x is not None)
        ]
        if by_var := {var: group for group in agreed for x in group.layers for var in (x.product, x.result)}:
            body = _Merger(by_var, values[name], joined).visit_expr(func.body)
            merged[name] = relax.analysis.remove_all_unused(
                relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
            )
    return merged


class _Finder:
    def __init__(self, func: relax.Function, values: Values) -> None:
        self.func, self.values, self.bindings = func, values, graph.bindings_of(func)
        self.users = graph.users_of(self.bindings)

    def _is_its_own(self, weight: ir.Expr) -> bool:
        is_parameter = weight in self.values
        return len(self.users[weight]) == 1 if is_parameter else graph.constant_value(weight) is not None

    def sources(self) -> set[Hashable]:
        """The sources of the weights that the function reads."""
        operands = [arg for value in self.bindings.values() for arg in getattr(value, "args", ())]
        return {
            source_of(each, self.values) for each in (*relax.analysis.free_vars(self.func.body), *operands)
        }

    def groups(self) -> Iterator[_Group]:
        for block in self.func.body.blocks:
            alike: dict[tuple, list[_Layer]] = collections.defaultdict(list)
            for binding in block.bindings:
                if graph.op_name(call := binding.value) != operators.LINEAR:
                    continue
                op, (x, w) = _linear(call), _operands(call)
                is_aligned = op.n and op.n % _ROW_MULTIPLE == op.n % (op.encodings["w"].block[0] or 1) == 0
                if is_aligned and all(map(self._is_its_own, w)):
                    key = (*x, w[0] in self.values, dataclasses.replace(op, n=0))
                    alike[key].append(_Layer(binding.var, call, binding.var))
            for layers in (each for each in alike.values() if len(each) > 1):
                biased = [self._with_bias(layer) for layer in layers]
                kinds = {(graph.dtype_of(b), b in self.values) for *_, b in biased if b is not None}
                chosen = biased if len(kinds) == 1 else layers
                weights = (weight for each in chosen for weight in (*_operands(each.call)[1], each.bias))
                yield _Group(chosen, tuple(x if x is None else source_of(x, self.values) for x in weights))

    def _with_bias(self, layer: _Layer) -> _Layer:
        user, *others = self.users[layer.product] or [layer.product]
        call = self.bindings[user]
        if others or not isinstance(layer.product, relax.DataflowVar) or graph.op_name(call) != "add":
            return layer
        for added in call.args:
            bias = graph.before_widening(added, self.bindings)
            is_a_row = graph.shape_of(bias) == [_linear(layer.call).n]
            if is_a_row and self._is_its_own(bias) and self.users.get(added, {user}) == {user}:
                return layer._replace(result=user, bias=bias)
        return layer


@mutator
class _Merger(PyExprMutator):
    def __init__(
        self, groups: Mapping[ir.Var, _Group], values: Values, joined: dict[Hashable, Weight]
    ) -> None:
        super().__init__()
        self.groups, self.values, self.joined = groups, values, joined

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if (group := self.groups.get(binding.var)) is None:
            super().visit_var_binding_(binding)
            return
        if group.merged is None:
            group.merged = self._with_bias(self.builder_.emit(self._merged(group)), group)
        end = 0
        for layer in group.layers:
            start, end = end, end + _linear(layer.call).n
            if layer.result.same_as(binding.var):
                part = relax.op.strided_slice(group.merged, [binding.var.ty.ndim - 1], [start], [end])
                super().visit_var_binding_(relax.VarBinding(binding.var, self.builder_.normalize(part)))

    def _taken(self, weight: ir.Expr) -> Weight:
        return Weight.of(self.values.pop(weight) if weight in self.values else weight.value)

    def _joined(self, group: _Group, role: str, first: ir.Expr, parts: Sequence[Weight]) -> ir.Expr:
        """A parameter or a constant, as `first` is."""
        weight = self.joined.setdefault((group.sources, role), Weight.joined(parts))
        if not isinstance(first, ir.Var):
            return relax.const(weight.load(tvm.cpu()))
        var = relax.Var(f"{first.name}_merged", relax.TensorType(weight.shape, weight.dtype))
        self.values[var] = weight
        return var

    def _merged(self, group: _Group) -> ir.Call:
        calls = [each.call for each in group.layers]
        op, (x, first), ws = _linear(calls[0]), _operands(calls[0]), [_operands(call)[1] for call in calls]
        encoding, parts = op.encodings["w"], [[*map(self._taken, each)] for each in zip(*ws, strict=True)]
        if encoding.joined != encoding:  # each layer keeps the scale that spans it
            parts[-1] = [
                _repeated(scale, data.shape[0]) for scale, data in zip(parts[-1], parts[0], strict=True)
            ]
        w = [self._joined(group, *each) for each in zip(encoding.parts, first, parts, strict=True)]
        return operators.linear(
            [*map(self.visit_expr, x), *w], op.encodings.get("x"), encoding.joined, op.out_dtype
        )

    def _with_bias(self, product: ir.Var, group: _Group) -> ir.Var:
        layers = group.layers
        if (first := next((each.bias for each in layers if each.bias is not None), None)) is None:
            return product
        parts = [  # only the negative zero changes nothing that it is added to
            Weight.of(np.full(_linear(call).n, -0.0, graph.dtype_of(first)))
            if bias is None
            else self._taken(bias)
            for _, call, _, bias in layers
        ]
        bias, dtype = self._joined(group, "bias", first, parts), graph.dtype_of(product)
        bias = bias if graph.dtype_of(bias) == dtype else relax.op.astype(bias, dtype)
        return self.builder_.emit(relax.op.add(product, bias))


def _repeated(scale: Weight, rows: int) -> Weight:
    return Weight((rows, 1), scale.dtype, [lambda device: scale.read(device).repeat(rows, 0)])
