"""Stores each convolution's filters as its kernel reads them, with any batch norm that follows folded in."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import mutator

from ..runtime.tensors import wrap
from ..schedules.core.tensors import FLOAT_DTYPES
from . import graph, views
from .channels_last import channels_last
from .convolutions import AXES, is_ready
from .rewriting import BlockRewriter
from .weights import Weight, source_of

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_MOVES: dict[str, Callable[[Any, np.ndarray], np.ndarray]] = {
    "astype": lambda _, x: x,
    "permute_dims": lambda call, x: x.transpose(call.attrs.axes and [*map(int, call.attrs.axes)]),
    "flip": lambda call, x: np.flip(x, int(call.attrs.axis)),
    "nn.pad": lambda call, x: np.pad(x, np.reshape([*map(int, call.attrs.pad_width)], (-1, 2))),
    **dict.fromkeys(views.RESHAPES, lambda call, x: x.reshape(graph.static_shape_of(call))),
}


class _Known(NamedTuple):
    """A tensor that follows from weights alone."""

    read: Callable[[], np.ndarray]
    origin: ir.Expr  # the largest of those weights
    key: Hashable  # it is equal where several layers or functions compute the same


class Filters:
    """`module` has the new weights, and `origins` the weight that each came from and its name's suffix."""

    def __init__(self, mod: ir.IRModule, replaces_parameters: bool = True) -> None:
        self.module, self.origins = mod, dict[str, tuple[str, str]]()
        self.stored: dict[Hashable, tuple[str, Weight]] = {}
        functions = graph.functions_of(mod).values()
        if not any(graph.op_name(x) in AXES for func in functions for x in graph.bindings_of(func).values()):
            return
        self._taken = {str(param.name) for func in functions for param in func.params}
        self.module = channels_last(relax.transform.DecomposeOpsForInference()(mod)).clone()
        for name, func in graph.functions_of(self.module).items():
            if not graph.is_partitioned(func):
                self.module[name] = self._folded(
                    func, list(func.attrs.get("params", [])) * replaces_parameters
                )

    def new_name(self, origin: str, role: str) -> str:
        names = (f"{origin}_{role}{nth or ''}" for nth in itertools.count())
        self._taken.add(name := next(each for each in names if each not in self._taken))
        self.origins[name] = origin, "" if role == "filters" else f".{role}"
        return name

    def _folded(self, func: relax.Function, weights: list[Any]) -> relax.Function:
        inputs = list(func.params)[: len(func.params) - len(weights)]
        values = dict(zip(list(func.params)[len(inputs) :], weights, strict=True))
        folder = _Folder(self, values)
        body = folder.visit_expr(func.body)
        values |= dict(folder.parameters.values())
        changed = relax.Function([*inputs, *values], body, func.ret_ty, func.is_pure, func.attrs)
        changed = relax.analysis.remove_all_unused(changed)
        before, after = (set(relax.analysis.free_vars(each.body)) for each in (func, changed))
        kept = {var: value for var, value in values.items() if var in after or var not in before}
        changed = relax.Function([*inputs, *kept], changed.body, func.ret_ty, func.is_pure, func.attrs)
        return changed.with_attr("params", list(kept.values())) if weights else changed


