"""The Relax function that an ONNX graph is being turned into, and what it requires of its inputs."""

import contextlib
import contextvars
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, sym, tirx

from ...quantization.weights import Prequantized
from ...support.search import find
from ..checks import Checks
from ..guards import Guard
from .terms import term_of

Size: TypeAlias = int | ir.Expr
Condition: TypeAlias = bool | ir.Expr

_CURRENT: contextvars.ContextVar["Builder"] = contextvars.ContextVar("builder")
_WEIGHT_DTYPES = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")


def current() -> "Builder":
    return _CURRENT.get()


def unsupported(reason: str) -> NotImplementedError:
    return NotImplementedError(f"cannot import {current().node}: {reason}")


def invalid(reason: str) -> ValueError:
    return ValueError(f"{current().node} is invalid: {reason}")


def prim(size: Size) -> ir.Expr:
    return size if isinstance(size, ir.Expr) else tirx.IntImm("int64", int(size))


def simplify(size: Size) -> Size:
    """An int or a bool, if the bounds of the free sizes leave it only one value."""
    if not isinstance(size, ir.Expr):
        return size
    size = current().analyzer.simplify(size)
    if isinstance(size, tirx.IntImm):
        return bool(size.value) if str(size.ty.dtype) == "bool" else size.value
    return size


def proves(condition: Condition) -> bool:
    return current().analyzer.can_prove(condition) if isinstance(condition, ir.Expr) else bool(condition)


def is_same(a: Size, b: Size) -> bool:
    """Whether two sizes are written alike, which is how Relax tells that they are equal."""
    return tvm_ffi.structural_equal(prim(a), prim(b))


def are_equal(a: Size, b: Size) -> Condition:
    return simplify(tirx.EQ(prim(a), prim(b)))


def smaller(a: Size, b: Size) -> Size:
    return simplify(tirx.Min(prim(a), prim(b)))


def larger(a: Size, b: Size) -> Size:
    return simplify(tirx.Max(prim(a), prim(b)))


def require(condition: Condition, requirement: str) -> None:
    """Holds the sizes to a condition: now if they are fixed, and otherwise on each call."""
    condition = simplify(condition)
    if proves(condition):
        return
    if not isinstance(condition, ir.Expr):
        raise invalid(f"it needs {requirement}")
    if not current().is_given_by_inputs(condition):
        raise unsupported(f"it needs {requirement}, and a size is known only while the model runs")
    current().guard(condition)


