"""Converts the nodes of an exported graph to Relax, one by one, or refuses them by name."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from tvm import ir, relax

from ...relax.graph import dtype_of
from ..checks import Checks
from ..guards import Guard, holds, sizes_in
from .converters import CONVERTERS
from .converters.creation import size_from_number
from .converters.elementwise import negation
from .converters.table import Context, are_same, is_empty, name_of, sizes
from .empties import takes_empty, tensors_at
from .symbols import SYMBOLIC, Symbols, term_of

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
# These say where a result lies in memory, and not what it is.
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_ASSERTIONS = ("aten._assert_async.default", "aten._assert_async.msg", "aten._assert_scalar.default")
_MAKES_A_TENSOR = ("aten.arange.", "aten.empty.", "aten.full.")


def modules_of(node: fx.Node) -> list[tuple[str, str]]:
    """The path and the class of each module that the node is in, from the user's own inward."""
    stack = node.meta.get("nn_module_stack", {}).values()
    return [
        (path.removeprefix("inner").lstrip("."), str(kind).rpartition(".")[2])
        for path, kind in stack
        if path.partition(".")[0] == "inner"
    ]


def describe_module(path: str, kind: str) -> str:
    return f"the module {path} ({kind})" if path else f"{kind}.forward"


def _where(node: fx.Node) -> str:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    called = str(node.meta.get("torch_fn", ("", ""))[1]).rpartition(".")[2]
    origin = f" (part of {called})" if called.strip("_") not in ("", "default", name.strip("_")) else ""
    modules = modules_of(node)
    return f"the operator {name}{origin}" + (f" of {describe_module(*modules[-1])}" if modules else "")


def _arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """A node's arguments. The schema's defaults complete the positional ones."""
    args, kwargs = [], {name: each for name, each in node.kwargs.items() if each is not None}
    for index, each in enumerate(node.target._schema.arguments):
        if each.name in _PLACEMENT:
            kwargs.pop(each.name, None)
        elif not each.kwarg_only:
            args.append(
                node.args[index] if index < len(node.args) else kwargs.pop(each.name, each.default_value)
            )
    return args, kwargs


def _tensors(value: Any) -> list[torch.Tensor]:
    return [
        each
        for each in (value if isinstance(value, list | tuple) else [value])
        if isinstance(each, torch.Tensor)
    ]


def _symbols_in(value: Any) -> set[str]:
    """The symbols in a number, or in the sizes of tensors."""
    numbers = [value] if isinstance(value, SYMBOLIC) else [n for each in _tensors(value) for n in each.shape]
    return set().union(*(sizes_in(term_of(each)) for each in numbers))


def needed(graph: fx.Graph) -> list[fx.Node]:
    """The calls that the outputs and the assertions depend on."""
    kept: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or str(node.target) in _ASSERTIONS or not kept.isdisjoint(node.users):
            kept.add(node)
    return [node for node in graph.nodes if node in kept and node.op == "call_function"]


