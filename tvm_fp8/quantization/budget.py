"""Chooses the layers that must stay wide for a model's error to be within a budget."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from .layers import LayerPlan
from .quality import error_of
from .study import Study


def check_budget(budget: Any, has_data: bool) -> None:
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < float(budget) < math.inf):
        raise ValueError(f"budget must be a positive number, not {budget!r}")
    if budget is not None and not has_data:
        raise ValueError("a budget needs calibration data to measure the error on")


def names_to_keep(budget: float, layers: Sequence[LayerPlan], study: Study) -> set[str]:
    """The most sensitive layers, as few as bisection finds. The error of the others is measured."""
    by_name = {layer.spec.name: layer for layer in layers}
    ranked = sorted(by_name.values(), key=lambda layer: -(layer.sensitivity or 0))
    too_few, enough, count = -1, len(ranked), 0  # the first try keeps none, which is often enough
    while enough - too_few > 1:
        error = error_of(study.quality(ranked[count:]))
        too_few, enough = (too_few, count) if error <= budget else (count, enough)
        count = (too_few + enough) // 2
    if ranked and enough == len(ranked):
        raise ValueError(
            f"no layer can be quantized within the budget of {budget:g}: the least sensitive, "
            f"{ranked[-1].spec.name}, alone costs {error:.3g}"
        )
    return {layer.spec.name for layer in ranked[:enough]}
