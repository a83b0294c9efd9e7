"""Finds each matmul's weight and name, and says why a recipe would leave it alone."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, relax

from ..ops.linear import FLOAT_DTYPES
from ..quantization.recipe import Recipe, why_excluded
from ..quantization.weights import Prequantized
from . import graph

_PASSES_WEIGHT_ON = ("permute_dims", "astype")


@dataclass(frozen=True)
class Naming:
    """What a frontend knows about a function's layers."""

    layers: Mapping[str, str] = field(default_factory=dict)  # their names, by their weights' in the graph
    heads: Collection[str] = ()  # the names of the output layers
    left_alone: Mapping[str, str] = field(default_factory=dict)  # with the reason
    given: Mapping[str, Prequantized] | None = None  # with these, no other is quantized
    input_scales: Mapping[str, float] | None = None


class Matmuls:
    """Those of one function. `values` holds its weights that are parameters."""

    def __init__(self, func: relax.Function, recipe: Recipe, naming: Naming) -> None:
        self.recipe, self.naming = recipe, naming
        self.bindings = graph.bindings_of(func)
        values = func.attrs.get("params", [])
        self.inputs = list(func.params)[: len(func.params) - len(values)]
        self.values = dict(zip(list(func.params)[len(self.inputs) :], values, strict=True))
        self.users = collections.defaultdict(list)
        for var, value in self.bindings.items():
            for arg in getattr(value, "args", None) or getattr(value, "fields", ()):
                self.users[arg].append(var)

    def names(self) -> list[str]:
        return [
            self.name(var, call) for var, call in self.bindings.items() if graph.op_name(call) == "matmul"
        ]

    def weight(self, call: ir.Call) -> tuple[ir.Expr, bool]:
        """What the second operand is made from, and whether that is stored as (N, K)."""
        operand = graph.before_widening(call.args[1], self.bindings)
        matrix = graph.transposed(operand, self.bindings)
        if matrix is None:
            return operand, False
        return graph.before_widening(matrix, self.bindings), True

    def name(self, result: ir.Var, call: ir.Call) -> str:
        weight = self.weight(call)[0]
        name = str(weight.name if isinstance(weight, ir.Var) and weight not in self.bindings else result.name)
        return self.naming.layers.get(name, name)

    def only_multiplied(self, weight: ir.Expr) -> bool:
        for user in self.users[weight]:
            name = graph.op_name(self.bindings[user])
            if name != "matmul" and not (name in _PASSES_WEIGHT_ON and self.only_multiplied(user)):
                return False
        return True

    def value(self, weight: ir.Expr) -> Any:
        return self.values.get(weight, graph.constant_value(weight))

    def why_not(self, name: str, call: ir.Call) -> str:
        x, weight = call.args[0], self.weight(call)[0]
        value = self.value(weight)
        if graph.dtype_of(weight).startswith("float8"):
            return "the weight is FP8 already"
        if value is None and weight in self.inputs:
            return "the second operand is an input: to quantize it, bind its value with BindParams"
        if value is None:
            return "the second operand is computed at run time"
        if weight.ty.ndim != 2:
            return "the weight is not a matrix"
        if not {graph.dtype_of(each) for each in (x, weight, call)} <= set(FLOAT_DTYPES):
            return f"only {', '.join(FLOAT_DTYPES)} are quantized"
        if graph.last_size(x) is None:
            return "the shape of the activations is not known"
        if self.naming.given is not None:
            return "" if name in self.naming.given else "the model came without it quantized"
        if reason := why_excluded(self.recipe, name) or self.naming.left_alone.get(name):
            return reason
        if not (self.only_multiplied(weight) or self.recipe.head):
            return "another operator, such as an embedding, shares the weight"
        return ""
