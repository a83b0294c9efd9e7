"""Finds each matmul's and convolution's weight and name, and describes it to the planner."""

import collections
import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, relax
from tvm.runtime import Tensor

from ..intrinsics.mma import DEPTH
from ..numerics.scaling import as_matrix
from ..quantization.layers import LayerSpec
from ..quantization.weights import Prequantized
from ..schedules.core.tensors import FLOAT_DTYPES
from . import graph, operators
from .convolutions import AXES, is_ready, window_of
from .weights import Weight, source_of

_MOST_COLOURS = 4
_PASSES_WEIGHT_ON = ("permute_dims", "astype")
_OTHER_PRODUCTS = dict.fromkeys(("einsum", "nn.attention", "nn.attention_bias"), "{} is not a linear layer")
_OTHER_PRODUCTS |= dict.fromkeys(
    (operators.LINEAR, operators.GROUPED_LINEAR, operators.CONVOLUTION), "the weight is quantized already"
)
_OTHER_PRODUCTS |= dict.fromkeys((*AXES, "nn.conv3d"), "our kernels do not take this kind of {}")


@dataclass(frozen=True)
class Naming:
    """What a frontend knows about a function's layers."""

    layers: Mapping[str, str] = field(default_factory=dict)  # their names, by their weights' in the graph
    heads: Collection[str] = ()  # the names of the output layers
    given: Mapping[str, Prequantized] | None = None  # with these, no other is quantized
    routers: Collection[str] = ()  # the names of the layers that score experts


def _all_bindings(body: relax.SeqExpr) -> Iterator[tuple[ir.Var, ir.Expr]]:
    """Every binding, including those in branches and in local functions."""
    for block in body.blocks:
        for binding in block.bindings:
            if isinstance(value := binding.value, relax.If):
                yield from _all_bindings(value.true_branch)
                yield from _all_bindings(value.false_branch)
            elif isinstance(value, relax.Function):
                yield from _all_bindings(value.body)
            yield binding.var, value


def _has_wide_experts(value: ir.Expr) -> bool:
    return graph.op_name(value) == operators.GROUPED_LINEAR and not value.attrs["w"]


