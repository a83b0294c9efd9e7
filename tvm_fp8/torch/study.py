"""Decides what happens to each layer of a torch model, by running it on data if there is any.

The model is left as it was.
"""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..quantization.recipe import Recipe, no_calibration
from .modules import left_alone, linear_layers, quantized_layer, replaced
from .probes import input_scales, output_of, sensitivities
from .quality import compare, error_of
from .samples import Batch, judged, predicts_tokens


@dataclasses.dataclass
class Plan:
    left_alone: dict[str, str]  # with the reason
    kept: dict[str, str] = dataclasses.field(default_factory=dict)  # those of them that the budget chose
    input_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    sensitivities: dict[str, float] = dataclasses.field(default_factory=dict)
    quality: dict[str, float] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _spend(
    budget: float, ranked: Sequence[str], measure: Callable[[Sequence[str]], dict]
) -> tuple[int, dict]:
    """By bisection: how many of the most sensitive layers to leave alone, and the measured quality."""
    too_few, enough, found, count = -1, len(ranked), None, 0
    while enough - too_few > 1:
        quality = measure(ranked[count:])
        if error_of(quality) <= budget:
            enough, found = count, quality
        else:
            too_few = count
        count = (too_few + enough) // 2
    if found is None:
        raise ValueError(
            f"no layer can be quantized within the budget of {budget:g}: the least sensitive, "
            f"{ranked[-1]}, alone costs {error_of(quality):.3g}"
        )
    return enough, found


def check_budget(budget: Any, has_data: bool) -> None:
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < float(budget) < math.inf):
        raise ValueError(f"budget must be a positive number, not {budget!r}")
    if budget is not None and not has_data:
        raise ValueError("a budget needs calibration data to measure the error on")


def plan_layers(
    model: Module,
    recipe: Recipe,
    batches: Sequence[Batch] | None,
    budget: float | None,
    measures_quality: bool = True,
) -> Plan:
    check_budget(budget, has_data=batches is not None)
    plan = Plan(left_alone(model, recipe))
    layers = {name: layer for name, layer in linear_layers(model).items() if name not in plan.left_alone}
    if layers and recipe.static and batches is None:
        raise no_calibration(list(layers))
    if batches is None or not layers:
        return plan

    with _evaluating(model), torch.inference_mode(False), torch.enable_grad():
        if recipe.static:
            plan.input_scales = input_scales(model, layers, batches, recipe)
        batches = judged(batches, model)
        quantized = {
            name: quantized_layer(name, layer, recipe, plan.input_scales.get(name))[0]
            for name, layer in layers.items()
        }
        ranking = batches if budget else batches[: math.ceil(len(batches) / 4)]  # enough for a report
        plan.sensitivities = sensitivities(model, layers, quantized, ranking)
        if not all(map(math.isfinite, plan.sensitivities.values())):
            raise ValueError("on the calibration data, the model's output or its slope is NaN or infinite")

        def measure(names: Sequence[str]) -> dict[str, float]:
            def run_quantized(batch: Batch) -> torch.Tensor:
                with replaced(model, {layers[name]: quantized[name] for name in names}):
                    return output_of(model, batch)

            return compare(
                functools.partial(output_of, model), run_quantized, batches, predicts_tokens(model)
            )

        ranked = sorted(layers, key=plan.sensitivities.__getitem__, reverse=True)
        if budget is not None:
            count, plan.quality = _spend(budget, ranked, measure)
            plan.kept = dict.fromkeys(ranked[:count], f"kept as it is, to stay within {budget:g}")
            plan.left_alone |= plan.kept
        elif measures_quality:
            plan.quality = measure(ranked)
    return plan
