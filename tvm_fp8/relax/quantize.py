"""Rewrites the linear layers of a Relax module to use FP8 weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.runtime import Device

from ..lowering.targets import TargetLike, resolve_target
from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.plan import make_plan
from ..quantization.recipe import Recipe, attention_encoding, check_recipe
from ..quantization.report import Layer, Report
from ..quantization.scheme import Scheme
from . import graph, operators
from .attention import fuse_attention
from .calibration import RelaxStudy
from .matmuls import Matmuls, Naming
from .merge import merge_layers
from .weights import Quantization, Weight, all_loaded


def quantize_module(
    mod: ir.IRModule, recipe: Recipe | str | None = None, *, calibration: Any = None
) -> tuple[ir.IRModule, Report]:
    """Stores the weights of each linear layer as FP8, and reports on every matmul.

    A weight is a constant, or a parameter whose value is in its function's "params" attribute,
    as TVM's importers leave it with `keep_params_as_input=True`. For static scales, `calibration`
    holds batches of inputs to "main". Build the result with `tvm_fp8.compile`, or with the BYOC patterns.
    """
    recipe, layers, notes = check_recipe(recipe), ModuleLayers(mod, Naming()), dict[str, str]()
    if recipe.attention:
        mod, notes = fuse_attention(layers.module, Naming(), attention_encoding(recipe))
        layers = ModuleLayers(mod, Naming())
    if calibration is not None and not recipe.static:
        raise ValueError("here calibration data serves only static scales, which the recipe does not have")
    study = None if calibration is None else layers.study(calibration)
    mod, report = layers.quantized(make_plan(recipe, layers.specs, study), tvm.cpu())
    return mod, dataclasses.replace(report, attention=notes)


class ModuleLayers:
    """The matmuls of a module's functions: it describes them to the planner, and then follows the plan."""

    def __init__(self, mod: ir.IRModule, naming: Naming) -> None:
        if not isinstance(mod, ir.IRModule):
            raise TypeError(f"quantize_module takes an IRModule, not {type(mod).__name__}")
        self.module = relax.transform.CanonicalizeBindings()(
            relax.transform.ConvertToDataflow(min_size=1)(mod)
        )
        self._matmuls = {
            name.name_hint: Matmuls(func, naming)
            for name, func in sorted(self.module.functions_items(), key=lambda item: item[0].name_hint)
            if isinstance(func, relax.Function)
        }
        if not self._matmuls:
            raise ValueError("the module holds no Relax function: for TIR, use tvm_fp8.compile")
        self.specs = [spec for matmuls in self._matmuls.values() for spec in matmuls.specs.values()]

    def study(self, calibration: Any, target: TargetLike = None) -> RelaxStudy:
        if "main" not in self._matmuls:
            raise ValueError('calibration data is for the function "main", which the module lacks')
        return RelaxStudy(self.module, self._matmuls["main"].specs, calibration, resolve_target(target))

    def quantized(self, plan: Sequence[LayerPlan], device: Device) -> tuple[ir.IRModule, Report]:
        """Rewrites the graph by shapes alone, and then streams each weight through its plan to `device`."""
        mod, plans = self.module.clone(), {layer.spec: layer for layer in plan}
        lines: dict[LayerSpec, Layer] = {}
        for name, matmuls in self._matmuls.items():
            rewriter = _Rewriter(self.module, self.module[name], matmuls, plans)
            mod[name] = rewriter.rewrite(device)
            lines |= rewriter.report_lines()
        return mod, Report(tuple(lines.get(layer.spec) or layer.report_line() for layer in plan))


class _Stored(NamedTuple):
    data: ir.Expr
    scale: ir.Expr
    first_user: LayerSpec  # a weight that several matmuls share is counted once
    bytes_before: int
    bytes_after: int
    quantization: Quantization | None


@mutator
class _Rewriter(PyExprMutator):
    def __init__(
        self, mod: ir.IRModule, func: relax.Function, matmuls: Matmuls, plans: Mapping[LayerSpec, LayerPlan]
    ) -> None:
        super().__init__(mod)
        self.func, self.matmuls = func, matmuls
        self.plans = {result: plans[spec] for result, spec in matmuls.specs.items()}
        self.bindings, self.values = matmuls.bindings, dict(matmuls.values)
        self.stored: dict[tuple[ir.Expr, bool], _Stored] = {}
        self.layers: list[tuple[LayerPlan, _Stored]] = []
        self.prepared: dict[tuple, list[ir.Expr]] = {}

    def rewrite(self, device: Device) -> relax.Function:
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
        return func.with_attr("params", list(all_loaded(kept, device).values()))

    def report_lines(self) -> dict[LayerSpec, Layer]:
        """After the weights are loaded, which measures their errors."""
        lines = {}
        for plan, stored in self.layers:
            sizes = (stored.bytes_before, stored.bytes_after) if plan.spec is stored.first_user else (0, 0)
            error = stored.quantization.error if stored.quantization else None
            lines[plan.spec] = plan.report_line(*sizes, error)
        return lines

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        visited = super().visit_dataflow_block_(block)
        self.prepared.clear()  # its variables end with it
        return visited

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if (plan := self.plans.get(binding.var)) and plan.scheme:
            binding = relax.VarBinding(binding.var, self._linear(binding.value, plan, plan.scheme))
        super().visit_var_binding_(binding)

    def _linear(self, call: ir.Call, plan: LayerPlan, scheme: Scheme) -> ir.Expr:
        weight, is_n_by_k = self.matmuls.weight(call)
        if (weight, is_n_by_k) not in self.stored:
            self.stored[weight, is_n_by_k] = self._store(plan.spec, weight, is_n_by_k, scheme)
        data, scale, *_ = stored = self.stored[weight, is_n_by_k]
        self.layers.append((plan, stored))

        x = self._activations(graph.before_widening(call.args[0], self.bindings), scheme, plan.input_scale)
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

    def _store(self, spec: LayerSpec, weight: ir.Expr, is_n_by_k: bool, scheme: Scheme) -> _Stored:
        wide, encoding, quantization = Weight.of(self.matmuls.value(weight)), scheme.weights, None
        if spec.stored:
            data = dataclasses.replace(Weight.of(spec.stored.weight.data), dtype=encoding.data_dtype)
            scale = dataclasses.replace(Weight.of(spec.stored.weight.scale), dtype=encoding.scale_dtype)
        else:
            quantization = Quantization(spec.name, wide, is_n_by_k, encoding)
            data, scale = quantization.weights()

        def operand(part: Weight, suffix: str) -> ir.Expr:
            if not isinstance(weight, ir.Var):
                return relax.const(part.load(tvm.cpu()))
            name = f"{weight.name}{'' if is_n_by_k else '_t'}_{suffix}"
            self.values[var := relax.Var(name, relax.TensorType(part.shape, part.dtype))] = part
            return var

        after = data.nbytes + scale.nbytes
        before = after if spec.stored else 0 if spec.is_shared else wide.nbytes
        return _Stored(operand(data, "fp8"), operand(scale, "scale"), spec, before, after, quantization)
