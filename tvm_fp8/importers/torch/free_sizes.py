"""Which sizes of its inputs a trace holds for."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from tvm import ir, tirx

from ..agreement import difference, resized, sizes_of
from ..guards import Guard, Term, evaluate, holds, sizes_in
from ..signature import Input, Signature
from .converters.table import name_of
from .empties import takes_empty, tensors_at
from .original import Source, TorchOriginal, as_array
from .streamed import sketched
from .symbols import SYMBOLIC, renamed, term_of
from .weights import held_tensors

_KEEPS_VALUES = ("view.default", "clone.default", "_to_copy.default", "alias.default", "unsqueeze.default")
_SMALL = range(1, 9)


def free_axes(source: Source, name: str) -> tuple[str, ...]:
    """The batch, and the length of token ids or of a sequence of vectors."""
    example = source.examples[name]
    has_length = example.ndim == (3 if example.is_floating_point() else 2)
    return source.axes.get(name, ("batch", "length")[: 2 if has_length else min(example.ndim, 1)])


def _embedding_rows(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each input that indexes an embedding table, the rows of that table."""
    rows: dict[fx.Node, int] = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default):
        table, indices = node.args[:2]
        while indices.op == "call_function" and indices.target.__name__ in _KEEPS_VALUES:
            indices = indices.args[0]
        if isinstance(size := table.meta["val"].shape[0], int):
            rows[indices] = min(size, rows.get(indices, size))
    return rows


class FreeSizes:
    """Names torch's symbols, and reads what it assumed of them."""

    def __init__(self, source: Source, exported: ExportedProgram) -> None:
        self.source, self.exported = source, exported
        placeholders = exported.graph.find_nodes(op="placeholder")
        self.nodes = dict(
            zip(source.examples, placeholders[len(placeholders) - len(source.examples) :], strict=True)
        )
        self.labels: dict[Any, str] = {}  # by symbol, or by the term of a size that torch derived from others
        self._claims = functools.cache(_claims)
        self._sizes: list[torch.SymInt] = []
        for name, node in self.nodes.items():
            for size, label in zip(node.meta["val"].shape, free_axes(source, name), strict=False):
                if not isinstance(term := term_of(size), int) and term not in self.labels:
                    # A source that names its axes knows which are equal, though torch may not have proved it.
                    is_taken = label in self.labels.values() and name not in source.axes
                    self.labels[term] = f"{label} of {name}" if is_taken else label
                    self._sizes.append(size)

    def variables(self) -> dict[str, ir.Var]:
        """A variable for each symbol. Its name goes into generated code, so it is not the user's."""
        by_label = {label: tirx.Var(f"size{nth}", "int64") for nth, label in enumerate(self.labels.values())}
        return {symbol: by_label[label] for symbol, label in self.labels.items() if isinstance(symbol, str)}

    def signature(self, more: Iterable[Guard]) -> Signature:
        """The signature by torch's rules, which take every free size to be at least 2."""
        rows, inputs = _embedding_rows(self.exported.graph), []
        for name, node in self.nodes.items():
            shape: Any = tuple(self.labels.get(term, term) for term in map(term_of, node.meta["val"].shape))
            dtype = name_of(node.meta["val"].dtype)
            inputs.append(Input(name, dtype, shape, rows.get(node), self.source.defaults.get(name)))
        guards = [renamed(each, self.labels) for each in (*self._guards(), *more)]
        guards += [
            ("==", label, renamed(term, self.labels))
            for term, label in self.labels.items()
            if isinstance(term, tuple)
        ]
        return Signature(
            tuple(inputs), self._bounds(), guards=tuple(dict.fromkeys(guards)), ignored=self.source.ignored
        )

    def _bounds(self) -> dict[str, tuple[int, int | None]]:
        bounds: dict[str, tuple[int, int | None]] = {}
        for size, label in zip(self._sizes, self.labels.values(), strict=True):
            limits = size.node.shape_env.bound_sympy(size.node.expr)
            least, most = bounds.get(label, (2, self.source.max_length if "length" in label else None))
            uppers = [each for each in (most, limits.upper.is_Integer and int(limits.upper)) if each]
            bounds[label] = max(least, int(limits.lower)), min(uppers, default=None)
        return bounds

    def _guards(self) -> Iterable[Guard]:
        """The guards that the bounds do not imply."""
        for env in {size.node.shape_env for size in self._sizes}:
            for guard in (*env.guards, *env.deferred_runtime_asserts.get(None, ())):
                expr = env.replace(guard.expr)
                if env._maybe_evaluate_static(expr, axioms=()) is None and isinstance(
                    term := term_of(expr), tuple
                ):
                    yield term

    def with_small_sizes(self, signature: Signature, original: TorchOriginal) -> Signature:
        """Admits the small sizes that torch leaves out, wherever the trace is seen to be right for them.

        torch rules out a size of 1 unasked, and often a few more only to know that a tensor is contiguous.
        """
        examples = original.examples()
        usual, bounds, guards = sizes_of(signature, examples), dict(signature.bounds), list(signature.guards)

        def is_right(**sizes: int) -> bool:
            return self._is_right(original, resized(signature, examples, usual | sizes), usual | sizes)

        admitted: list[tuple[str, int]] = []
        for label, (least, most) in signature.bounds.items():
            own = [guard for guard in guards if sizes_in(guard) == {label}]
            left_out = [n for n in _SMALL if n < least or not all(holds(each, {label: n}) for each in own)]
            right = [n for n in left_out if n <= (most or n) and is_right(**{label: n})]
            bounds[label], admitted = (min([least, *right]), most), admitted + [(label, n) for n in right]
            guards = [guard for guard in guards if guard not in own]
            if bounds[label][0] < least and set(range(bounds[label][0], least)) - set(right):
                own.append((">=", label, least))
            for guard in own:
                exceptions = [("==", label, n) for n in right if not holds(guard, {label: n})]
                guards.append(("or", guard, *exceptions) if exceptions else guard)
        # A condition such as batch * length > 3 fails only where another size is small too.
        smallest = [
            (label, least + more) for label, (least, _) in signature.bounds.items() for more in (0, 1)
        ]
        for (a, m), (b, n) in (*itertools.combinations(admitted, 2), *itertools.product(admitted, smallest)):
            is_taken = a != b and all(holds(guard, usual | {a: m, b: n}) for guard in guards)
            if is_taken and not is_right(**{a: m, b: n}):
                guards.append(("or", ("!=", a, m), ("!=", b, n)))
        return dataclasses.replace(signature, bounds=bounds, guards=tuple(guards))

    def _is_right(
        self, original: TorchOriginal, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]
    ) -> bool:
        held = [tensor for _, tensor in held_tensors(self.exported).values()]
        replay = _Replay(
            self.exported.graph_module,
            {symbol: sizes[label] for symbol, label in self.labels.items()},
            self._claims,
        )
        try:
            with torch.no_grad(), sketched():
                expected = original.outputs(inputs).values()
                got = replay.run(*held, *map(torch.tensor, inputs.values()))
        except Exception:  # the model may refuse a size in any way
            return False
        return len(got) == len(expected) and not any(map(difference, map(as_array, got), expected))


