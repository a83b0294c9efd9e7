"""A linear layer on a CPU, in float32. Weights are widened as they are used, never all at once.

With few tokens, each weight goes from memory to a register and straight into dot products. With
many, a few weight rows are widened into the L1 cache and multiplied with transposed activations.
"""

import operator

from tvm import ir, tirx
from tvm.script import tirx as T

from ..ops import Linear
from .cpu_vectors import Vectors, scratch
from .kernel import Operands, Variant, ceil_div, offset, scaled

_DEPTH = 512  # of K at a time, so that a task's activations stay in L2
_TASK_TOKENS = 256
_TASK_PANELS = 8  # of weight rows


def variants(op: Linear, vectors: Vectors) -> list[Variant]:
    instruction = f"{vectors.name} float32 multiply-add"

    def dots(tokens: int, max_m: int) -> Variant:
        rows = 4 if tokens == 1 else vectors.registers // 8
        name = f"cpu_dots {tokens}x{rows}"
        return Variant(name, instruction, lambda ops: _dots(op, vectors, tokens, rows, ops), max_m)

    tokens, rows = 2 * vectors.lanes, vectors.registers * 3 // 8
    panels = Variant(f"cpu_panels {tokens}x{rows}", instruction, lambda ops: _panels(op, vectors, rows, ops))
    return [dots(1, max_m=1), dots(4, max_m=vectors.lanes), panels]


def _dots(op: Linear, vectors: Vectors, tokens: int, rows: int, operands: Operands) -> tirx.PrimFunc:
    m, n, k, lanes = operands.m, op.n, op.k, vectors.lanes

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        x = scratch(offset(m, k, 1))
        for i in range(m):
            for column in range(k):
                x[offset(i, k, column)] = operands.load("x", i, column)

        for task in T.parallel(ceil_div(n, rows)):
            for group in range(ceil_div(m, tokens)):
                # Past an edge the last row or token is repeated, and its result dropped.
                row = T.meta_var(lambda j: T.min(task * rows + j, n - 1))
                token = T.meta_var(lambda i: T.min(group * tokens + i, m - 1))
                sums = vectors.variables((tokens, rows))
                weights = vectors.variables((1,))
                for i in T.unroll(tokens):
                    for j in T.unroll(rows):
                        sums[i, j] = vectors.splat(T.float32(0))
                for step in range(k // lanes):
                    for j in T.unroll(rows):
                        weights[0] = operands.load("w", row(j), step * lanes, lanes)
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
                            weight = T.meta_var(operands.load("w", row(j), column))
                            totals[total] = x[offset(token(i), k, column)] * weight + totals[total]
                        result = T.meta_var(scaled(op, operands, totals[total], token(i), row(j)))
                        operands["out"][offset(token(i), n, row(j))] = result

    return kernel


def _panels(op: Linear, vectors: Vectors, rows: int, operands: Operands) -> tirx.PrimFunc:
    m, n, k, lanes = operands.m, op.n, op.k, vectors.lanes
    tokens, task_rows = 2 * lanes, rows * _TASK_PANELS
    pitch = _DEPTH + lanes  # rows a power of two apart would share cache sets
    row_tasks = max(1, ceil_div(n, task_rows))

    @T.inline
    def widen(panel: ir.Var, name: str, first_row: ir.Expr, start: ir.Expr, depth: ir.Expr) -> None:
        count, extent = T.meta_var((rows, n) if name == "w" else (tokens, m))
        for j in range(count):
            source = T.meta_var(T.min(first_row + j, extent - 1))
            for step in range(depth // lanes):
                panel[vectors.at(j * pitch + step * lanes)] = operands.load(
                    name, source, start + step * lanes, lanes
                )
            for column in range(depth // lanes * lanes, depth):
                panel[j * pitch + column] = operands.load(name, source, start + column)

    @T.inline
    def multiply(
        totals: ir.Var, corner: ir.Expr, panel: ir.Var, x: ir.Var, start: ir.Expr, depth: ir.Expr
    ) -> None:
        sums = vectors.variables((rows, 2))
        for j in T.unroll(rows):
            for half in T.unroll(2):
                sums[j, half] = vectors.splat(T.float32(0))
        for d in range(depth):
            for j in T.unroll(rows):
                for half in T.unroll(2):
                    activations = T.meta_var(x[vectors.at(start + offset(d, tokens, half * lanes))])
                    sums[j, half] = activations * vectors.splat(panel[j * pitch + d]) + sums[j, half]
        for j in T.unroll(rows):
            for half in T.unroll(2):
                at = T.meta_var(vectors.at(corner + j * tokens + half * lanes))
                totals[at] = totals[at] + sums[j, half]

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        x = scratch(offset(ceil_div(m, tokens) * tokens, k, 1))  # [group of tokens][K][token]
        for group in T.parallel(ceil_div(m, tokens)):
            widened = scratch(tokens * pitch)
            for block in range(ceil_div(k, _DEPTH)):
                depth = T.meta_var(T.min(_DEPTH, k - block * _DEPTH))
                widen(widened, "x", group * tokens, block * _DEPTH, depth)
                for d in range(depth):
                    for i in range(tokens):
                        x[offset(group, k, block * _DEPTH + d) * tokens + i] = widened[i * pitch + d]

        for task in T.parallel(ceil_div(m, _TASK_TOKENS) * row_tasks):
            top, left = T.meta_var((task // row_tasks * _TASK_TOKENS, task % row_tasks * task_rows))
            height, width = T.meta_var((T.min(_TASK_TOKENS, m - top), T.min(task_rows, n - left)))
            totals = scratch(_TASK_TOKENS * task_rows)  # [group of tokens][weight row][token]
            panel = scratch(rows * pitch)
            for index in range(ceil_div(height, tokens) * tokens * task_rows):
                totals[index] = T.float32(0)
            for block in range(ceil_div(k, _DEPTH)):
                depth = T.meta_var(T.min(_DEPTH, k - block * _DEPTH))
                for p in range(ceil_div(width, rows)):
                    widen(panel, "w", left + p * rows, block * _DEPTH, depth)
                    for group in range(ceil_div(height, tokens)):
                        start = T.meta_var(offset(top // tokens + group, k, block * _DEPTH) * tokens)
                        multiply(totals, (group * task_rows + p * rows) * tokens, panel, x, start, depth)
            for i in range(height):
                for j in range(width):
                    total = T.meta_var(totals[(i // tokens * task_rows + j) * tokens + i % tokens])
                    operands["out"][offset(top + i, n, left + j)] = scaled(
                        op, operands, total, top + i, left + j
                    )

    return kernel
