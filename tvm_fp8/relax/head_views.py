"""Lets attention read its heads where a merged projection wrote them, with no copy."""

import dataclasses
from typing import Any

from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..ops import Attention, StoreHeads
from ..schedules.attention.problem import View
from . import graph, operators, views


@mutator
class _Viewer(PyExprMutator):
    def __init__(self, bindings: graph.Bindings) -> None:
        super().__init__()
        self.bindings = bindings

    def visit_call_(self, call: ir.Call) -> ir.Expr:
        if graph.op_name(call) not in (operators.ATTENTION, operators.STORE_HEADS):
            return super().visit_call_(call)
        op, inputs = operators.read_call(call)
        assert isinstance(op, Attention | StoreHeads)
        if isinstance(op, Attention):
            fields = {
                name: f"{name}_view" for name in "qkv" if name not in op.encodings and not op.page_tokens
            }
        else:
            fields = {"x": "view"}
        visited = {name: self.visit_expr(each) for name, each in inputs.items()}
        changes: dict[str, Any] = {}
        for name, field in fields.items():
            if not getattr(op, field) and (found := views.columns(inputs[name], self.bindings)):
                (source, first, heads), (*rows, _, width) = found, graph.shape_of(inputs[name]) or []
                visited[name] = views.reshaped(self.visit_expr(source), [*rows, heads, width])
                changes[field] = View(first, heads)
        return operators.call_of(dataclasses.replace(op, **changes), list(visited.values()))


def view_heads(mod: ir.IRModule) -> ir.IRModule:
    viewing = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and not {"Codegen", "Composite"} & set(func.attrs.keys()):
            bindings = graph.bindings_of(func)
            if {operators.ATTENTION, operators.STORE_HEADS} & set(map(graph.op_name, bindings.values())):
                viewing[name] = relax.analysis.remove_all_unused(_Viewer(bindings).visit_expr(func))
    return viewing
