"""Rewrites the linear layers of a Relax module to use FP8 weights."""

from typing import Any

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..quantization.recipe import Recipe, Scheme, check_patterns, check_recipe, no_calibration, static_scale
from ..quantization.report import Layer, Report
from ..quantization.weights import quantize_weight
from . import graph, operators
from .calibration import largest_inputs
from .matmuls import Matmuls, Naming
from .merge import merge_layers

_OTHER_PRODUCTS = dict.fromkeys(("einsum", "nn.attention", "nn.attention_bias"), "{} is not a linear layer")
_OTHER_PRODUCTS[operators.LINEAR] = "the weight is quantized already"


def quantize_module(
    mod: ir.IRModule, recipe: Recipe | str | None = None, *, calibration: Any = None
) -> tuple[ir.IRModule, Report]:
    """Stores the weights of each linear layer as FP8, and reports on every matmul.

    A weight is a constant, or a parameter whose value is in its function's "params" attribute,
    as TVM's importers leave it with `keep_params_as_input=True`. For static scales, `calibration`
    holds batches of inputs to "main". Build the result with `tvm_fp8.compile`, or with the BYOC patterns.
    """
    return quantize_named(mod, check_recipe(recipe), Naming(), calibration)


def quantize_named(
    mod: ir.IRModule, recipe: Recipe, naming: Naming, calibration: Any = None
) -> tuple[ir.IRModule, Report]:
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
    check_patterns(recipe, [name for rewriter in rewriters.values() for name in rewriter.matmuls.names()])
    if calibration is not None and not recipe.static:
        raise ValueError("here calibration data serves only static scales, which the recipe does not have")
    if recipe.static and naming.input_scales is None:
        for name, rewriter in rewriters.items():
            rewriter.calibrate(mod, calibration if name.name_hint == "main" else None)

    quantized = mod.clone()
    for name, rewriter in rewriters.items():
        quantized[name] = rewriter.rewrite()
    return quantized, Report(tuple(layer for rewriter in rewriters.values() for layer in rewriter.layers))


@mutator
class _Rewriter(PyExprMutator):
    def __init__(self, mod: ir.IRModule, func: relax.Function, recipe: Recipe, naming: Naming) -> None:
        super().__init__(mod)
        self.func, self.recipe = func, recipe
        self.given, self.input_scales = naming.given or {}, dict(naming.input_scales or {})
        self.matmuls = Matmuls(func, recipe, naming)
        self.bindings, self.values = self.matmuls.bindings, self.matmuls.values
        self.layers: list[Layer] = []
        self.stored: dict[tuple[ir.Expr, bool], tuple[ir.Expr, ir.Expr, float | None]] = {}
        self.prepared: dict[tuple, list[ir.Expr]] = {}

    def calibrate(self, mod: ir.IRModule, calibration: Any) -> None:
        layers = [
            (name, var)
            for var, call in self.bindings.items()
            if graph.op_name(call) == "matmul"
            and not self.matmuls.why_not(name := self.matmuls.name(var, call), call)
        ]
        if layers and calibration is None:
            raise no_calibration([name for name, _ in layers])
        found = largest_inputs(mod, [var for _, var in layers], calibration) if layers else ()
        for (name, _), largest in zip(layers, found, strict=True):  # layers that share a weight share a name
            scale = static_scale(name, float(largest), self.recipe)
            self.input_scales[name] = max(scale, self.input_scales.get(name, 0))

    def rewrite(self) -> relax.Function:
        body = self.visit_expr(self.func.body)
        func = relax.Function(
            [*self.matmuls.inputs, *self.values], body, self.func.ret_ty, self.func.is_pure, self.func.attrs
        )
        func = merge_layers(relax.analysis.remove_all_unused(func), self.values)
        if not self.values:
            return func
        used = set(relax.analysis.free_vars(func.body))
        replaced = {weight for weight, _ in self.stored}
        kept = {
            param: value for param, value in self.values.items() if param in used or param not in replaced
        }
        func = relax.Function([*self.matmuls.inputs, *kept], func.body, func.ret_ty, func.is_pure, func.attrs)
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

    def _linear(self, result: ir.Var, call: ir.Call) -> ir.Expr | None:
        name, (weight, is_n_by_k) = self.matmuls.name(result, call), self.matmuls.weight(call)
        value = self.matmuls.value(weight)
        sizes = graph.static_shape_of(weight) if value is not None and weight.ty.ndim == 2 else None
        shape = None if sizes is None else (sizes[0], sizes[1]) if is_n_by_k else (sizes[1], sizes[0])
        is_uncalibrated = self.recipe.static and name not in self.input_scales
        if reason := self.matmuls.why_not(name, call) or "its input was not calibrated" * is_uncalibrated:
            self.layers.append(Layer(name, False, reason, shape))
            return None

        given = self.given.get(name)
        scheme = given.scheme if given else Scheme.of(self.recipe)
        before = after = 0  # a weight that several matmuls share is counted once
        if (weight, is_n_by_k) not in self.stored:
            before, after = self._store(name, weight, is_n_by_k, scheme)
        data, scale, error = self.stored[weight, is_n_by_k]
        self.layers.append(Layer(name, True, str(scheme), shape, before, after, error))

        input_scale = given.input_scale if given else self.input_scales.get(name)
        x = self._activations(graph.before_widening(call.args[0], self.bindings), scheme, input_scale)
        layer = operators.linear([*x, data, scale], scheme.activations, scheme.weights, graph.dtype_of(call))
        return self.builder_.normalize(layer)

    def _activations(self, x: ir.Expr, scheme: Scheme, input_scale: float | None) -> list[ir.Expr]:
        """The operands that stand for x. An input that several layers read is quantized once."""
        how = scheme.activations, scheme.limit, input_scale
        for (earlier, its_way), operands in self.prepared.items():
            if its_way == how and graph.is_same_value(x, earlier, self.bindings):
                return operands
        emit, value = self.builder_.emit, self.visit_expr(x)
        if scheme.limit:
            value = emit(R.clip(value, -scheme.limit, scheme.limit))
        if scheme.activations is None:
            operands = [value]
        elif input_scale is None:
            pair = emit(operators.quantize(value, scheme.activations))
            operands = [emit(relax.TupleGetItem(pair, index)) for index in (0, 1)]
        else:
            # A scalar would be written into the code, and each layer would compile a function of its own.
            divisor, grid = (relax.const(np.full(shape, input_scale, np.float32)) for shape in (1, (1, 1)))
            scaled = R.divide(R.astype(value, "float32"), divisor)
            operands = [emit(R.astype(scaled, scheme.activations.data_dtype)), grid]
        self.prepared[x, how] = operands
        return operands

    def _store(self, name: str, weight: ir.Expr, is_n_by_k: bool, scheme: Scheme) -> tuple[int, int]:
        """Quantizes a weight, and gives its size before and after."""
        error: float | None = None
        if name in self.given:
            quantized = self.given[name].weight
        else:
            array = self.matmuls.value(weight).numpy()
            quantized, error = quantize_weight(name, array if is_n_by_k else array.T, scheme.weights)

        stored, data = [], quantized.data.view(scheme.weights.data_dtype)
        for suffix, part in (("fp8", data), ("scale", quantized.scale.view(scheme.weights.scale_dtype))):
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
        self.stored[weight, is_n_by_k] = stored[0], stored[1], error
        after = data.nbytes + quantized.scale.nbytes
        if error is None:
            return after, after
        return array.nbytes if self.matmuls.only_multiplied(weight) else 0, after
