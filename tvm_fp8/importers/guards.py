"""Conditions on a model's free sizes, as data that can be stored.

A term is an integer, the name of a free size, or an operator followed by its operands:
`("==", ("%", "length", 2), 0)` says that the length is even.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Term: TypeAlias = "int | float | str | tuple[Any, ...]"
Guard: TypeAlias = tuple[Any, ...]

_INFIX: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv, "%": operator.mod,
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge, "and": operator.and_, "or": operator.or_,
}  # fmt: skip
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "min": min, "max": max, "abs": abs, "not": operator.not_, "floor": math.floor, "ceil": math.ceil,
    "trunc": math.trunc, "round": round, "sqrt": math.sqrt, "pow": math.pow,
}  # fmt: skip


def evaluate(term: Term, sizes: Mapping[str, int]) -> Any:
    if not isinstance(term, tuple):
        return sizes[term] if isinstance(term, str) else term
    name, operands = term[0], [evaluate(each, sizes) for each in term[1:]]
    return functools.reduce(_INFIX[name], operands) if name in _INFIX else _FUNCTIONS[name](*operands)


def holds(guard: Term, sizes: Mapping[str, int]) -> bool:
    if (
        isinstance(guard, tuple) and guard[0] == "or"
    ):  # one side may divide by zero just where the other holds
        return any(holds(each, sizes) for each in guard[1:])
    try:
        return bool(evaluate(guard, sizes))
    except ZeroDivisionError:
        return False


def sizes_in(term: Term) -> set[str]:
    if isinstance(term, tuple):
        return set().union(*map(sizes_in, term[1:]))
    return {term} if isinstance(term, str) else set()


def spelled(term: Term) -> str:
    if not isinstance(term, tuple):
        return str(term)
    if term[0] in _FUNCTIONS:
        return f"{term[0]}({', '.join(map(spelled, term[1:]))})"
    parts = (
        f"({spelled(each)})" if isinstance(each, tuple) and each[0] in _INFIX else spelled(each)
        for each in term[1:]
    )
    return f" {term[0]} ".join(parts)


def from_json(term: Any) -> Any:
    if isinstance(term, int | float | str):
        return term
    if not isinstance(term, list) or len(term) < 2 or term[0] not in {*_INFIX, *_FUNCTIONS}:
        raise TypeError(f"{term!r} is not a guard")
    return (term[0], *map(from_json, term[1:]))
