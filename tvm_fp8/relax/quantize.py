"""Rewrites the linear layers of a Relax module to use FP8 weights."""

import collections
import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..formats import get_format
from ..ops import FLOAT_DTYPES
from ..runtime.quantized import quantize
from ..scaling import Encoding
from . import graph, operators
from .merge import merge_layers
from .recipe import Recipe, check_recipe
from .report import Layer, Report

_OTHER_PRODUCTS = dict.fromkeys(("einsum", "nn.attention", "nn.attention_bias"), "{} is not a linear layer")
_OTHER_PRODUCTS[operators.LINEAR] = "the weight is quantized already"
_PASSES_WEIGHT_ON = ("permute_dims", "astype")


@dataclass(frozen=True)
class Naming:
    """What a frontend knows about a function's parameters, by their names in the graph."""

    layers: Mapping[str, str] = field(default_factory=dict)
    left_alone: Mapping[str, str] = field(default_factory=dict)  # with the reason


def quantize_module(mod: ir.IRModule, recipe: Recipe | None = None) -> tuple[ir.IRModule, Report]:
    """Stores the weights of each linear layer as FP8, and reports on every matmul.

    A weight is a constant, or a parameter whose value is in its function's "params" attribute,
    as TVM's importers leave it with `keep_params_as_input=True`. Build the result with
    `tvm_fp8.compile`, or with the BYOC patterns.
    """
    return quantize_named(mod, check_recipe(recipe), Naming())


def quantize_named(mod: ir.IRModule, recipe: Recipe, naming: Naming) -> tuple[ir.IRModule, Report]:
    if not isinstance(mod, ir.IRModule):
        raise TypeError(f"quantize_module takes an IRModule, not {type(mod).__name__}")
    mod = relax.transform.CanonicalizeBindings()(relax.transform.ConvertToDataflow(min_size=1)(mod))
    rewriters = {
        name: _Rewriter(mod, func, recipe, naming)
        for name, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint)
        if isinstance(func, relax.Function)
    }
    if not rewriters:
        raise ValueError("the module holds no Relax function: for TIR, use tvm_fp8.compile")
    names = [name for rewriter in rewriters.values() for name in rewriter.layer_names()]
    for pattern in recipe.exclude:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"exclude pattern {pattern!r} matches no layer: their names are like {names[:3]}"
            )

    quantized = mod.clone()
    for name, rewriter in rewriters.items():
        quantized[name] = rewriter.rewrite()
    return quantized, Report(tuple(layer for rewriter in rewriters.values() for layer in rewriter.layers))