@mutator
class _Folder(BlockRewriter):
    def __init__(self, filters: Filters, values: Mapping[ir.Var, Any]) -> None:
        super().__init__()
        self.filters, self.values = filters, values
        self.parameters: dict[str, tuple[ir.Var, Weight]] = {}

    def finds_work(self) -> bool:
        self.users, self.results = graph.users_of(self.bindings), dict[ir.Var, ir.Expr]()
        return any(map(is_ready, self.bindings.values()))

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if self.bindings and is_ready(binding.value) and (w := self._known(binding.value.args[1])):
            self._fold(binding.var, binding.value, w)
        if self.bindings and binding.var in self.results:
            value = self.builder_.normalize(self.results[binding.var])
            self.builder_.emit_normalized(relax.VarBinding(binding.var, value))
        else:
            super().visit_var_binding_(binding)

    def _known(self, expr: ir.Expr) -> _Known | None:
        if (tensor := self.values.get(expr, graph.constant_value(expr))) is not None:
            weight = Weight.of(tensor)
            return _Known(
                lambda: wrap(weight.read(tvm.cpu()), "a weight").numpy(), expr, source_of(expr, self.values)
            )
        name = graph.op_name(call := self.bindings.get(expr, expr))
        if (name not in _ARITHMETIC and name not in _MOVES) or graph.static_shape_of(call) is None:
            return None
        if name == "nn.pad" and (call.attrs.pad_mode != "constant" or call.attrs.pad_value):
            return None
        found = [self._known(each) for each in (call.args if name in _ARITHMETIC else call.args[:1])]
        is_plain = all(graph.dtype_of(each) in FLOAT_DTYPES for each in (call, call.args[0]))
        if len(args := [each for each in found if each]) < len(found) or not is_plain:
            return None
        compute = _ARITHMETIC.get(name) or functools.partial(_MOVES[name], call)
        origin = max(
            (each.origin for each in args), key=lambda each: math.prod(graph.static_shape_of(each) or ())
        )
        key = name, str(call.attrs), str(call.ty), *(each.key for each in args)
        return _Known(
            lambda: compute(*(each.read() for each in args)).astype(graph.dtype_of(call)), origin, key
        )

    def _by_channel(self, var: ir.Var) -> tuple[ir.Var, str, np.ndarray] | None:
        """The one reader of `var`, its operator, and its other operand if that goes by the channel."""
        if not isinstance(var, relax.DataflowVar) or len(self.users[var]) != 1:
            return None
        name = graph.op_name(call := self.bindings[user := next(iter(self.users[var]))])
        if name not in ("add", "multiply") and not (
            name in ("subtract", "divide") and call.args[0].same_as(var)
        ):
            return None
        known = self._known(other := call.args[call.args[0].same_as(var)])
        *rest, channels = [1] + (graph.static_shape_of(other) or [])
        if (
            known is None
            or set(rest) - {1}
            or other.ty.ndim > var.ty.ndim
            or channels not in (1, graph.last_size(var))
        ):
            return None
        return user, name, known.read().astype(np.float64).ravel()

    @np.errstate(all="ignore")
    def _fold(self, product: ir.Var, call: ir.Call, w: _Known) -> None:
        n, dtype = graph.last_size(product) or 0, graph.dtype_of(call.args[1])
        result, scale, shift = product, np.ones(n), np.zeros(n)
        while found := self._by_channel(result):
            result, name, operand = found
            shift = _ARITHMETIC[name](shift, operand)
            scale = _ARITHMETIC[name](scale, operand) if name in ("multiply", "divide") else scale
        along = [n if axis == "O" else 1 for axis in call.attrs.kernel_layout]

        def filters() -> np.ndarray:
            return np.ascontiguousarray(w.read() * scale.reshape(along), dtype)

        bias = shift.astype(graph.dtype_of(product))
        # The folded values must fit their dtype, and float16 has so little room that each is tried.
        tried = filters() if dtype == "float16" else scale.astype(dtype)
        if not (np.isfinite(tried).all() and np.isfinite(bias).all()):
            result, scale, bias = product, np.ones(n), np.zeros(n)
        is_as_stored = w.origin.same_as(call.args[1]) and (scale == 1).all()
        weight = Weight(tuple(graph.static_shape_of(call.args[1]) or ()), dtype, [lambda _: filters()])
        stored = (
            w.origin if is_as_stored else self._stored(w.origin, "filters", (w.key, scale.tobytes()), weight)
        )
        value = ir.Call(call.op, [self.visit_expr(call.args[0]), stored], attrs=call.attrs)
        if bias.any():
            value = R.add(value, self._stored(w.origin, "bias", (w.key, bias.tobytes()), Weight.of(bias)))
        self.results[result] = value

    def _stored(self, origin: ir.Expr, role: str, key: Hashable, weight: Weight) -> ir.Expr:
        """A parameter or a constant, as its origin is."""
        if origin not in self.values:
            return relax.const(weight.load(tvm.cpu()))
        if (role, key) not in self.filters.stored:
            self.filters.stored[role, key] = self.filters.new_name(str(origin.name), role), weight
        name, weight = self.filters.stored[role, key]
        var = relax.Var(name, relax.TensorType(weight.shape, weight.dtype))
        return self.parameters.setdefault(name, (var, weight))[0]
