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
Sums = tuple[ir.Expr, ...]  # the one or two sums of an element


@dataclass(frozen=True)
class Output:
    """Matrices of M rows and N columns, and the epilogue that gives their elements."""

    epilogue: Epilogue
    tensors: Tensors
    m: Any
    n: int
    batches: Any = None  # None where there is no batch at all
    is_gated: bool = False  # each element has two sums, which lie half a tile of sums apart
    is_grouped: bool = False  # there is one matrix, and a tile's batch is its group

    def index(self, batch: Any, row: Any, column: Any) -> ir.Expr:
        return offset(row if self.batches is None else offset(batch, self.m, row), self.n, column)

    def load_vector(self, vector: Load, batch: Any, at: ir.Expr) -> ir.Expr:
        """The value for one row or column. Past an edge it repeats the last one."""
        place = (T.min(at, self.m - 1), 0) if vector.kind == "row" else (0, T.min(at, self.n - 1))
        return floats.load(self.tensors[vector.name], vector.index(batch, *place))[0]

    def with_auxiliary(self, batch: Any, row: Any, column: Any, known: Sequence[Loaded]) -> list[Loaded]:
        """Adds the auxiliary tensors' values to what is `known` of neighbours in a row, all before column N.

        Past row M it repeats the last row.
        """
        row, loaded = T.min(row, self.m - 1), [dict(each) for each in known]
        for each in self.epilogue.of_kind("auxiliary"):
            if each not in known[0]:
                count = len(known) if each.by_column else 1
                values = floats.load(self.tensors[each.name], each.index(batch, row, column), count)
                for nth, own in enumerate(loaded):
                    own[each] = values[nth % count]
        return list(loaded)

    def finish(
        self, batch: Any, row: Any, column: Any, sums: Sequence[Sums], vectors: Sequence[Loaded]
    ) -> list[ir.Expr]:
        """Runs the epilogue on neighbours in a row, each with its values of the row and column vectors."""
        row, vectors = T.min(row, self.m - 1), self.with_auxiliary(batch, row, column, vectors)
        return [
            self.epilogue.compute(
                Element(self.tensors, batch, row, column + nth, total, own, GPU_OPERATIONS, *second)
            )
            for nth, ((total, *second), own) in enumerate(zip(sums, vectors, strict=True))
        ]
