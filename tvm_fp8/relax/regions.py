"""Decides which neighbouring operators each of our kernels computes as well."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tvm import ir, relax
from tvm.target import Target

from ..lowering.paths import Path
from ..ops import CastRows, GraphOperator
from . import graph
from .formulas import (
    ROW_REDUCTIONS,
    columns_of,
    is_elementwise,
    is_shared,
    keeps_rows,
    read_formula,
    spans_row,
    viewed,
)
from .matching import match_bias, match_call, match_convolution, match_unquantized
from .operators import CAST_ROWS, Match

# How many operators a kernel has the registers for, not counting casts and reshapes.
_MOST_BEFORE, _MOST_AFTER = 24, 12


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The kernel's outputs are the values of `results` in order, with one for each field of a tuple."""

    op: GraphOperator
    inputs: Mapping[str, ir.Expr]
    results: Sequence[ir.Var]


def regions_of(block: relax.DataflowBlock, target: Target, cast: Path | None = None) -> Iterator[Region]:
    """Prologues are chosen before epilogues, since `quantize` is bound by memory and has time to spare.

    Epilogues that end in a gate or a static scale come first of all, since they halve what a layer writes.
    """
    bindings = {binding.var: binding.value for binding in block.bindings}
    users = graph.users_of(bindings)
    for run in _runs(block):
        finder, unfused = _Finder(run, bindings, users, target), []
        layers = [finder.with_bias(var, layer) for var in run if (layer := finder.match(var, cast))]
        halved = [finder.with_gate(*each) or finder.with_static_scale(*each) for each in layers]
        operands = {next(iter(each.inputs.values())) for each in filter(None, halved)}
        for (result, layer), found in zip(layers, halved, strict=True):
            if not found and graph.op_name(bindings[result]) == CAST_ROWS and result not in finder.free:
                continue
            if region := found or finder.with_prologue(result, layer):
                yield region
            else:
                unfused.append((result, layer))
        yield from finder.formulas_alone(operands | {next(iter(each.inputs.values())) for _, each in unfused})
        for result, layer in unfused:
            yield finder.with_epilogue(result, layer) or Region(*layer, [result])


def _runs(block: relax.DataflowBlock) -> Iterator[list[ir.Var]]:
    """Bindings among which work may move. A match_cast ends a run, since it may name a new size."""
    run: list[ir.Var] = []
    for binding in block.bindings:
        if isinstance(binding, relax.VarBinding):
            run.append(binding.var)
        else:
            yield run
            run = []
    yield run