class Builder:
    """The file's own names reach no variable, and so no generated code."""

    def __init__(self) -> None:
        self.node = "the model"  # what errors call the node that is being converted
        self.layer = ""  # that node's own name
        self.analyzer = sym.Analyzer()
        self.labels: dict[ir.Var, str] = {}  # of the inputs' free sizes
        self.bounds: dict[str, tuple[int, int | None]] = {}
        self.guards: list[Guard] = []
        self.checks = Checks(self)
        self.rows: dict[ir.Expr, int] = {}  # of the smallest table that an input indexes
        self.layers: dict[str, str] = {}  # their names, by those of their variables
        self.given: dict[str, Prequantized] | None = None  # not None if the model holds FP8 layers
        self.inputs: list[ir.Var] = []
        self._weights: dict[ir.Var, tvm.runtime.Tensor] = {}
        self._bindings: list[relax.Binding] = []
        self._shortcuts: dict[ir.Var, ir.Expr] = {}
        self._relax = relax.BlockBuilder()

    @contextlib.contextmanager
    def in_use(self) -> Iterator["Builder"]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    def add_input(self, shape: Sequence[int | str], dtype: str) -> ir.Var:
        for label in shape:
            if isinstance(label, str) and label not in self.bounds:
                self.labels[size := tirx.Var(f"size{len(self.labels)}", "int64")] = label
                self._bound(size, 1, None)
        sizes = {label: size for size, label in self.labels.items()}
        ty = relax.TensorType([sizes[each] if isinstance(each, str) else each for each in shape], dtype)
        self.inputs.append(relax.Var(f"input{len(self.inputs)}", ty))
        return self.inputs[-1]

    def new_size(self) -> ir.Var:
        """A size that `match` will give its value."""
        size = tirx.Var(f"found{len(self._bindings)}", "int64")
        self.analyzer.update(size, sym.ConstIntBound(0, sym.ConstIntBound.POS_INF))
        return size

    def constant(self, array: np.ndarray, name: str) -> ir.Expr:
        """A weight becomes a parameter, which keeps it out of the saved graph."""
        if not array.size:  # TVM cannot read back an empty constant that it has saved
            return self.emit(relax.op.zeros(array.shape, array.dtype.name))
        tensor = tvm.runtime.tensor(np.array(array, order="C", copy=None))
        if array.ndim < 2 or array.size < 2 or array.dtype.name not in _WEIGHT_DTYPES:
            return relax.const(tensor)
        safe = f"w{len(self._weights)}_{re.sub(r'[^A-Za-z0-9]', '_', name)[-40:]}"
        weight = relax.Var(safe, relax.TensorType(array.shape, array.dtype.name))
        self._weights[weight] = tensor
        return weight

    def normalize(self, value: ir.Expr) -> ir.Expr:
        """Infers the value's type, and binds the calls among its operands to variables."""
        if isinstance(value, ir.Call) and any(isinstance(arg, ir.Call) for arg in value.args):
            args = [self.emit(arg) if isinstance(arg, ir.Call) else arg for arg in value.args]
            value = ir.Call(value.op, args, attrs=value.attrs)
        return self._relax.normalize(value)

    def emit(self, value: ir.Expr) -> ir.Var:
        value = self.normalize(value)
        var = relax.DataflowVar(f"v{len(self._bindings)}", value.ty)
        self._bindings.append(relax.VarBinding(var, value))
        return var

    def shortcut(self, rounded: ir.Expr, source: ir.Expr) -> ir.Var:
        """The input of a layer that will do this rounding itself, once it is quantized."""
        self._shortcuts[var := self.emit(rounded)] = source
        return var

    def match(self, value: ir.Expr, ty: ir.Type) -> ir.Var:
        """Gives the new sizes in the type their values."""
        var = relax.DataflowVar(f"v{len(self._bindings)}", ty)
        self._bindings.append(relax.MatchCast(var, value, ty))
        return var

    def name_layer(self, var: ir.Var, name: str) -> str:
        """Two nodes may have one name, but two layers may not."""
        if str(var.name) not in self.layers:
            while name in self.layers.values():
                name += "'"
            self.layers[str(var.name)] = name
        return self.layers[str(var.name)]

    def is_given_by_inputs(self, size: Size) -> bool:
        return all(var in self.labels for var in find(prim(size), ir.Var))

    def guard(self, condition: ir.Expr) -> None:
        if isinstance(condition, tirx.LE | tirx.LT):
            low, high, gap = condition.a, condition.b, int(isinstance(condition, tirx.LT))
            if isinstance(low, ir.Var) and isinstance(high, tirx.IntImm):
                return self._bound(low, self.bounds[self.labels[low]][0], high.value - gap)
            if isinstance(high, ir.Var) and isinstance(low, tirx.IntImm):
                return self._bound(high, low.value + gap, self.bounds[self.labels[high]][1])
        if (guard := term_of(condition, self.labels)) not in self.guards:
            self.guards.append(guard)  # type: ignore[arg-type]

    def _bound(self, size: ir.Var, least: int, most: int | None) -> None:
        self.bounds[self.labels[size]] = least, most
        bound = sym.ConstIntBound(least, sym.ConstIntBound.POS_INF if most is None else most)
        self.analyzer.update(size, bound, override=True)

    def module(self, result: ir.Expr, takes_shortcuts: bool) -> ir.IRModule:
        """Its main function takes the inputs, then the weights that the result needs."""
        result = self._relax.normalize(result)
        output = relax.Var("output", result.ty)
        shortcuts = self._shortcuts if takes_shortcuts else {}
        bindings = (
            relax.VarBinding(each.var, shortcuts[each.var]) if each.var in shortcuts else each
            for each in self._bindings
        )
        block = relax.DataflowBlock([*bindings, relax.VarBinding(output, result)])
        body = relax.analysis.remove_all_unused(self._relax.normalize(relax.SeqExpr([block], output)))
        used = set(relax.analysis.free_vars(body))
        weights = {var: value for var, value in self._weights.items() if var in used}
        function = relax.Function([*self.inputs, *weights], body)
        attrs = {"global_symbol": "main", "params": list(weights.values())}
        return ir.IRModule({"main": function.with_attr(attrs)})