class _Claims(NamedTuple):
    """What a trace says of a node."""

    sizes: Sequence[Term]  # of its result
    not_zero: Collection[Term]


def _claims(node: fx.Node) -> _Claims:
    fake = node.meta.get("val")
    sizes = fake.shape if isinstance(fake, torch.Tensor) else [fake] * isinstance(fake, (*SYMBOLIC, int))
    is_strict = isinstance(node.target, torch._ops.OperatorBase) and not takes_empty(node)
    terms = {term_of(size) for each in tensors_at(node) for size in each.shape} if is_strict else ()
    return _Claims([*map(term_of, sizes)], [term for term in terms if sizes_in(term)])


class _Replay(fx.Interpreter):
    """Runs a trace in torch, and fails if a size is not what the trace says, or is 0 where it may not be."""

    def __init__(
        self, module: fx.GraphModule, sizes: Mapping[str, int], claims: Callable[[fx.Node], _Claims]
    ) -> None:
        super().__init__(module)
        self.claims, self.extra_traceback = claims, False
        self.value_of = functools.cache(
            lambda term: evaluate(term, sizes) if sizes_in(term) <= sizes.keys() else None
        )

    def run_node(self, node: fx.Node) -> Any:
        result, claims = super().run_node(node), self.claims(node)
        found = result.shape if isinstance(result, torch.Tensor) else [result] * len(claims.sizes)
        if any(self.value_of(term) not in (None, got) for term, got in zip(claims.sizes, found, strict=True)):
            raise ValueError(f"{node} has another size than in the trace")
        if 0 in map(self.value_of, claims.not_zero):
            raise ValueError(f"{node} meets an empty tensor")
        return result
