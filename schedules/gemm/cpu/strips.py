"""Few tokens on a CPU, with weights that lie as (K, N): vectors run along N, down a strip of columns."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ....compat.script_parser import script
from ....ops.linear import Linear
from ...core.tensors import offset, scaled
from ...core.variant import Variant, ceil_div
from ...core.vectors import Vectors, scratch
from . import panels as cpu_linear


@dataclass(frozen=True)
class Config:
    tokens: int
    vectors: int  # across a strip


def _variant(op: Linear, vectors: Vectors, config: Config) -> Variant:
    return Variant(
        f"cpu_strips {config.tokens}x{config.vectors * vectors.lanes}",
        f"{vectors.name} float32 multiply-add",
        lambda operands: _kernel(op, vectors, config, operands),
        knobs=asdict(config),
        tile_m=config.tokens,
    )


def variants(op: Linear, vectors: Vectors) -> list[Variant]:
    return [
        replace(_variant(op, vectors, Config(1, vectors.registers // 2)), max_m=1),
        replace(_variant(op, vectors, Config(4, vectors.registers // 8)), max_m=2 * vectors.lanes),
        cpu_linear.variants(op, vectors)[-1],
    ]


def candidates(op: Linear, vectors: Vectors) -> list[Variant]:
    configs = [Config(tokens, count) for tokens in (1, 2, 4, 8) for count in (1, 2, 4, 8, 16)]
    strips = [each for each in configs if each.tokens * each.vectors <= vectors.registers // 2]
    panels = [each for each in cpu_linear.candidates(op, vectors) if each.family == "cpu_panels"]
    return [_variant(op, vectors, config) for config in strips] + panels


def _kernel(op: Linear, vectors: Vectors, config: Config, operands: Any) -> tirx.PrimFunc:
    """N must be at least a vector's lanes."""
    m, n, k, lanes, tokens, across = operands.m, op.n, op.k, vectors.lanes, config.tokens, config.vectors

    @script
    def kernel() -> None:
        x = scratch(offset(m, k, 1))
        cpu_linear.widen_activations(x, operands, k)
        for task in T.parallel(ceil_div(n, across * lanes)):
            for group in range(ceil_div(m, tokens)):
                # Past an edge the last columns or token are repeated, and their results dropped.
                first = T.meta_var(lambda j: T.min((task * across + j) * lanes, n - lanes))
                token = T.meta_var(lambda i: T.min(group * tokens + i, m - 1))
                sums = vectors.zeros(tokens, across)
                weights = vectors.variables((1,))
                for depth in range(k):
                    for j in T.unroll(across):
                        weights[0] = operands.load("w", first(j), depth, lanes, along_k=False)
                        for i in T.unroll(tokens):
                            sums[i, j] = (
                                vectors.splat(x[offset(token(i), k, depth)]) * weights[0] + sums[i, j]
                            )

                totals = scratch(tokens * across * lanes)
                for i in T.unroll(tokens):
                    for j in T.unroll(across):
                        totals[vectors.at((i * across + j) * lanes)] = sums[i, j]
                for i in range(T.min(tokens, m - group * tokens)):
                    for own in range(T.min(across * lanes, n - task * across * lanes)):
                        row, vector = T.meta_var((task * across * lanes + own, own // lanes))
                        total = T.meta_var(totals[(i * across + vector) * lanes + row - first(vector)])
                        operands["out"][offset(token(i), n, row)] = scaled(op, operands, total, token(i), row)

    return kernel
