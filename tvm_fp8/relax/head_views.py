"""Lets attention read its heads where a merged projection wrote them, with no copy."""

import dataclasses
from typing import Any

from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..ops import AppendHeads, Attention
from ..schedules.attention.problem import View
from . import graph, operators, views


@mutator
class _Viewer(PyExprMutator):
    def __init__(self, bindings: graph.Bindings) -> None:
        super().__init__()
        self.bindings = bindings

    def visit_call_(self, call: ir.Call) -> ir.Expr:
        if graph.op_name(call) not in operators.READ_HEADS:
            return super().visit_call_(call)
        op, inputs = operators.read_call(call)
        visited = {name: self.visit_expr(each) for name, each in inputs.items()}

        def viewed(problem: Any, field: str, name: str) -> Any:
            if getattr(problem, field) or not (found := views.columns(inputs[name], self.bindings)):
                return problem
            (source, first, heads), (*rows, _, width) = found, graph.shape_of(inputs[name]) or []
            visited[name] = views.reshaped(self.visit_expr(source), [*rows, heads, width])
            return dataclasses.replace(problem, **{field: View(first, heads)})

        if isinstance(op, AppendHeads):
            op = dataclasses.replace(op, **{name: viewed(getattr(op, name), "view", name) for name in "qkv"})
        elif isinstance(op, Attention):
            for name in "" if op.page_tokens else [each for each in "qkv" if each not in op.encodings]:
                op = viewed(op, f"{name}_view", name)
        else:
            op = viewed(op, "view", "x")
        return operators.call_of(op, list(visited.values()))


def view_heads(mod: ir.IRModule) -> ir.IRModule:
    viewing = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and not graph.is_partitioned(func):
            bindings = graph.bindings_of(func)
            if operators.READ_HEADS & set(map(graph.op_name, bindings.values())):
                viewing[name] = relax.analysis.remove_all_unused(_Viewer(bindings).visit_expr(func))
    return viewing