class Matmuls:
    """The matmuls of a function. `values` has its weights that are parameters, and `specs` goes by result."""

    def __init__(self, func: relax.Function, naming: Naming) -> None:
        self.naming, self.bindings = naming, dict(_all_bindings(func.body))
        values = func.attrs.get("params", [])
        self.inputs = list(func.params)[: len(func.params) - len(values)]
        self.values = dict(zip(list(func.params)[len(self.inputs) :], values, strict=True))
        self.users = collections.defaultdict(list)
        for var, value in self.bindings.items():
            for arg in getattr(value, "args", None) or getattr(value, "fields", ()):
                self.users[arg].append(var)
        self.specs: dict[ir.Var, LayerSpec] = {}
        for var, value in self.bindings.items():
            if (name := graph.op_name(value)) == "matmul" or _has_wide_experts(value):
                self.specs[var] = self._spec(var, value)
            elif is_ready(value):
                self.specs[var] = self._convolution(var, value)
            elif name in _OTHER_PRODUCTS:
                self.specs[var] = LayerSpec(str(var.name), obstacle=_OTHER_PRODUCTS[name].format(name))

    def weight(self, call: ir.Call) -> tuple[ir.Expr, bool]:
        """What the second operand is made from, and whether that is stored as (N, K)."""
        operand = graph.before_widening(call.args[1], self.bindings)
        if _has_wide_experts(call) or graph.op_name(call) in AXES:
            return operand, True
        matrix = graph.transposed(operand, self.bindings)
        if matrix is None:
            return operand, False
        return graph.before_widening(matrix, self.bindings), True

    def only_multiplied(self, weight: ir.Expr) -> bool:
        for user in self.users[weight]:
            name = graph.op_name(self.bindings[user])
            if name not in ("matmul", operators.GROUPED_LINEAR, *AXES) and not (
                name in _PASSES_WEIGHT_ON and self.only_multiplied(user)
            ):
                return False
        return True

    def value(self, weight: ir.Expr) -> Any:
        return self.values.get(weight, graph.constant_value(weight))

    def source(self, weight: ir.Expr) -> Hashable:
        return source_of(weight, self.values)

    def other_weights(self) -> dict[str, int]:
        """The bytes of each parameter with a value that is no matmul's weight."""
        calls = (self.bindings[result] for result, spec in self.specs.items() if spec.shape)
        listed = {self.weight(call)[0] for call in calls}
        return {
            self.naming.layers.get(str(var.name), str(var.name)): Weight.of(value).nbytes
            for var, value in self.values.items()
            if var not in listed and isinstance(value, Weight | Tensor)
        }

    def _name(self, result: ir.Var, weight: ir.Expr) -> str:
        name = str(weight.name if isinstance(weight, ir.Var) and weight not in self.bindings else result.name)
        return self.naming.layers.get(name, name)

    def _convolution(self, result: ir.Var, call: ir.Call) -> LayerSpec:
        weight, n, window = self.weight(call)[0], graph.last_size(result) or 0, window_of(call)
        name, size = self._name(result, weight), math.prod(graph.static_shape_of(weight) or ())
        if call.attrs.groups > 1:
            obstacle = (
                "a depthwise or grouped convolution is bound by memory, and does not use the tensor cores"
            )
        elif window is None:
            obstacle = "its window is too large, or its channels are not known"
        elif (channels := graph.last_size(weight) or 0) % DEPTH:
            first = "as in a first layer, " * (channels <= _MOST_COLOURS)
            obstacle = (
                f"{first}its input's channels are no multiple of {DEPTH}, which an FP8 instruction takes"
            )
        else:
            obstacle = self._obstacle(name, call)
        return LayerSpec(
            name,
            None if self.value(weight) is None else (n, size // n),
            obstacle,
            is_shared=not self.only_multiplied(weight),
            reuse=n * math.prod(each.taps / each.stride for each in window or ()),
        )

    def _spec(self, result: ir.Var, call: ir.Call) -> LayerSpec:
        weight, is_n_by_k = self.weight(call)
        name = self._name(result, weight)
        is_known = self.value(weight) is not None and weight.ty.ndim == 2 + _has_wide_experts(call)
        sizes = graph.static_shape_of(weight) if is_known else None
        return LayerSpec(
            name,
            None if sizes is None else as_matrix(sizes) if is_n_by_k else (sizes[1], sizes[0]),
            self._obstacle(name, call),
            is_head=name in self.naming.heads,
            is_shared=not self.only_multiplied(weight),
            is_router=name in self.naming.routers,
            stored=(self.naming.given or {}).get(name),
        )

    def _obstacle(self, name: str, call: ir.Call) -> str:
        x, weight = call.args[0], self.weight(call)[0]
        value = self.value(weight)
        if graph.dtype_of(weight).startswith("float8"):
            return "the weight is FP8 already"
        read = self.bindings.get(weight)
        if (
            value is None
            and (read.tuple_value if isinstance(read, relax.TupleGetItem) else weight) in self.inputs
        ):
            return "the second operand is an input: give its value in params, or bind it with BindParams"
        if value is None:
            return "the second operand is computed at run time"
        if weight.ty.ndim != 2 and graph.op_name(call) == "matmul":
            return "the weight is not a matrix"
        if not {graph.dtype_of(each) for each in (x, weight, call)} <= set(FLOAT_DTYPES):
            return f"only {', '.join(FLOAT_DTYPES)} are quantized"
        if graph.last_size(x) is None:
            return "the shape of the activations is not known"
        if self.naming.given is not None and name not in self.naming.given:
            return "the model came without it quantized"
        return ""
