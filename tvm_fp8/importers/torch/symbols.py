"""torch's symbolic sizes and numbers, as terms of guards, as TIR expressions and as tensors."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tvm import ir, relax, tirx
from tvm.relax import op as R

from ...relax.graph import dtype_of
from ..checks import size_as_tensor
from ..guards import Term

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of the class in sympy or in torch.utils._sympy.
_OPERATORS = {
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%",
    "IntTrueDiv": "/", "FloatTrueDiv": "/", "FloatPow": "pow", "Min": "min", "Max": "max", "Abs": "abs",
    "Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=", "StrictGreaterThan": ">",
    "GreaterThan": ">=", "And": "and", "Or": "or", "Not": "not", "FloorToInt": "floor", "floor": "floor",
    "CeilToInt": "ceil", "ceiling": "ceil", "TruncToInt": "trunc", "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}  # fmt: skip
_TO_INTEGER = ("floor", "ceil", "trunc", "round")
_ON_FLOATS = ("/", "pow", "sqrt")
# A saved graph may call nothing but Relax operators, so these use no function of TIR's.
_IN_TIR: Mapping[str, Callable[..., Any]] = {
    "+": operator.add, "*": operator.mul, "//": tirx.floordiv, "%": tirx.floormod, "/": tirx.div,
    "min": tirx.min, "max": tirx.max, "abs": lambda x: tirx.max(x, -x), "trunc": lambda x: x.astype("int64"),
    "floor": lambda x: (whole := x.astype("int64")) - (whole.astype("float64") > x).astype("int64"),
    "ceil": lambda x: (whole := x.astype("int64")) + (whole.astype("float64") < x).astype("int64"),
}  # fmt: skip
_IN_RELAX: Mapping[str, Callable[..., Any]] = {
    "+": R.add, "*": R.multiply, "//": R.floor_divide, "%": R.floor_mod, "/": R.divide, "min": R.minimum,
    "max": R.maximum, "abs": R.abs, "floor": R.floor, "ceil": R.ceil, "trunc": R.trunc, "round": R.round,
    "sqrt": R.sqrt, "pow": R.power, "==": R.equal, "!=": R.not_equal, "<": R.less, "<=": R.less_equal,
    ">": R.greater, ">=": R.greater_equal, "and": R.logical_and, "or": R.logical_or, "not": R.logical_not,
}  # fmt: skip


def term_of(value: Any) -> Term:
    """The term of a number, symbolic or not, or of a sympy expression. Symbols keep torch's names."""
    expr = value.node.expr if isinstance(value, SYMBOLIC) else value
    if isinstance(expr, int | float):
        return expr
    kind = type(expr).__name__
    if expr.is_Symbol:
        return str(expr)
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    operands = [term_of(each) for each in expr.args]
    if kind in ("ToFloat", "Identity"):
        return ("*", operands[0], 1.0 if kind == "ToFloat" else 1)
    if kind in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] > 0:
        return ("*", 1, *[operands[0]] * operands[1])
    if kind not in _OPERATORS:
        raise NotImplementedError(f"the model computes {expr} from its sizes")
    return (_OPERATORS[kind], *operands)


def renamed(term: Term, names: Mapping[str, str]) -> Any:
    if isinstance(term, tuple):
        return (term[0], *(renamed(each, names) for each in term[1:]))
    return names[term] if isinstance(term, str) else term


def _applied(function: Callable[..., Any], operands: list) -> Any:
    return functools.reduce(function, operands) if len(operands) > 1 else function(*operands)


class Symbols:
    """What each of torch's symbols stands for: a size, or a number that `item()` read from a tensor."""

    def __init__(self, builder: relax.BlockBuilder, sizes: Mapping[str, ir.Var]) -> None:
        self.builder, self.sizes, self.numbers = builder, dict(sizes), dict[str, ir.Expr]()

    def size(self, value: Any) -> Any:
        """An int, or else an int64 expression."""
        if isinstance(value, ir.Expr):
            return value
        size = self._in_tir(term_of(value))
        return int(size) if isinstance(size, tirx.IntImm) else size

    def _in_tir(self, term: Term) -> ir.Expr:
        if isinstance(term, int | float):
            return tirx.const(term, "float64" if isinstance(term, float) else "int64")
        if isinstance(term, str) and term in self.sizes:
            return self.sizes[term]
        if isinstance(term, str):
            raise NotImplementedError("a size depends on the values in a tensor")
        if term[0] not in _IN_TIR:
            raise NotImplementedError(f"a size is computed with {term[0]}")
        operands = [self._in_tir(each) for each in term[1:]]
        if term[0] in _ON_FLOATS or any(str(each.ty) == "float64" for each in operands):
            operands = [each.astype("float64") for each in operands]
        return _applied(_IN_TIR[term[0]], operands)

    def tensor(self, term: Term) -> ir.Expr:
        """A scalar of bool, int64 or float64."""
        emit = self.builder.emit
        if isinstance(term, int | float):
            return relax.const(term, "float64" if isinstance(term, float) else "int64")
        if isinstance(term, str):
            return self.numbers[term] if term in self.numbers else emit(size_as_tensor(self._in_tir(term)))
        operands = [self.tensor(each) for each in term[1:]]
        if term[0] in (*_ON_FLOATS, *_TO_INTEGER) or "float64" in map(dtype_of, operands):
            operands = [R.astype(each, "float64") for each in operands]
        result = _applied(_IN_RELAX[term[0]], operands)
        return emit(R.astype(result, "int64") if term[0] in _TO_INTEGER else result)
