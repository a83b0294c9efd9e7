"""Chooses the layers that must stay wide for a model's error to be within a budget."""

import collections
import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from .layers import LayerPlan
from .quality import error_of
from .siblings import group_of
from .study import Study


class _NothingFits(ValueError):
    pass


def check_budget(budget: Any, has_data: bool) -> None:
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < float(budget) < math.inf):
        raise ValueError(f"budget must be a positive number, not {budget!r}")
    if budget is not None and not has_data:
        raise ValueError("a budget needs calibration data to measure the error on")


def names_to_keep(budget: float, layers: Sequence[LayerPlan], study: Study) -> set[str]:
    """The most sensitive layers, as few as bisection finds. The error of the others is measured.

    Layers that a server fuses go together if any group fits the budget, since the server refuses a mix.
    """
    distinct, groups = {layer.spec.name: layer for layer in layers}, collections.defaultdict(list)
    for name, layer in distinct.items():
        groups[group_of(name)].append(layer)
    try:
        return _fewest_to_keep(budget, groups.values(), study)
    except _NothingFits:
        if len(groups) == len(distinct):
            raise
    kept = _fewest_to_keep(budget, [[layer] for layer in distinct.values()], study)
    if split := [group for group in groups.values() if len({x.spec.name in kept for x in group}) > 1]:
        warnings.warn(
            f"the budget of {budget:g} quantizes only some of {', '.join(x.spec.name for x in split[0])}. "
            "vLLM fuses these layers, and will refuse a checkpoint of this model.",
            stacklevel=2,
        )
    return kept


def _fewest_to_keep(budget: float, groups: Iterable[list[LayerPlan]], study: Study) -> set[str]:
    ranked = sorted(groups, key=lambda group: -sum(x.sensitivity or 0 for x in group) / len(group))
    too_few, enough, count = -1, len(ranked), 0  # the first try keeps none, which is often enough
    while enough - too_few > 1:
        error = error_of(study.quality([layer for group in ranked[count:] for layer in group]))
        too_few, enough = (too_few, count) if error <= budget else (count, enough)
        count = (too_few + enough) // 2
    if ranked and enough == len(ranked):
        raise _NothingFits(
            f"no layer can be quantized within the budget of {budget:g}: the least sensitive, "
            f"{' with '.join(layer.spec.name for layer in ranked[-1])}, alone costs {error:.3g}"
        )
    return {layer.spec.name for group in ranked[:enough] for layer in group}
