"""Replaces each region of a module by a call to its kernel."""

from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..ops import GraphOperator
from . import graph
from .library import Library, static_part, types_of
from .regions import Region, regions_of


@mutator
class _Caller(PyExprMutator):
    def __init__(self, mod: ir.IRModule, library: Library) -> None:
        super().__init__(mod)
        self.library = library
        self.regions: dict[ir.Var, Region] = {}
        self.values: dict[ir.Var, ir.Expr] = {}
        self.symbols: dict[tuple, str] = {}

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        for region in regions_of(block, self.library.target, self.library.cast):
            self.regions |= dict.fromkeys(region.results, region)
        return super().visit_dataflow_block_(block)

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if binding.var in self.regions:
            if binding.var not in self.values:
                self._call(self.regions[binding.var])
            binding = relax.VarBinding(binding.var, self.builder_.normalize(self.values[binding.var]))
        super().visit_var_binding_(binding)

    def _symbol(self, op: GraphOperator, types: list[ir.Type]) -> str:
        """Layers that compute the same, in the same shapes, share a kernel."""
        if (key := (op, *map(static_part, types))) not in self.symbols:
            places = {name: place for place, name in enumerate(op.unit_operands)}
            self.symbols[key] = self.library.add(op, types, places)
        return self.symbols[key]

    def _call(self, region: Region) -> None:
        inputs = [self.visit_expr(region.inputs[name]) for name in region.op.inputs]
        types = [ty for var in region.results for ty in types_of(var)]
        symbol = self._symbol(region.op, [*(each.ty for each in inputs), *types])
        call = relax.call_dps_packed(symbol, inputs, types if len(types) > 1 else types[0])
        if len(types) == 1:
            self.values[region.results[0]] = call
            return
        outputs = self.builder_.emit(call)
        fields = iter([self.builder_.emit(relax.TupleGetItem(outputs, index)) for index in range(len(types))])
        for var in region.results:
            own = [next(fields) for _ in types_of(var)]
            self.values[var] = relax.Tuple(own) if isinstance(var.ty, ir.TupleType) else own[0]


def call_kernels(mod: ir.IRModule, library: Library) -> ir.IRModule:
    """Functions that a user has partitioned are left to their code generators."""
    caller, calling = _Caller(mod, library), mod.clone()
    for name, func in graph.functions_of(mod).items():
        if not graph.is_partitioned(func):
            calling[name] = relax.analysis.remove_all_unused(caller.visit_expr(func))
    if not library.kernels:
        return mod
    libraries = [*(mod.attrs or {}).get("external_mods", ()), *library.build()]
    return relax.transform.CanonicalizeBindings()(calling).with_attr("external_mods", libraries)
