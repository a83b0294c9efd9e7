"""Writes TVM's expressions over free sizes as the terms of guards."""

from collections.abc import Mapping

from tvm import ir, tirx

from ..guards import Term

_OPERATORS = {
    tirx.Add: "+", tirx.Mul: "*", tirx.FloorDiv: "//", tirx.FloorMod: "%", tirx.Min: "min", tirx.Max: "max",
    tirx.EQ: "==", tirx.NE: "!=", tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">=",
    tirx.And: "and", tirx.Or: "or",
}  # fmt: skip


def _negated(term: Term) -> Term:
    return -term if isinstance(term, int) else ("*", -1, term)


def term_of(size: int | ir.Expr, labels: Mapping[ir.Var, str]) -> Term:
    """A size that is known only while the model runs is a question mark."""
    if isinstance(size, int | tirx.IntImm):
        return int(size)
    if isinstance(size, ir.Var):
        return labels.get(size, "?")
    if isinstance(size, tirx.Cast):
        return term_of(size.value, labels)
    if isinstance(size, tirx.Not):
        return "not", term_of(size.a, labels)
    if isinstance(size, tirx.Select):
        test, yes, no = (
            term_of(each, labels) for each in (size.condition, size.true_value, size.false_value)
        )
        return "+", ("*", test, yes), ("*", ("not", test), no)
    a, b = term_of(size.a, labels), term_of(size.b, labels)
    if isinstance(size, tirx.Sub):
        return "+", a, _negated(b)
    if isinstance(size, tirx.Div | tirx.Mod):
        quotient = "trunc", ("/", a, b)
        return quotient if isinstance(size, tirx.Div) else ("+", a, _negated(("*", quotient, b)))
    return _OPERATORS[type(size)], a, b
