"""Rewrites the linear layers and the convolutions of a Relax module to use FP8 weights."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.runtime import Device, Tensor

from ..lowering.targets import TargetLike, resolve_target
from ..numerics.scaling import Encoding
from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.plan import make_plan
from ..quantization.recipe import Recipe, attention_encoding, check_recipe
from ..quantization.report import Layer, Report
from ..quantization.scheme import Scheme
from . import graph, operators
from .attention import fuse_attention
from .calibration import RelaxStudy
from .filters import Filters
from .matching import match_convolution
from .matmuls import Matmuls, Naming
from .merge import merge_layers
from .parameters import Parameters
from .weights import Quantization, Weight, all_loaded, source_of


@overload
def quantize_module(
    mod: ir.IRModule, recipe: Recipe | str | None = None, *, calibration: Any = None, params: None = None
) -> tuple[ir.IRModule, Report]: ...


@overload
def quantize_module(
    mod: ir.IRModule,
    recipe: Recipe | str | None = None,
    *,
    calibration: Any = None,
    params: Mapping[str, Any],
) -> tuple[ir.IRModule, Report, dict[str, Tensor]]: ...


def quantize_module(
    mod: ir.IRModule,
    recipe: Recipe | str | None = None,
    *,
    calibration: Any = None,
    params: Mapping[str, Any] | None = None,
) -> tuple:
    """Stores the weights of each linear layer and convolution as FP8, and reports on every one.

    Convolutions get their channels last, and take in the batch norm that follows them.

    A weight is a constant, or a parameter whose value is in its function's "params" attribute,
    as TVM's importers leave it with `keep_params_as_input=True`. For static scales, `calibration`
    holds batches of inputs to "main". Build the result with `tvm_fp8.compile`, or with the BYOC patterns.

    For a module from `relax.frontend.nn`, `params` gives the weights by name. The new weights are then a
    third result, in the order that the functions take them.
    """
    if not isinstance(mod, ir.IRModule):
        raise TypeError(f"quantize_module takes an IRModule, not {type(mod).__name__}")
    if params is not None:
        parameters = Parameters(mod, params)
        mod, report = quantize_module(parameters.module, recipe, calibration=calibration)
        mod, values = parameters.detached(mod)
        return mod, report, values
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
        filters = Filters(
            relax.transform.CanonicalizeBindings()(relax.transform.ConvertToDataflow(min_size=1)(mod))
        )
        renamed = {
            name: naming.layers.get(origin, origin) + end for name, (origin, end) in filters.origins.items()
        }
        self.module, naming = filters.module, dataclasses.replace(naming, layers={**naming.layers, **renamed})
        self._matmuls = {
            name: Matmuls(func, naming) for name, func in graph.functions_of(self.module).items()
        }
        if not self._matmuls:
            raise ValueError("the module holds no Relax function: for TIR, use tvm_fp8.compile")
        self._note_shared_weights()
        self.specs = [spec for matmuls in self._matmuls.values() for spec in matmuls.specs.values()]

    def _note_shared_weights(self) -> None:
        """One function may look up embeddings in the weight that another multiplies by."""
        everything = self._matmuls.values()
        shared = {x.source(var) for x in everything for var in x.values if not x.only_multiplied(var)}
        for matmuls in everything:
            for result, spec in matmuls.specs.items():
                if spec.shape and matmuls.source(matmuls.weight(matmuls.bindings[result])[0]) in shared:
                    matmuls.specs[result] = dataclasses.replace(spec, is_shared=True)

    def study(self, calibration: Any, target: TargetLike = None) -> RelaxStudy:
        if "main" not in self._matmuls:
            raise ValueError('calibration data is for the function "main", which the module lacks')
        return RelaxStudy(self.module, self._matmuls["main"].specs, calibration, resolve_target(target))

    def quantized(self, plan: Sequence[LayerPlan], device: Device) -> tuple[ir.IRModule, Report]:
        """Rewrites the graph by shapes alone, and then streams each weight through its plan to `device`."""
        mod, plans = self.module.clone(), {layer.spec: layer for layer in plan}
        stored: dict[Hashable, _Stored] = {}
        rewriters = {name: _Rewriter(self.module, x, plans, stored) for name, x in self._matmuls.items()}
        values = {name: each.values for name, each in rewriters.items()}
        functions = merge_layers(
            {name: x.rewrite(self.module[name]) for name, x in rewriters.items()}, values
        )
        read = {name: set(relax.analysis.free_vars(func.body)) for name, func in functions.items()}
        for name, rewriter in rewriters.items():
            dropped = {weight for weight, _ in rewriter.operands} - read[name]
            values[name] = {var: value for var, value in values[name].items() if var not in dropped}
        tensors = all_loaded({value: value for own in values.values() for value in own.values()}, device)
        for name, func in functions.items():
            params = [*self._matmuls[name].inputs, *values[name]]
            func = relax.Function(params, func.body, func.ret_ty, func.is_pure, func.attrs)
            own = [tensors[value] for value in values[name].values()]
            mod[name] = func.with_attr("params", own) if own else func
        still_wide = {source_of(var, own) for name, own in values.items() for var in own if var in read[name]}
        lines = {spec: line for x in rewriters.values() for spec, line in x.report_lines(still_wide).items()}
        others = {name: size for x in self._matmuls.values() for name, size in x.other_weights().items()}
        return mod, Report(tuple(lines.get(x.spec) or x.report_line() for x in plan), other_weights=others)


class _Stored(NamedTuple):
    operands: Sequence[Weight | ir.Expr]  # the data and the scales, which are constants if the weight was one
    encoding: Encoding
    source: Hashable
    first_user: LayerSpec  # a weight that several matmuls share is counted once
    bytes_before: int
    bytes_after: int
    quantization: Quantization | None


@mutator
class _Rewriter(PyExprMutator):
    def __init__(
        self,
        mod: ir.IRModule,
        matmuls: Matmuls,
        plans: Mapping[LayerSpec, LayerPlan],
        stored: dict[Hashable, _Stored],
    ) -> None:
        """`stored` is shared by the rewriters of all functions."""
        super().__init__(mod)
        self.matmuls, self.stored = matmuls, stored
        self.plans = {result: plans[spec] for result, spec in matmuls.specs.items()}
        self.bindings, self.values = matmuls.bindings, dict(matmuls.values)
        self.operands: dict[tuple[ir.Expr, bool], list[ir.Expr]] = {}
        self.layers: list[tuple[LayerPlan, _Stored]] = []
        self.prepared: dict[tuple, list[ir.Expr]] = {}

    def rewrite(self, func: relax.Function) -> relax.Function:
        body = self.visit_expr(func.body)
        return relax.analysis.remove_all_unused(
            relax.Function([*self.matmuls.inputs, *self.values], body, func.ret_ty, func.is_pure, func.attrs)
        )

    def report_lines(self, still_wide: Collection[Hashable]) -> dict[LayerSpec, Layer]:
        """Call this after the weights are loaded, which measures their errors."""
        lines = {}
        for plan, stored in self.layers:
            before = 0 if stored.quantization and stored.source in still_wide else stored.bytes_before
            sizes = (before, stored.bytes_after) if plan.spec is stored.first_user else (0, 0)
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
        if (key := (self.matmuls.source(weight), is_n_by_k)) not in self.stored:
            self.stored[key] = self._store(plan.spec, weight, is_n_by_k, scheme)
        if (weight, is_n_by_k) not in self.operands:
            parts = zip(self.stored[key].operands, ("_fp8", "_scale", "_tensor_scale"), strict=False)
            self.operands[weight, is_n_by_k] = [
                self._parameter(f"{weight.name}{'' if is_n_by_k else '_t'}{end}", part)
                if isinstance(part, Weight)
                else part
                for part, end in parts
            ]
        w = self.operands[weight, is_n_by_k]
        self.layers.append((plan, self.stored[key]))

        if graph.op_name(call) == operators.GROUPED_LINEAR:
            x, ends = self._sorted(call.args[0], scheme, plan.input_scale), self.visit_expr(call.args[2])
            wide: Any = operators.read_call(call).op
            op = dataclasses.replace(wide, x=scheme.activations or wide.x, w=self.stored[key].encoding)
            return self.builder_.normalize(operators.call_of(op, [*x, *w, ends]))
        x = self._activations(graph.before_widening(call.args[0], self.bindings), scheme, plan.input_scale)
        if found := match_convolution(call):
            wide = found.op
            op = dataclasses.replace(wide, x=scheme.activations or wide.x, w=scheme.weights)
            return self.builder_.normalize(operators.call_of(op, [*x, *w]))
        layer = operators.linear([*x, *w], scheme.activations, scheme.weights, graph.dtype_of(call))
        return self.builder_.normalize(layer)

    def _sorted(self, x: ir.Expr, scheme: Scheme, input_scale: float | None) -> list[ir.Expr]:
        """A token is quantized once for all its experts, unless it shares its scales with neighbours."""
        take, emit = graph.producer(x, operators.TAKE_ROWS, self.bindings), self.builder_.emit
        if take is None or not scheme.activations or (height := scheme.activations.block[0]) not in (1, None):
            return self._activations(x, scheme, input_scale)
        (data, scale), tokens = (
            self._activations(take.args[0], scheme, input_scale),
            self.visit_expr(take.args[1]),
        )
        if height is None:
            return [emit(operators.call(operators.TAKE_ROWS, [data, tokens])), scale]
        pair = emit(operators.call(operators.TAKE_ROWS, [data, scale, tokens]))
        return [emit(relax.TupleGetItem(pair, index)) for index in (0, 1)]

    def _parameter(self, name: str, value: Weight) -> ir.Var:
        self.values[var := relax.Var(name, relax.TensorType(value.shape, value.dtype))] = value
        return var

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
        if spec.reuse is not None and spec.shape:  # a convolution's filters are the rows of a matrix
            wide = wide.reshaped(spec.shape)
        if spec.stored:
            encoding = spec.stored.weight._encoding
            kinds = zip(
                spec.stored.weight._parts,
                (encoding.data_dtype, encoding.scale_dtype, "float32"),
                strict=False,
            )
            parts = [dataclasses.replace(Weight.of(each), dtype=dtype) for each, dtype in kinds]
        else:
            quantization = Quantization(spec.name, wide, is_n_by_k, encoding)
            parts, encoding = quantization.weights(), quantization.encoding

        operands = [x if isinstance(weight, ir.Var) else relax.const(x.load(tvm.cpu())) for x in parts]
        after = sum(each.nbytes for each in parts)
        before = after if spec.stored else 0 if spec.is_shared else wide.nbytes
        return _Stored(operands, encoding, self.matmuls.source(weight), spec, before, after, quantization)