class _Finder:
    def __init__(
        self,
        run: list[ir.Var],
        bindings: graph.Bindings,
        users: Mapping[ir.Expr, set[ir.Var]],
        target: Target,
    ) -> None:
        self.bindings, self.users, self.target = bindings, users, target
        self.place = {var: index for index, var in enumerate(run)}
        self.free = set(run)
        self.casts = {var for var in run if graph.op_name(bindings[var]) in ("astype", "reshape")}

    def _is_only_for(self, var: ir.Var, readers: set[ir.Var]) -> bool:
        return isinstance(var, relax.DataflowVar) and self.users[var] <= readers

    def _work(self, among: Iterable[ir.Var]) -> int:
        return sum(var not in self.casts for var in among)

    def match(self, var: ir.Var, cast: Path | None) -> Match | None:
        """The linear kernels are also the best schedules for weights that are not quantized."""
        value = self.bindings[var]
        found = (
            match_call(value)
            or match_convolution(value)
            or match_unquantized(value, self.bindings, self.target)
        )
        return found and Match(found.op.with_cast(cast), found.inputs)

    def with_bias(self, result: ir.Var, layer: Match) -> tuple[ir.Var, Match]:
        for user in self.users[result] & self.free:
            if self._is_only_for(result, {user}) and (
                found := match_bias(layer, result, self.bindings[user])
            ):
                self.free.remove(user)
                return user, found
        return result, layer

    def with_prologue(self, result: ir.Var, layer: Match) -> Region | None:
        (_, root), *others = layer.inputs.items()
        views, width = {result}, graph.last_size(root)
        while root in self.free and keeps_rows(self.bindings[root]):
            views.add(root)
            root = self.bindings[root].args[0]
        if not width or not (inside := self._producers(root, width)):
            return None
        formula, sources = read_formula(root, inside, self.bindings)
        keeps = not all(self._is_only_for(var, views) for var in {root} | views - {result})
        if (fused := layer.op.with_prologue(formula, keeps, self.target)) is None:
            return None
        self.free -= inside
        return Region(fused, sources | dict(others), [result, root] if keeps else [result])

    def formulas_alone(self, operands: set[ir.Expr]) -> Iterator[Region]:
        """Kernels for what no other took in: any normalization, and a gate that gives one of `operands`."""
        for operand in list(operands):
            while operand in self.free and keeps_rows(self.bindings[operand]):
                operands.add(operand := self.bindings[operand].args[0])
        for root in sorted((self._after_means() | operands) & self.free, key=self.place.__getitem__)[::-1]:
            width, is_a_view = graph.last_size(root), keeps_rows(self.bindings[root])
            if not width or is_a_view or not graph.before_widening(root, self.bindings).same_as(root):
                continue
            inside = self._producers(root, width)
            values = [self.bindings[var] for var in inside]
            is_gate = root in operands and sum(bool(columns_of(each, self.bindings)) for each in values) > 1
            if not is_gate and not any(spans_row(each, width) for each in values):
                continue
            formula, sources = read_formula(root, inside, self.bindings)
            if fused := CastRows(width, graph.dtype_of(root)).with_prologue(formula, True, self.target):
                self.free -= inside
                yield Region(fused, sources, [root])

    def _after_means(self) -> set[ir.Var]:
        """The free means and normalizations, and what follows from them element by element."""
        waiting = {var for var in self.free if graph.op_name(self.bindings[var]) in ROW_REDUCTIONS}
        found: set[ir.Var] = set()
        while waiting:
            found.add(var := waiting.pop())
            users = (self.users[var] & self.free) - found
            waiting |= {user for user in users if is_elementwise(self.bindings[user])}
        return found

    def _producers(self, root: ir.Expr, width: int) -> set[ir.Var]:
        """`root`, and all that serves only to compute it."""
        inside: set[ir.Var] = set()
        in_registers: set[ir.Var] = set()  # a slice reads its operand from memory
        waiting = {root} & self.free
        while waiting and self._work(inside) < _MOST_BEFORE:
            waiting.remove(var := max(waiting, key=self.place.__getitem__))
            if inside and not self._is_only_for(var, in_registers):
                continue
            if is_elementwise(value := self.bindings[var]) or spans_row(value, width):
                inside.add(var)
                in_registers.add(var)
                waiting |= set(value.args) & self.free
            elif columns_of(value, self.bindings):
                inside.add(var)
        return inside

    def _widens(self, chain: Sequence[ir.Var]) -> bool:
        """Whether it ends by widening 16 bits, which the kernel that reads them does for nothing."""
        return len(chain) > 1 and not graph.before_widening(chain[-1], self.bindings).same_as(chain[-1])

    def _keeps_columns(self, var: ir.Var, product: ir.Var) -> bool:
        return is_elementwise(self.bindings[var]) and graph.last_size(var) == graph.last_size(product)

    def with_static_scale(self, product: ir.Var, layer: Match) -> Region | None:
        """An epilogue that ends by quantizing its value for the next layer."""

        def is_cast(var: ir.Var) -> bool:
            return graph.op_name(self.bindings[var]) == CAST_ROWS

        chain = self._chain(product, lambda var: is_cast(var) or self._keeps_columns(var, product))
        return self._fused(chain, layer) if len(chain) > 1 and is_cast(chain[-1]) else None

    def with_epilogue(self, product: ir.Var, layer: Match) -> Region | None:
        chain = self._chain(product, lambda var: self._keeps_columns(var, product))
        return None if all(keeps_rows(self.bindings[var]) for var in chain[1:]) else self._fused(chain, layer)

    def with_gate(self, product: ir.Var, layer: Match) -> Region | None:
        """An epilogue that combines the two halves of the product's columns, element by element."""
        half, starts = (graph.last_size(product) or 0) / 2, dict[ir.Var, int]()

        def follows(var: ir.Var) -> bool:
            value = self.bindings[var]
            if isinstance(var.ty, ir.TupleType):
                return graph.op_name(value) == "split"
            if columns := columns_of(value, self.bindings):
                starts[var], whole = columns[1], viewed(columns[0], self.bindings, self.free)
                return whole.same_as(product) and graph.last_size(var) == half and starts[var] in (0, half)
            return keeps_rows(value) or (is_elementwise(value) and graph.last_size(var) == half)

        chain = self._chain(product, follows)
        used = {starts.get(var) for var in chain[:-1] if self.users[var]}
        return self._fused(chain, layer) if used >= {0, half} else None

    def _chain(self, product: ir.Var, follows: Callable[[ir.Var], bool]) -> list[ir.Var]:
        """The longest chain from the product in which only the last value is needed elsewhere."""
        chain, waiting = [product], self.users[product] & self.free
        while waiting and self._work(chain) <= _MOST_AFTER:
            waiting.remove(var := min(waiting, key=self.place.__getitem__))
            is_a_tensor = isinstance(var.ty, relax.TensorType)
            if not follows(var) or (is_a_tensor and is_shared(var) != is_shared(product)):
                break
            chain.append(var)
            waiting |= self.users[var] & self.free
        while not all(self._is_only_for(var, set(chain)) for var in chain[:-1]) or self._widens(chain):
            chain.pop()
        return chain

    def _fused(self, chain: list[ir.Var], layer: Match) -> Region | None:
        formula, sources = read_formula(chain[-1], set(chain), self.bindings, chain[0])
        if (fused := layer.op.with_epilogue(formula, self.target)) is None:
            return None
        self.free -= set(chain)
        return Region(fused, layer.inputs | sources, chain[-1:])
