"""Decides which neighbouring operators each of our GPU kernels computes as well."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tvm import ir, relax

from ..ops.linear import Linear, Operator, Quantize
from ..schedules.quantize import cuda_rows as cuda_quantize_rows
from . import graph
from .formulas import columns_of, is_elementwise, is_shared, keeps_rows, read_formula, spans_row
from .matching import match
from .operators import LINEAR, QUANTIZE, Match, read_call

# What a kernel has the registers for.
_MOST_BEFORE, _MOST_AFTER = 24, 12


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The kernel's outputs are the values of `results` in order, with one for each field of a tuple."""

    op: Operator
    inputs: Mapping[str, ir.Expr]
    results: Sequence[ir.Var]


def regions_of(func: relax.Function, capability: int) -> Iterator[Region]:
    """`quantize` chooses first, since it is bound by memory and has time to spare."""
    bindings, users = graph.bindings_of(func), graph.users_of(func)
    for run in _runs(func):
        finder = _Finder(run, bindings, users)
        layers = [finder.with_bias(var) for var in run if graph.op_name(bindings[var]) == LINEAR]
        yield from (
            finder.with_prologue(var, capability) for var in run if graph.op_name(bindings[var]) == QUANTIZE
        )
        yield from (finder.with_epilogue(*layer) for layer in layers)


def _runs(func: relax.Function) -> Iterator[list[ir.Var]]:
    """Bindings among which work may move. A match_cast ends a run, since it may name a new size."""
    for block in (each for each in func.body.blocks if isinstance(each, relax.DataflowBlock)):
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
        self, run: list[ir.Var], bindings: graph.Bindings, users: Mapping[ir.Expr, set[ir.Var]]
    ) -> None:
        self.run, self.bindings, self.users = run, bindings, users
        self.place = {var: index for index, var in enumerate(run)}
        self.free = set(run)

    def _is_only_for(self, var: ir.Var, readers: set[ir.Var]) -> bool:
        return isinstance(var, relax.DataflowVar) and self.users[var] <= readers

    def with_bias(self, product: ir.Var) -> tuple[ir.Var, Match]:
        for user in self.users[product] & self.free:
            is_added = self._is_only_for(product, {user}) and graph.op_name(self.bindings[user]) == "add"
            if is_added and (found := match(user, {var: self.bindings[var] for var in (product, user)})):
                self.free.remove(user)
                return user, found
        return product, read_call(self.bindings[product])

    def with_prologue(self, pair: ir.Var, capability: int) -> Region:
        op, inputs = read_call(self.bindings[pair])
        assert isinstance(op, Quantize)
        root, views = inputs["x"], {pair}
        while root in self.free and keeps_rows(self.bindings[root]):
            views.add(root)
            root = self.bindings[root].args[0]
        if inside := self._producers(root, op.k):
            formula, sources = read_formula(root, inside, self.bindings)
            keeps = not all(self._is_only_for(var, views) for var in {root} | views - {pair})
            fused = dataclasses.replace(op, prologue=formula, keeps_values=keeps)
            if not cuda_quantize_rows.decline(fused, capability):
                self.free -= inside
                return Region(fused, sources, [pair, root] if keeps else [pair])
        return Region(op, inputs, [pair])

    def _producers(self, root: ir.Expr, width: int) -> set[ir.Var]:
        """`root`, and all that serves only to compute it."""
        inside: set[ir.Var] = set()
        in_registers: set[ir.Var] = set()  # a slice reads its operand from memory
        waiting = {root} & self.free
        while waiting and len(inside) < _MOST_BEFORE:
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

    def with_epilogue(self, product: ir.Var, layer: Match) -> Region:
        """Takes the longest chain from the product in which only the last value is needed elsewhere."""
        assert isinstance(layer.op, Linear)
        chain, waiting = [product], self.users[product] & self.free
        while waiting and len(chain) <= _MOST_AFTER:
            waiting.remove(var := min(waiting, key=self.place.__getitem__))
            if not is_elementwise(self.bindings[var]):
                break
            if graph.last_size(var) != layer.op.n or is_shared(var) != is_shared(product):
                break
            chain.append(var)
            waiting |= self.users[var] & self.free
        while not all(self._is_only_for(var, set(chain)) for var in chain[:-1]):
            chain.pop()
        if all(keeps_rows(self.bindings[var]) for var in chain[1:]):
            return Region(layer.op, layer.inputs, [product])
        self.free -= set(chain)
        formula, sources = read_formula(chain[-1], set(chain), self.bindings, product)
        return Region(dataclasses.replace(layer.op, epilogue=formula), layer.inputs | sources, chain[-1:])
