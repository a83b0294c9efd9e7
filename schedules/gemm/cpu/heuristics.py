"""Chooses between the CPU's kernels for weights that lie as (N, K), by the number of tokens."""

import functools
import itertools
import math
from dataclasses import asdict

from ...core.variant import Variant
from ...core.vectors import Vectors
from ..problem import Gemm
from . import dots, nibbles, panels
from .dots import Dots
from .products import ON_TILES, Panels, product_of, takes_tiles

_DOT_TOKENS = 8  # past this, panels with one vector of tokens are faster
_LARGE_LAYER = 2**23  # from this many weights on, those panels are worth one more kernel to compile


def variant(gemm: Gemm, vectors: Vectors, config: Dots | Panels) -> Variant:
    if isinstance(config, Dots):
        family, tokens, instruction = "cpu_dots", config.tokens, f"{vectors.name} float32 multiply-add"
        build = functools.partial(
            (nibbles if nibbles.takes(gemm, vectors) else dots).kernel_of, gemm, vectors, config
        )
    else:
        product = product_of(gemm, vectors, config)
        family, tokens, instruction = "cpu_panels", product.tokens, product.instruction
        build = functools.partial(panels.kernel_of, gemm, product)
    name = f"{family} {tokens}x{config.rows}"
    return Variant(name, instruction, build, family, knobs=asdict(config), tile_m=tokens)


def for_many_tokens(gemm: Gemm, vectors: Vectors) -> Panels:
    depth = 1024 if 512 < gemm.k <= 1024 else 512  # a short second pass costs more than a long first
    return ON_TILES if takes_tiles(gemm, vectors) else Panels(2, vectors.registers * 3 // 8, depth)


def variants(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    few = Dots(4, vectors.registers // 8)
    small: list[tuple[Dots | Panels, int]] = [(Dots(1, 4), 1), (few, vectors.lanes)]
    if vectors.lanes > _DOT_TOKENS and gemm.n * gemm.k >= _LARGE_LAYER:
        small[1:] = (few, _DOT_TOKENS), (Panels(1, vectors.registers // 2, depth=1024), vectors.lanes)
    return [
        *(variant(gemm, vectors, config).up_to(most) for config, most in small),
        variant(gemm, vectors, for_many_tokens(gemm, vectors)),
    ]


def _most_sums(vectors: Vectors) -> int:
    return vectors.registers * 3 // 4


def panel_configs(gemm: Gemm, vectors: Vectors) -> list[Panels]:
    most = _most_sums(vectors)
    return [
        Panels(count, rows, depth, group)
        for count, depth, group in itertools.product((1, 2, 4), (256, 512, 1024), (2, 8, 32))
        for rows in (most // count, most // count * 2 // 3)
        if depth < 2 * gemm.k or depth == 256
    ] + [ON_TILES] * takes_tiles(gemm, vectors)


def candidates(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    tiles = itertools.product((1, 2, 4, 8), (1, 2, 3, 4, 6, 8))
    configs: list[Dots | Panels] = [Dots(*tile) for tile in tiles if math.prod(tile) <= _most_sums(vectors)]
    return [variant(gemm, vectors, config) for config in (*configs, *panel_configs(gemm, vectors))]
