"""Makes one layer of those that multiply the same input, such as Q, K and V. No value changes."""

import collections
import dataclasses
from collections.abc import Iterator, MutableMapping

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.runtime import Tensor

from ..numerics.scaling import Encoding
from ..ops.linear import Linear
from . import graph, operators

_ROW_MULTIPLE = 16  # which keeps each layer's part of the output aligned for vector loads


@dataclasses.dataclass
class _Group:
    layers: dict[ir.Var, ir.Call]
    merged: ir.Var | None = None


def _linear(call: ir.Call) -> Linear:
    op = operators.read_call(call).op
    assert isinstance(op, Linear)
    return op


def merge_layers(func: relax.Function, values: MutableMapping[ir.Var, Tensor]) -> relax.Function:
    """`values` are those of the weights that are parameters. Merged ones take the place of their parts."""
    groups = list(_groups(func, values))
    if not groups:
        return func
    body = _Merger({var: group for group in groups for var in group.layers}, values).visit_expr(func.body)
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)


def _groups(func: relax.Function, values: MutableMapping[ir.Var, Tensor]) -> Iterator[_Group]:
    users = graph.users_of(graph.bindings_of(func))
    for block in func.body.blocks:
        alike: dict[tuple, dict[ir.Var, ir.Call]] = collections.defaultdict(dict)
        for binding in block.bindings:
            if graph.op_name(call := binding.value) != operators.LINEAR:
                continue
            op, (*x, data, scale) = _linear(call), call.args
            is_its_own = all(
                len(users[part]) == 1 if part in values else graph.constant_value(part) is not None
                for part in (data, scale)
            )
            height = op.encodings["w"].block[0] or 1
            if is_its_own and op.n and op.n % _ROW_MULTIPLE == op.n % height == 0:
                alike[(*x, data in values, dataclasses.replace(op, n=0))][binding.var] = call
        yield from (_Group(layers) for layers in alike.values() if len(layers) > 1)


@mutator
class _Merger(PyExprMutator):
    def __init__(self, groups: dict[ir.Var, _Group], values: MutableMapping[ir.Var, Tensor]) -> None:
        super().__init__()
        self.groups, self.values = groups, values

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if group := self.groups.get(binding.var):
            if group.merged is None:
                group.merged = self.builder_.emit(self._merged(list(group.layers.values())))
            sizes = [_linear(call).n for call in group.layers.values()]
            nth = next(nth for nth, var in enumerate(group.layers) if var.same_as(binding.var))
            bounds = [sum(sizes[:nth])], [sum(sizes[: nth + 1])]
            part = relax.op.strided_slice(group.merged, [binding.var.ty.ndim - 1], *bounds)
            binding = relax.VarBinding(binding.var, self.builder_.normalize(part))
        super().visit_var_binding_(binding)

    def _array(self, weight: ir.Expr) -> np.ndarray:
        return (self.values.pop(weight) if weight in self.values else weight.value).numpy()

    def _merged(self, calls: list[ir.Call]) -> ir.Call:
        op, x = _linear(calls[0]), [self.visit_expr(arg) for arg in list(calls[0].args)[:-2]]
        data, scales = ([self._array(call.args[index]) for call in calls] for index in (-2, -1))
        encoding = op.encodings["w"]
        if encoding.scaling == "tensor":  # each layer keeps its own scale
            scales = [scale.repeat(len(part), 0) for scale, part in zip(scales, data, strict=True)]
            encoding = Encoding(encoding.format, "row")
        stored = []
        for first, parts in zip(list(calls[0].args)[-2:], (data, scales), strict=True):
            tensor = tvm.runtime.tensor(np.concatenate(parts))
            if isinstance(first, ir.Var):
                stored.append(
                    relax.Var(f"{first.name}_merged", relax.TensorType(tensor.shape, first.ty.dtype))
                )
                self.values[stored[-1]] = tensor
            else:
                stored.append(relax.const(tensor))
        return operators.linear([*x, *stored], op.encodings.get("x"), encoding, op.out_dtype)
