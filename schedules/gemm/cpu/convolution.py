"""A convolution on a CPU, by the panel kernel, which gathers the patches as it widens them."""

import dataclasses
import functools

from ...core.variant import Variant
from ...core.vectors import Vectors
from ..problem import Gemm
from . import heuristics, panels
from .products import Panels, product_of

# Past this, the patches of all rows would not stay in the cache, and there are rows enough for all threads.
_MOST_SHARED_ROWS = 1024


def _by_rows(gemm: Gemm, vectors: Vectors, config: Panels) -> Variant:
    shared = heuristics.variant(gemm, vectors, config)
    return dataclasses.replace(
        shared,
        schedule=shared.schedule.replace(shared.family, "cpu_patches"),
        family="cpu_patches",
        build=functools.partial(panels.kernel_by_rows, gemm, product_of(gemm, vectors, config)),
    )


def variants(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    assert gemm.image_rows
    config = heuristics.for_many_tokens(gemm, vectors)
    few = heuristics.variant(gemm, vectors, config).up_to(_MOST_SHARED_ROWS)
    return [few] * (gemm.image_rows <= _MOST_SHARED_ROWS) + [_by_rows(gemm, vectors, config)]


def candidates(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    configs = heuristics.panel_configs(gemm, vectors)
    few = [heuristics.variant(gemm, vectors, each).up_to(_MOST_SHARED_ROWS) for each in configs]
    return few + [_by_rows(gemm, vectors, each) for each in configs]
