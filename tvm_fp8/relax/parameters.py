"""Weights that functions take after their "num_input" inputs, as `relax.frontend.nn` exports them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, relax, tirx
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.runtime import Tensor

from ..runtime.tensors import wrap
from . import graph
from .weights import Weight


@mutator
class _Substituter(PyExprMutator):
    def __init__(self, replacements: Mapping[ir.Var, ir.Var]) -> None:
        super().__init__()
        self.replacements = replacements

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if binding.var in self.replacements:
            binding = relax.VarBinding(binding.var, self.replacements[binding.var])
        super().visit_var_binding_(binding)


def _with(func: relax.Function, weights: list[ir.Var], body: ir.Expr) -> relax.Function:
    params = [*list(func.params)[: int(func.attrs["num_input"])], *weights]
    return relax.Function(params, body, func.ret_ty, func.is_pure, func.attrs)


def _unpacked(func: relax.Function, packed: ir.Var, names: Sequence[str]) -> relax.Function:
    """Each field becomes a parameter. The exporter names its reader after it, and may add a number."""
    if len(names) != len(packed.ty.fields):
        raise ValueError(f"{packed.name} holds {len(packed.ty.fields)} weights, but params has {len(names)}")
    fields: dict[int, ir.Var] = {}
    readers = {}
    for var, value in graph.bindings_of(func).items():
        if isinstance(value, relax.TupleGetItem) and value.tuple_value.same_as(packed):
            name = names[value.index]
            if not re.fullmatch(rf"{re.escape(name.replace('.', '_'))}\d*", str(var.name).replace(".", "_")):
                raise ValueError(
                    f"params has {name} where {packed.name} has {var.name}: keep export_tvm's order"
                )
            readers[var] = fields.setdefault(value.index, relax.Var(name, var.ty))
    body = _Substituter(readers).visit_expr(func.body)
    if packed in set(relax.analysis.free_vars(body)):
        raise ValueError(
            f"{packed.name} is passed on whole or read in a branch, so its weights cannot be replaced"
        )
    return _with(func, [fields[index] for index in sorted(fields)], body)


class Parameters:
    """`module` has each weight in the "params" attribute of the functions that use it."""

    def __init__(self, mod: ir.IRModule, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"params must map the names of weights to tensors, not be a {type(values).__name__}"
            )
        self._values, self._weights = values, dict[str, Weight]()
        self._is_packed: dict[str, bool] = {}
        self.module = mod.clone()
        for name, func in graph.functions_of(mod).items():
            if weights := list(func.params)[int(func.attrs.get("num_input", len(func.params))) :]:
                self._is_packed[name] = len(weights) == 1 and isinstance(weights[0].ty, relax.TupleType)
                self.module[name] = self._attached(
                    _unpacked(func, weights[0], list(values)) if self._is_packed[name] else func
                )
        if not self._is_packed:
            raise ValueError(
                'params needs a function whose attribute "num_input" says where its weights begin'
            )

    def _weight(self, name: str) -> Weight:
        if name not in self._values:
            raise ValueError(f"params has no value for {name}: its names are like {list(self._values)[:3]}")
        if name not in self._weights:
            tensor = wrap(self._values[name], name)
            self._weights[name] = Weight(tuple(tensor.shape), tensor.dtype, [lambda _: tensor.numpy()])
        return self._weights[name]

    def _attached(self, func: relax.Function) -> relax.Function:
        """A free size of a weight, such as a vocabulary's, becomes that of its value."""
        func, sizes = relax.analysis.remove_all_unused(func), dict[ir.Var, int]()
        used, first = set(relax.analysis.free_vars(func.body)), int(func.attrs["num_input"])
        weights = [var for var in list(func.params)[first:] if var in used]
        if len({var.name for var in weights}) < len(weights):
            raise ValueError("two weights of a function have one name, so params cannot tell them apart")
        for var in weights:
            value, shape = self._weight(str(var.name)), graph.shape_of(var) or []
            for size, given in zip(shape, value.shape, strict=False):
                if isinstance(size, tirx.Var):
                    sizes.setdefault(size, given)
            shape = [sizes.get(size, size) if isinstance(size, tirx.Var) else size for size in shape]
            if (value.dtype, list(map(str, value.shape))) != (graph.dtype_of(var), list(map(str, shape))):
                raise ValueError(
                    f"{var.name} must be {graph.dtype_of(var)} of the shape {tuple(shape)}, "
                    f"not {value.dtype} of {value.shape}"
                )
        func = func.bind_symbolic_vars({var: tirx.const(size, "int64") for var, size in sizes.items()})
        names = [str(var.name) for var in weights]
        kept = [var for var in list(func.params)[first:] if var.name in names]
        return _with(func, kept, func.body).with_attr("params", [self._weights[name] for name in names])

    def detached(self, mod: ir.IRModule) -> tuple[ir.IRModule, dict[str, Tensor]]:
        """Each function takes all the weights again, in one order, and packed if it took them so."""
        mod, own, values = mod.clone(), dict[str, dict[str, ir.Var]](), dict[str, Tensor]()
        for name in self._is_packed:
            func = mod[name]
            own[name] = {str(var.name): var for var in list(func.params)[int(func.attrs["num_input"]) :]}
            for key, value in zip(own[name], func.attrs["params"], strict=True):
                if not values.setdefault(key, value).same_as(value):
                    raise ValueError(
                        f"the name {key} is needed for a quantized weight: rename that parameter"
                    )
        for name, is_packed in self._is_packed.items():
            func = mod[name].without_attr("params")
            types = {key: relax.TensorType(value.shape, str(value.dtype)) for key, value in values.items()}
            weights = [own[name][key] if key in own[name] else relax.Var(key, types[key]) for key in values]
            mod[name] = _packed(func, weights) if is_packed else _with(func, weights, func.body)
        return mod, values


def _packed(func: relax.Function, weights: list[ir.Var]) -> relax.Function:
    packed = relax.Var("packed_params", relax.TupleType([var.ty for var in weights]))
    reads = [relax.VarBinding(var, relax.TupleGetItem(packed, index)) for index, var in enumerate(weights)]
    body = relax.SeqExpr([relax.DataflowBlock(reads), *func.body.blocks], func.body.body)
    return relax.analysis.remove_all_unused(relax.BlockBuilder().normalize(_with(func, [packed], body)))