@mutator
class _Rewriter(PyExprMutator):
    def __init__(self, mod: ir.IRModule, func: relax.Function, recipe: Recipe, naming: Naming) -> None:
        super().__init__(mod)
        self.func, self.recipe, self.naming = func, recipe, naming
        fmt = get_format(recipe.format)
        self.w_encoding = Encoding(fmt, recipe.weights)
        self.x_encoding = Encoding(fmt, recipe.activations) if recipe.activations else None
        self.bindings = graph.bindings_of(func)
        values = func.attrs.get("params", [])
        self.inputs = list(func.params)[: len(func.params) - len(values)]
        self.values = dict(zip(list(func.params)[len(self.inputs) :], values, strict=True))
        self.layers: list[Layer] = []
        self.stored: dict[tuple[ir.Expr, bool], tuple[ir.Expr, ir.Expr, float]] = {}
        self.prepared: dict[ir.Expr, list[ir.Expr]] = {}
        self.users = collections.defaultdict(list)
        for var, value in self.bindings.items():
            for arg in getattr(value, "args", None) or getattr(value, "fields", ()):
                self.users[arg].append(var)

    def layer_names(self) -> list[str]:
        return [
            self._name(var, call) for var, call in self.bindings.items() if graph.op_name(call) == "matmul"
        ]

    def rewrite(self) -> relax.Function:
        body = self.visit_expr(self.func.body)
        func = relax.Function(
            [*self.inputs, *self.values], body, self.func.ret_ty, self.func.is_pure, self.func.attrs
        )
        func = merge_layers(relax.analysis.remove_all_unused(func), self.values)
        if not self.values:
            return func
        used = set(relax.analysis.free_vars(func.body))
        replaced = {weight for weight, _ in self.stored}
        kept = {
            param: value for param, value in self.values.items() if param in used or param not in replaced
        }
        func = relax.Function([*self.inputs, *kept], func.body, func.ret_ty, func.is_pure, func.attrs)
        return func.with_attr("params", list(kept.values()))

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        visited = super().visit_dataflow_block_(block)
        self.prepared.clear()  # its variables end with it
        return visited

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        name = graph.op_name(binding.value)
        if name in _OTHER_PRODUCTS:
            self.layers.append(Layer(str(binding.var.name), False, _OTHER_PRODUCTS[name].format(name)))
        result = self._linear(binding.var, binding.value) if name == "matmul" else None
        super().visit_var_binding_(binding if result is None else relax.VarBinding(binding.var, result))

    def _weight(self, call: ir.Call) -> tuple[ir.Expr, bool]:
        """What the second operand is made from, and whether that is stored as (N, K)."""
        operand = graph.before_widening(call.args[1], self.bindings)
        matrix = graph.transposed(operand, self.bindings)
        if matrix is None:
            return operand, False
        return graph.before_widening(matrix, self.bindings), True

    def _name(self, result: ir.Var, call: ir.Call) -> str:
        weight = self._weight(call)[0]
        name = str(weight.name if isinstance(weight, ir.Var) and weight not in self.bindings else result.name)
        return self.naming.layers.get(name, name)

    def _only_multiplied(self, weight: ir.Expr) -> bool:
        for user in self.users[weight]:
            name = graph.op_name(self.bindings[user])
            if name != "matmul" and not (name in _PASSES_WEIGHT_ON and self._only_multiplied(user)):
                return False
        return True

    def _why_not(self, name: str, call: ir.Call, weight: ir.Expr, value: object) -> str:
        x = call.args[0]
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
        if excluding := [pattern for pattern in self.recipe.exclude if fnmatch.fnmatchcase(name, pattern)]:
            return f"excluded by {excluding[0]!r}"
        if isinstance(weight, ir.Var) and str(weight.name) in self.naming.left_alone:
            return self.naming.left_alone[str(weight.name)]
        if not self._only_multiplied(weight):
            return "another operator, such as an embedding, shares the weight"
        return ""

    def _linear(self, result: ir.Var, call: ir.Call) -> ir.Expr | None:
        name, (weight, is_n_by_k) = self._name(result, call), self._weight(call)
        value: Any = self.values.get(weight, graph.constant_value(weight))
        sizes = graph.static_shape_of(weight) if value is not None and weight.ty.ndim == 2 else None
        shape = None if sizes is None else (sizes[0], sizes[1]) if is_n_by_k else (sizes[1], sizes[0])
        if reason := self._why_not(name, call, weight, value):
            self.layers.append(Layer(name, False, reason, shape))
            return None

        before = after = 0  # a weight that several matmuls share is counted once
        if (weight, is_n_by_k) not in self.stored:
            array = value.numpy()
            before, after = array.nbytes, self._store(name, weight, is_n_by_k, array)
        data, scale, error = self.stored[weight, is_n_by_k]
        self.layers.append(Layer(name, True, str(self.recipe), shape, before, after, error))

        x = self._activations(graph.before_widening(call.args[0], self.bindings))
        layer = operators.linear([*x, data, scale], self.x_encoding, self.w_encoding, graph.dtype_of(call))
        return self.builder_.normalize(layer)

    def _activations(self, x: ir.Expr) -> list[ir.Expr]:
        """The operands that stand for x. An input that several layers read is quantized once."""
        for earlier, operands in self.prepared.items():
            if graph.is_same_value(x, earlier, self.bindings):
                return operands
        self.prepared[x] = [self.visit_expr(x)]
        if self.x_encoding:
            pair = self.builder_.emit(operators.quantize(self.prepared[x][0], self.x_encoding))
            self.prepared[x] = [self.builder_.emit(relax.TupleGetItem(pair, index)) for index in (0, 1)]
        return self.prepared[x]

    def _store(self, name: str, weight: ir.Expr, is_n_by_k: bool, array: np.ndarray) -> int:
        """Quantizes a weight, and gives its new size."""
        matrix = array if is_n_by_k else array.T
        quantized = quantize(matrix, self.w_encoding.format, self.w_encoding.scaling)
        if not np.isfinite(quantized.scale).all():
            negative = (
                "" if self.w_encoding.format.signed else ", or a negative value, which the format lacks"
            )
            raise ValueError(f"the weight of {name} holds NaN or infinity{negative}")
        exact = matrix.astype(np.float32, copy=False)
        squares = [
            np.einsum("ij,ij->", a, a, dtype=np.float64) for a in (quantized.dequantize() - exact, exact)
        ]

        stored, data = [], quantized.data.view(self.w_encoding.data_dtype)
        for suffix, part in (("fp8", data), ("scale", quantized.scale.view(self.w_encoding.scale_dtype))):
            tensor = tvm.runtime.tensor(part)
            if isinstance(weight, ir.Var):
                layout = "" if is_n_by_k else "_t"
                stored.append(
                    relax.Var(
                        f"{weight.name}{layout}_{suffix}", relax.TensorType(part.shape, str(part.dtype))
                    )
                )
                self.values[stored[-1]] = tensor
            else:
                stored.append(relax.const(tensor))
        self.stored[weight, is_n_by_k] = stored[0], stored[1], float(np.sqrt(squares[0] / (squares[1] or 1)))
        return quantized.data.nbytes + quantized.scale.nbytes
