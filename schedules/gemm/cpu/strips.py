"""Few tokens on a CPU, with weights that lie as (K, N): vectors run along N, down a strip of columns."""

from dataclasses import asdict, dataclass

from tvm import tirx
from tvm.script import tirx as T

from ....compat.script_parser import script
from ...core.tensors import Tensors, ceil_div, offset
from ...core.variant import Variant
from ...core.vectors import Vectors, scratch
from ..problem import Gemm
from . import dots, heuristics


@dataclass(frozen=True)
class Config:
    tokens: int
    vectors: int  # across a strip


def _variant(gemm: Gemm, vectors: Vectors, config: Config) -> Variant:
    return Variant(
        f"cpu_strips {config.tokens}x{config.vectors * vectors.lanes}",
        f"{vectors.name} float32 multiply-add",
        lambda tensors: _kernel(gemm, vectors, config, tensors),
        family="cpu_strips",
        knobs=asdict(config),
        tile_m=config.tokens,
    )


def variants(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    return [
        _variant(gemm, vectors, Config(1, vectors.registers // 2)).up_to(1),
        _variant(gemm, vectors, Config(4, vectors.registers // 8)).up_to(2 * vectors.lanes),
        heuristics.variants(gemm, vectors)[-1],
    ]


def candidates(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    configs = [Config(tokens, count) for tokens in (1, 2, 4, 8) for count in (1, 2, 4, 8, 16)]
    strips = [each for each in configs if each.tokens * each.vectors <= vectors.registers // 2]
    for_many = [each for each in heuristics.candidates(gemm, vectors) if each.family == "cpu_panels"]
    return [_variant(gemm, vectors, config) for config in strips] + for_many


def _kernel(gemm: Gemm, vectors: Vectors, config: Config, tensors: Tensors) -> tirx.PrimFunc:
    """N must be at least a vector's lanes."""
    m, n, k, lanes, tokens, across = tensors.m, gemm.n, gemm.k, vectors.lanes, config.tokens, config.vectors

    @script
    def kernel() -> None:
        x = scratch(offset(m, k, 1))
        dots.widen_activations(x, gemm, tensors)
        for task in T.parallel(ceil_div(n, across * lanes)):
            for group in range(ceil_div(m, tokens)):
                # Past an edge the last columns or token are repeated, and their results dropped.
                first = T.meta_var(lambda j: T.min((task * across + j) * lanes, n - lanes))
                token = T.meta_var(lambda i: T.min(group * tokens + i, m - 1))
                sums = vectors.zeros(tokens, across)
                weights = vectors.variables((1,))
                for depth in range(k):
                    for j in T.unroll(across):
                        weights[0] = gemm.b.load(tensors, first(j), depth, lanes, along_k=False)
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
                        gemm.store(tensors, token(i), row, total)

    return kernel
