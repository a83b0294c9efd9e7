"""A GEMM on a CPU, in float32. Weights are widened as they are used, never all at once.

With few tokens, each weight goes from memory to a register and straight into dot products. With
many, a few weight rows are widened into the L1 cache and multiplied with transposed activations.
"""

import functools
import itertools
import math
import operator
from dataclasses import asdict, dataclass, replace

from tvm import ir, tirx
from tvm.script import tirx as T

from ....compat.script_parser import inline, script
from ...core.matrix import Matrix
from ...core.tensors import Tensors, ceil_div, offset
from ...core.variant import Variant
from ...core.vectors import Vectors, prefetch, scratch
from ..problem import Gemm

_TASK_TOKENS, _LINE_BYTES = 256, 64
_DOT_TOKENS = 8  # past which panels with one vector of tokens are faster
_LARGE_LAYER = 2**23  # weights, for which that is worth one more kernel to compile


@dataclass(frozen=True)
class Dots:
    tokens: int
    rows: int  # of the weights


@dataclass(frozen=True)
class Panels:
    vectors: int  # of tokens
    rows: int  # of the weights, in a panel
    depth: int = 512  # of K at a time, so that a task's activations stay in L2
    panels: int = 8  # in a task


def _variant(gemm: Gemm, vectors: Vectors, config: Dots | Panels) -> Variant:
    if isinstance(config, Dots):
        family, tokens, build = "cpu_dots", config.tokens, functools.partial(_dots, gemm, vectors, config)
    else:
        family, tokens = "cpu_panels", config.vectors * vectors.lanes
        build = functools.partial(_panels, gemm, vectors, config)
    name, instruction = f"{family} {tokens}x{config.rows}", f"{vectors.name} float32 multiply-add"
    return Variant(name, instruction, build, family, knobs=asdict(config), tile_m=tokens)


