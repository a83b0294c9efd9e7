"""Chooses the layers that must stay wide for a model's error to be within a budget."""

import collections
import math
import numbers
from collections.abc import Sequence
from typing import Any

from .layers import LayerPlan
from .quality import error_of
from .siblings import group_of
from .study import Study


def check_budget(budget: Any, has_data: bool) -> None:
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < float(budget) < math.inf):
        raise ValueError(f"budget must be a positive number, not {budget!r}")
    if budget is not None and not has_data:
        raise ValueError("a budget needs calibration data to measure the error on")


def names_to_keep(budget: float, layers: Sequence[LayerPlan], study: Study) -> set[str]:
    """The most sensitive layers, as few as bisection finds. The error of the others is measured.

    Layers that a server fuses go together, since it refuses a mix.
    """
    groups = collections.defaultdict(list)
    for name, layer in {layer.spec.name: layer for layer in layers}.items():
        groups[group_of(name)].append(layer)
    ranked = sorted(groups.values(), key=lambda group: -sum(x.sensitivity or 0 for x in group) / len(group))
    too_few, enough, count = -1, len(ranked), 0  # the first try keeps none, which is often enough
    while enough - too_few > 1:
        error = error_of(study.quality([layer for group in ranked[count:] for layer in group]))
        too_few, enough = (too_few, count) if error <= budget else (count, enough)
        count = (too_few + enough) // 2
    if ranked and enough == len(ranked):
        raise ValueError(
            f"no layer can be quantized within the budget of {budget:g}: the least sensitive, "
            f"{' with '.join(layer.spec.name for layer in ranked[-1])}, alone costs {error:.3g}"
        )
    return {layer.spec.name for group in ranked[:enough] for layer in group}
