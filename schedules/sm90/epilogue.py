"""An `Epilogue` on Hopper: what both ways of storing a tile share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import floats
from ..core.epilogue import Element, Epilogue, Load
from ..core.formula import GPU_OPERATIONS
from ..core.tensors import Tensors, offset

Loaded = Mapping[Load, ir.Expr]


@dataclass(frozen=True)
class Output:
    """Matrices of M rows and N columns, and the epilogue that gives their elements."""

    epilogue: Epilogue
    tensors: Tensors
    m: Any
    n: int
    batches: Any = None  # None where there is no batch at all

    def index(self, batch: Any, row: Any, column: Any) -> ir.Expr:
        return offset(offset(batch, self.m, row), self.n, column)

    def load_vector(self, vector: Load, batch: Any, at: ir.Expr) -> ir.Expr:
        """The value for one row or column. Past an edge it repeats the last one."""
        place = (T.min(at, self.m - 1), 0) if vector.kind == "row" else (0, T.min(at, self.n - 1))
        return floats.load(self.tensors[vector.name], vector.index(batch, *place))[0]

    def load_auxiliary(self, batch: Any, row: Any, column: Any, count: int) -> list[Loaded]:
        """For each of so many neighbours in a row, all before column N."""
        row, loaded = T.min(row, self.m - 1), {}
        for each in self.epilogue.of_kind("auxiliary"):
            width = count if each.by_column else 1
            loaded[each] = floats.load(self.tensors[each.name], each.index(batch, row, column), width)
        return [{each: values[nth % len(values)] for each, values in loaded.items()} for nth in range(count)]

    def finish(
        self, batch: Any, row: Any, column: Any, sums: Sequence[ir.Expr], vectors: Sequence[Loaded]
    ) -> list[ir.Expr]:
        """Of neighbours in a row, all before column N, each with its values of the row and column vectors.

        Any auxiliary tensor that is not among those is read here. Past row M it repeats the last row.
        """
        row, tensors = T.min(row, self.m - 1), self.tensors
        auxiliary = {
            each: floats.load(
                tensors[each.name], each.index(batch, row, column), len(sums) if each.by_column else 1
            )
            for each in self.epilogue.of_kind("auxiliary")
            if each not in vectors[0]
        }
        finished = []
        for nth, (total, own) in enumerate(zip(sums, vectors, strict=True)):
            loaded = {**own, **{each: values[nth % len(values)] for each, values in auxiliary.items()}}
            element = Element(tensors, batch, row, column + nth, total, loaded, GPU_OPERATIONS)
            finished.append(self.epilogue.compute(element))
        return finished