def variants(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    dots = Dots(4, vectors.registers // 8)
    small: list[tuple[Dots | Panels, int]] = [(Dots(1, 4), 1), (dots, vectors.lanes)]
    if vectors.lanes > _DOT_TOKENS and gemm.n * gemm.k >= _LARGE_LAYER:
        small[1:] = (dots, _DOT_TOKENS), (Panels(1, vectors.registers // 2, depth=1024), vectors.lanes)
    depth = 1024 if 512 < gemm.k <= 1024 else 512  # a short second pass costs more than a long first
    return [
        *(_variant(gemm, vectors, config).up_to(most) for config, most in small),
        _variant(gemm, vectors, Panels(2, vectors.registers * 3 // 8, depth)),
    ]


def candidates(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    """Their sums take at most three quarters of the registers."""
    most = vectors.registers * 3 // 4
    dots = [
        Dots(*tile) for tile in itertools.product((1, 2, 4, 8), (1, 2, 3, 4, 6, 8)) if math.prod(tile) <= most
    ]
    panels = [
        Panels(count, rows, depth, group)
        for count, depth, group in itertools.product((1, 2, 4), (256, 512, 1024), (2, 8, 32))
        for rows in (most // count, most // count * 2 // 3)
        if depth < 2 * gemm.k or depth == 256
    ]
    configs: list[Dots | Panels] = [*dots, *panels]
    return [_variant(gemm, vectors, config) for config in configs]


@inline
def widen_activations(x: ir.Var, gemm: Gemm, tensors: Tensors) -> None:
    for i in range(tensors.m):
        for column in range(gemm.k):
            x[offset(i, gemm.k, column)] = gemm.a.load(tensors, i, column)


def _dots(gemm: Gemm, vectors: Vectors, config: Dots, tensors: Tensors) -> tirx.PrimFunc:
    m, n, k, tokens, rows = tensors.m, gemm.n, gemm.k, config.tokens, config.rows
    if gemm.b.item_bytes == 1 and 4 * tokens * rows <= vectors.registers:
        # Bytes are decoded in 16 bits, where a register holds twice as many.
        vectors = replace(vectors, lanes=2 * vectors.lanes)
    lanes = vectors.lanes

    def prefetch_next_task(task: ir.Expr, step: ir.Expr) -> None:
        """A CPU's own prefetcher loses track of short rows that are read side by side."""
        for start in () if gemm.b.transposed else range(0, rows * lanes, _LINE_BYTES // gemm.b.item_bytes):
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


def _panels(gemm: Gemm, vectors: Vectors, config: Panels, tensors: Tensors) -> tirx.PrimFunc:
    m, n, k, lanes = tensors.m, gemm.n, gemm.k, vectors.lanes
    rows, across, whole_depth = config.rows, config.vectors, config.depth
    tokens, task_rows = across * lanes, rows * config.panels
    pitch = whole_depth + lanes  # rows a power of two apart would share cache sets
    row_tasks = max(1, ceil_div(n, task_rows))

    @inline
    def widen(panel: ir.Var, matrix: Matrix, first_row: ir.Expr, start: ir.Expr, depth: ir.Expr) -> None:
        count, extent = T.meta_var((rows, n) if matrix is gemm.b else (tokens, m))
        for j in range(count):
            source = T.meta_var(T.min(first_row + j, extent - 1))
            for step in range(depth // lanes):
                panel[vectors.at(j * pitch + step * lanes)] = matrix.load(
                    tensors, source, start + step * lanes, lanes
                )
            for column in range(depth // lanes * lanes, depth):
                panel[j * pitch + column] = matrix.load(tensors, source, start + column)

    @inline
    def multiply(
        totals: ir.Var, corner: ir.Expr, panel: ir.Var, x: ir.Var, start: ir.Expr, depth: ir.Expr
    ) -> None:
        sums = vectors.zeros(rows, across)
        for d in range(depth):
            for j in T.unroll(rows):
                for part in T.unroll(across):
                    activations = T.meta_var(x[vectors.at(start + offset(d, tokens, part * lanes))])
                    sums[j, part] = activations * vectors.splat(panel[j * pitch + d]) + sums[j, part]
        for j in T.unroll(rows):
            for part in T.unroll(across):
                at = T.meta_var(vectors.at(corner + j * tokens + part * lanes))
                totals[at] = totals[at] + sums[j, part]

    @script
    def kernel() -> None:
        x = scratch(offset(ceil_div(m, tokens) * tokens, k, 1))  # [group of tokens][K][token]
        for group in T.parallel(ceil_div(m, tokens)):
            widened = scratch(tokens * pitch)
            for block in range(ceil_div(k, whole_depth)):
                depth = T.meta_var(T.min(whole_depth, k - block * whole_depth))
                widen(widened, gemm.a, group * tokens, block * whole_depth, depth)
                for d in range(depth):
                    for i in range(tokens):
                        x[offset(group, k, block * whole_depth + d) * tokens + i] = widened[i * pitch + d]

        for task in T.parallel(ceil_div(m, _TASK_TOKENS) * row_tasks):
            top, left = T.meta_var((task // row_tasks * _TASK_TOKENS, task % row_tasks * task_rows))
            height, width = T.meta_var((T.min(_TASK_TOKENS, m - top), T.min(task_rows, n - left)))
            totals = scratch(_TASK_TOKENS * task_rows)  # [group of tokens][weight row][token]
            panel = scratch(rows * pitch)
            for index in range(ceil_div(height, tokens) * tokens * task_rows):
                totals[index] = T.float32(0)
            for block in range(ceil_div(k, whole_depth)):
                depth = T.meta_var(T.min(whole_depth, k - block * whole_depth))
                for p in range(ceil_div(width, rows)):
                    widen(panel, gemm.b, left + p * rows, block * whole_depth, depth)
                    for group in range(ceil_div(height, tokens)):
                        start = T.meta_var(offset(top // tokens + group, k, block * whole_depth) * tokens)
                        multiply(totals, (group * task_rows + p * rows) * tokens, panel, x, start, depth)
            for i in range(height):
                for j in range(width):
                    total = T.meta_var(totals[(i // tokens * task_rows + j) * tokens + i % tokens])
                    gemm.store(tensors, top + i, left + j, total)

    return kernel
