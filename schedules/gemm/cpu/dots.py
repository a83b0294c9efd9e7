"""Few tokens on a CPU: each weight goes from memory to a register, and straight into dot products."""

import operator
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.script import tirx as T

from ....compat.script_parser import inline, script
from ...core.tensors import Tensors, ceil_div, offset
from ...core.vectors import Vectors, prefetch, scratch
from ..problem import Gemm

_LINE_BYTES = 64


@dataclass(frozen=True)
class Dots:
    tokens: int
    rows: int  # of the weights


@inline
def widen_activations(x: ir.Var, gemm: Gemm, tensors: Tensors) -> None:
    for i in range(tensors.m):
        for column in range(gemm.k):
            x[offset(i, gemm.k, column)] = gemm.a.load(tensors, i, column)


def kernel_of(gemm: Gemm, vectors: Vectors, config: Dots, tensors: Tensors) -> tirx.PrimFunc:
    m, n, k, tokens, rows = tensors.m, gemm.n, gemm.k, config.tokens, config.rows
    if gemm.b.item_bytes == 1 and 4 * tokens * rows <= vectors.registers:
        # Bytes are decoded in 16 bits, where a register holds twice as many.
        vectors = replace(vectors, lanes=2 * vectors.lanes)
    lanes = vectors.lanes

    def prefetch_next_task(task: ir.Expr, step: ir.Expr) -> None:
        """A CPU's own prefetcher loses track of short rows that are read side by side."""
        for start in () if gemm.b.transposed else range(0, rows * lanes, 8 * _LINE_BYTES // gemm.b.bits):
            prefetch(
                tensors[gemm.b.name], gemm.b.index(0, (task + 1) * rows, offset(step, rows * lanes, start))
            )

    @script
    def kernel() -> None:
        x = scratch(offset(m, k, 1))
        widen_activations(x, gemm, tensors)
        for task in T.parallel(ceil_div(n, rows)):
            for group in range(ceil_div(m, tokens)):
                # Past an edge the last row or token is repeated, and its result dropped.
                row = T.meta_var(lambda j: T.min(task * rows + j, n - 1))
                token = T.meta_var(lambda i: T.min(group * tokens + i, m - 1))
                sums = vectors.zeros(tokens, rows)
                weights = vectors.variables((1,))
                for step in range(k // lanes):
                    prefetch_next_task(task, step)
                    for j in T.unroll(rows):
                        weights[0] = gemm.b.load(tensors, row(j), step * lanes, lanes)
                        for i in T.unroll(tokens):
                            sums[i, j] = (
                                x[vectors.at(offset(token(i), k, step * lanes))] * weights[0] + sums[i, j]
                            )

                totals = scratch(tokens * rows)
                for i in T.unroll(tokens):
                    for j in T.unroll(rows):
                        totals[i * rows + j] = vectors.fold(operator.add, sums[i, j])
                for i in range(T.min(tokens, m - group * tokens)):
                    for j in range(T.min(rows, n - task * rows)):
                        total = T.meta_var(i * rows + j)
                        for column in range(k // lanes * lanes, k):
                            weight = T.meta_var(gemm.b.load(tensors, row(j), column))
                            totals[total] = x[offset(token(i), k, column)] * weight + totals[total]
                        gemm.store(tensors, token(i), row(j), totals[total])

    return kernel
