"""Replaces each region of a module by a call to its kernel, and compiles those into one library."""

import dataclasses
from typing import Any

from tvm import ir, relax, tirx
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.target import Target

from ..lowering.paths import Path
from ..lowering.pipeline import build
from ..lowering.targets import compute_capability
from ..ops.linear import Linear, Operator
from ..schedules.core import records
from ..schedules.core.operator import TunableOperator
from ..schedules.core.selection import Choice, choices_among
from ..schedules.core.variant import function_of, static_rows
from .byoc import parameter_of, types_of
from .regions import Region, regions_of


class _Library:
    """Layers that compute the same, in the same shapes, share a kernel."""

    def __init__(self, target: Target, cast: Path | None) -> None:
        self.target, self.cast = target, cast
        self.kernels: dict[str, tirx.PrimFunc] = {}
        self.choices: list[Choice] = []
        self._symbols: dict[tuple, str] = {}

    def symbol(self, op: Operator, types: list[ir.Type]) -> str:
        op = dataclasses.replace(op, cast=self.cast) if isinstance(op, Linear) else op
        params = {name: parameter_of(ty, name) for name, ty in zip(op.operands(1), types, strict=True)}
        shapes: dict[str, tuple[Any, ...]] = {
            name: tuple(size.value if isinstance(size, tirx.IntImm) else None for size in param.shape)
            for name, param in params.items()
        }
        if (key := (op, *shapes.values())) not in self._symbols:
            symbol = self._symbols[key] = f"tvm_fp8_kernel{len(self._symbols)}"
            m = static_rows(params["out" if isinstance(op, Linear) else "data"].shape)
            variants = records.variants(TunableOperator(op), self.target, m)
            self.kernels[symbol] = function_of(op, variants, params, list(params.values()), symbol)
            self.choices += choices_among(str(op), variants, m)
        return self._symbols[key]


@mutator
class _Caller(PyExprMutator):
    def __init__(self, mod: ir.IRModule, regions: list[Region], library: _Library) -> None:
        super().__init__(mod)
        self.regions, self.library = {var: region for region in regions for var in region.results}, library
        self.values: dict[ir.Var, ir.Expr] = {}

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if binding.var in self.regions:
            if binding.var not in self.values:
                self._call(self.regions[binding.var])
            binding = relax.VarBinding(binding.var, self.builder_.normalize(self.values[binding.var]))
        super().visit_var_binding_(binding)

    def _call(self, region: Region) -> None:
        inputs = [
            self.visit_expr(region.inputs[name]) for name in region.op.operands(1) if name in region.inputs
        ]
        types = [ty for var in region.results for ty in types_of(var)]
        symbol = self.library.symbol(region.op, [*(each.ty for each in inputs), *types])
        call = relax.call_dps_packed(symbol, inputs, types if len(types) > 1 else types[0])
        if len(types) == 1:
            self.values[region.results[0]] = call
            return
        outputs = self.builder_.emit(call)
        fields = iter([self.builder_.emit(relax.TupleGetItem(outputs, index)) for index in range(len(types))])
        for var in region.results:
            own = [next(fields) for _ in types_of(var)]
            self.values[var] = relax.Tuple(own) if isinstance(var.ty, ir.TupleType) else own[0]


def fuse_kernels(mod: ir.IRModule, target: Target, cast: Path | None) -> tuple[ir.IRModule, list[Choice]]:
    library, fused = _Library(target, cast), mod.clone()
    for name, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
        is_ours_to_change = isinstance(func, relax.Function) and not {"Codegen", "Composite"} & set(
            func.attrs.keys()
        )
        if is_ours_to_change and (regions := list(regions_of(func, compute_capability(target)))):
            fused[name] = relax.analysis.remove_all_unused(_Caller(mod, regions, library).visit_expr(func))
    if not library.kernels:
        return mod, []
    libraries = [*(mod.attrs or {}).get("external_mods", ()), build(ir.IRModule(library.kernels), target).mod]
    fused = relax.transform.CanonicalizeBindings()(fused).with_attr("external_mods", libraries)
    return fused, list(dict.fromkeys(library.choices))