class Walk:
    """`placeholder` gives the value of an input or a weight, anew for each use."""

    def __init__(self, symbols: Symbols, placeholder: Callable[[fx.Node], ir.Expr]) -> None:
        self.symbols, self.placeholder, self.checks = symbols, placeholder, Checks(symbols.builder)
        self.values: dict[fx.Node, Any] = {}
        self.guards: dict[Guard, None] = {}
        self._free = set(symbols.sizes)

    def run(self, graph: fx.Graph) -> list[ir.Expr]:
        for node in needed(graph):
            self.visit(node)
        self._refuse_assumed_sizes(graph)
        return list(self.value(graph.output_node().args[0]))

    def value(self, argument: Any) -> Any:
        """Symbolic numbers stay torch's, whose expressions say all that there is to know of them."""

        def of_node(node: fx.Node) -> Any:
            if isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
                return node.meta["val"]
            return self.values[node] if node in self.values else self.placeholder(node)

        return fx.node.map_arg(argument, of_node)

    def visit(self, node: fx.Node) -> None:
        where = _where(node)
        try:
            self.values[node] = self._converted(Context(node, where, self.symbols, self.checks))
        except NotImplementedError as error:
            raise NotImplementedError(f"cannot import {where}: {error}") from None
        except Exception as error:
            reason = (str(error).strip().splitlines() or [""])[0][:300]
            raise RuntimeError(f"importing {where} failed: {type(error).__name__}: {reason}") from error

    def _converted(self, c: Context) -> Any:
        node, result = c.node, c.node.meta.get("val")
        if node.target is operator.getitem:
            return self.value(node.args[0])[node.args[1]]
        if isinstance(result, (*SYMBOLIC, int, float)) and not node.meta.get("unbacked_bindings"):
            return result
        for each in _tensors(result):
            if name_of(each.dtype) not in DTYPES or each.layout != torch.strided:
                kind = name_of(each.dtype) if each.layout == torch.strided else "sparse"
                raise NotImplementedError(f"its result is a {kind} tensor")
        self._admit_sizes_from_values(c)
        if node.target is torch.ops.higher_order.cond:
            self._forbid_empty(node)
            return self._both_branches(c, *node.args)
        if (converter := CONVERTERS.get(str(node.target))) is None:
            raise NotImplementedError(f"there is no converter for {node.target}")
        args, kwargs = self.value(_arguments(node))
        try:
            inspect.signature(converter).bind(c, *args, **kwargs)
        except TypeError as error:
            raise NotImplementedError(f"its converter {error}") from None
        if _tensors(result) and all(is_empty(each.shape) for each in _tensors(result)):
            values = [c.full([*map(c.size, each.shape)], 0, name_of(each.dtype)) for each in _tensors(result)]
            return values[0] if isinstance(result, torch.Tensor) else values
        value = converter(c, *args, **kwargs)
        self._forbid_empty(node)
        if isinstance(result, list | tuple):
            return [self._conformed(c, *pair) for pair in zip(value, result, strict=True)]
        return self._conformed(c, value, result) if isinstance(result, torch.Tensor) else value

    def _admit_sizes_from_values(self, c: Context) -> None:
        """Such a size may shape a new tensor, but not cut an old one, which it might overrun."""
        node, bound = c.node, set(map(str, c.node.meta.get("unbacked_bindings", ())))
        result = _symbols_in(node.meta.get("val")) - self._free
        if not bound <= result:
            raise NotImplementedError("the model takes a size or a number from a tensor to be a given one")
        inputs = (each.meta.get("val") for each in node.all_input_nodes)
        for symbol in sorted(result - bound - set().union(*(_symbols_in(_tensors(each)) for each in inputs))):
            if not str(node.target).startswith(_MAKES_A_TENSOR):
                raise NotImplementedError("its size depends on the values in another tensor")
            if symbol not in self.symbols.sizes:
                size_from_number(c, symbol)

    def _refuse_assumed_sizes(self, graph: fx.Graph) -> None:
        """An assertion is reported only after the run, so no read may rely on it."""
        from_values = self.symbols.sizes.keys() - self._free
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            term = term_of(self.value(node.args[0])) if node in self.values else True
            if not (isinstance(term, tuple) and sizes_in(term) & from_values):
                continue
            if term[0] == "==" or not holds(term, dict.fromkeys(sizes_in(term), 1)):
                problem = "it assumes a size that depends on the values in a tensor"
                raise NotImplementedError(f"cannot import {_where(node)}: {problem}")

    def _conformed(self, c: Context, value: ir.Expr, fake: torch.Tensor) -> ir.Expr:
        """Checks a result against torch's, and spells its sizes as torch does, so that TVM can match them."""
        got, shape = sizes(value), [c.size(size) for size in fake.shape]
        pairs = zip(got, shape, strict=False)
        is_other = len(got) != len(shape) or any(type(a) is type(b) is int and a != b for a, b in pairs)
        if is_other or dtype_of(value) != name_of(fake.dtype):
            raise AssertionError(f"it gives {dtype_of(value)} {got}, not {name_of(fake.dtype)} {shape}")
        return value if are_same(got, shape) else c.reshape(value, shape)

    def _forbid_empty(self, node: fx.Node) -> None:
        for size in (size for each in tensors_at(node) for size in each.shape):
            term = term_of(size)
            if isinstance(term, tuple) and size.node.shape_env.bound_sympy(size.node.expr).lower < 1:
                if not sizes_in(term) <= self._free:
                    raise NotImplementedError("a size depends on the values in a tensor")
                self.guards[">=" if takes_empty(node) else ">", term, 0] = None

    def _both_branches(
        self, c: Context, condition: Any, if_true: fx.Node, if_false: fx.Node, operands: Sequence[Any]
    ) -> list[ir.Expr]:
        """torch.cond. The checks of the branch that is not taken do not count."""
        is_true, outer, results = c.reshape(c.cast(self.value(condition), "bool"), []), self.checks.when, []
        for branch, is_taken in ((if_true, is_true), (if_false, negation(c, is_true))):
            graph = getattr(c.node.graph.owning_module, branch.target).graph
            self.values |= zip(graph.find_nodes(op="placeholder"), self.value(operands), strict=True)
            self.checks.when = is_taken if outer is None else c.op(relax.op.logical_and, outer, is_taken)
            results.append(self.run(graph))
        self.checks.when = outer
        if not all(are_same(sizes(a), sizes(b)) for a, b in zip(*results, strict=True)):
            raise NotImplementedError("its branches give different shapes")
        return [c.select(is_true, a, b) for a, b in zip(*results, strict=True)]
