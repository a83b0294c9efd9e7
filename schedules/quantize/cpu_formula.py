"""A formula along one row on a CPU. Each mean takes a pass of its own over the row, which is in the cache."""

import operator
from collections.abc import Callable

from tvm import ir, tirx
from tvm.script import tirx as T

from ...lowering.casts import encode
from ...lowering.lanes import convert, splat
from ..core.cpu_math import CPU_OPERATIONS, rounded
from ..core.formula import Formula, Source, Step
from ..core.tensors import Tensors, offset, spaced
from ..core.variant import Variant, function
from ..core.vectors import Vectors, variable
from .problem import RowCast

Visit = Callable[[ir.Expr, ir.Expr], None]  # takes a first column, and the values from there on


class RowFormula:
    def __init__(self, formula: Formula, k: int, vectors: Vectors, tensors: Tensors, row: ir.Expr) -> None:
        self.steps, self.k, self.vectors, self.tensors, self.row = formula.steps, k, vectors, tensors, row
        self.scalars: dict[int, ir.Expr] = {}  # the steps that have one value for the row

    def emit(self, visit: Visit) -> None:
        for index, step in enumerate(self.steps):
            if step.op == "mean":
                self.scalars[index] = variable(
                    rounded(self._sum(step.args[0]) / T.float32(self.k), step.dtype)
                )
            elif step.source.width == 1 if step.source else self.scalars.keys() >= set(step.args):
                self.scalars[index] = self._value(index, T.int32(0), 1, {})
        self._along_row(len(self.steps) - 1, visit)

    def _along_row(self, index: int, visit: Visit) -> None:
        lanes = self.vectors.lanes
        for first, count, width in (
            (0, self.k // lanes, lanes),
            (self.k - self.k % lanes, self.k % lanes, 1),
        ):
            if count:
                with T.serial(count) as nth:
                    visit(first + nth * width, self._value(index, first + nth * width, width, {}))

    def _sum(self, index: int) -> ir.Expr:
        sums, rest = self.vectors.zeros(1, 1), variable(T.float32(0))

        def add(_: ir.Expr, values: ir.Expr) -> None:
            if values.ty.dtype.lanes > 1:
                T.buffer_store(sums, sums[0, 0] + values, [0, 0])
            else:
                T.buffer_store(rest.source, rest + values, [0])

        self._along_row(index, add)
        return self.vectors.fold(operator.add, sums[0, 0]) + rest

    def _value(self, index: int, column: ir.Expr, lanes: int, done: dict[int, ir.Expr]) -> ir.Expr:
        step = self.steps[index]
        if index in self.scalars:
            return tirx.Broadcast(self.scalars[index], lanes) if lanes > 1 else self.scalars[index]
        if index not in done:
            if step.source:
                at = spaced(step.source.index(self.row, step.start + column), lanes)
                value = self.tensors[step.source.name][at]
            elif step.op == "number":
                value = tirx.const(step.number, "float32")
            else:
                args = [self._value(arg, column, lanes, done) for arg in step.args]
                value = rounded(CPU_OPERATIONS[step.op](*args), step.dtype)
            done[index] = variable(convert("float32", value))
        return done[index]


def variant(op: RowCast, vectors: Vectors) -> Variant:
    return Variant(
        "cpu_cast_rows",
        vectors.name,
        lambda tensors: function(lambda: _cast_rows(op, vectors, tensors)),
        "cpu_cast_rows",
    )


def _cast_rows(op: RowCast, vectors: Vectors, tensors: Tensors) -> None:
    plain = Formula((Step("load", op.x_dtype, source=Source("x", op.x_dtype, op.k)),))
    with T.parallel(tensors.m) as row:

        def store(column: ir.Expr, values: ir.Expr) -> None:
            at = spaced(offset(row, op.k, column), values.ty.dtype.lanes)
            if op.keeps_values:
                T.buffer_store(tensors["values"], convert(op.x_dtype, values), [at])
            if op.encoding:
                codes = encode(values / splat(tensors["scale"][0], values), op.encoding.format)
                T.buffer_store(tensors["data"], codes, [at])

        RowFormula(op.prologue or plain, op.k, vectors, tensors, row).emit(store)
