"""`quantize_`, which swaps a torch model's layers for quantized ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..numerics.formats import get_format
from ..quantization.budget import check_budget
from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.plan import make_plan
from ..quantization.recipe import Recipe, check_recipe
from ..quantization.report import Report
from .experts import install, stacks_of
from .layer import follow_state
from .modules import (
    layer_specs,
    layers_to_quantize,
    linear_layers,
    other_weights,
    quantized_layer,
    replace,
    wide_stacks,
)
from .quantizer import adopt
from .samples import Batch, batches_of
from .stack import Stack
from .study import TorchStudy


def plan_and_quality(
    model: Module,
    specs: Sequence[LayerSpec],
    recipe: Recipe,
    batches: Sequence[Batch] | None,
    budget: float | None,
) -> tuple[list[LayerPlan], Mapping[str, float]]:
    """The study ends with this call, so that nothing but the model holds the wide weights afterwards."""
    study = None if batches is None else TorchStudy(model, batches, budget is not None)
    plan = make_plan(recipe, specs, study, budget)
    return plan, study.quality(plan) if study else {}


def _check_weight(name: str, weight: torch.Tensor, recipe: Recipe) -> None:
    if weight.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on the device {weight.device.type!r}: load it on the CPU or a GPU")
    if not torch.isfinite(weight).all():
        raise ValueError(f"the weight of {name} holds NaN or infinity")
    if not get_format(recipe.format).signed and (weight < 0).any():
        raise ValueError(f"the weight of {name} holds a negative value, which the format lacks")


def quantize_(
    model: Module,
    recipe: Recipe | str | None = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    budget: float | None = None,
) -> Report:
    """Swaps the model's linear layers and experts for FP8 ones, in place, on the devices where they are.

    `calibration` is batches of inputs, or with `tokenizer` text. It sets static scales, and gives the report
    its quality and sensitivities. The most sensitive layers stay as they are until the error of each
    output is within `budget`. After an error the model is unchanged.
    """
    recipe = check_recipe(recipe)
    if not isinstance(model, Module):
        raise TypeError(f"quantize_ takes a torch module, not {type(model).__name__}")
    check_budget(budget, has_data=calibration is not None)
    layers, places, others = linear_layers(model) | wide_stacks(model), stacks_of(model), other_weights(model)
    for spec in layers_to_quantize(recipe, specs := layer_specs(model)):
        _check_weight(spec.name, layers[spec.name].weight, recipe)
    batches = None if calibration is None else batches_of(calibration, model, tokenizer)
    (plan, quality), lines = plan_and_quality(model, specs, recipe, batches, budget), []
    for planned in plan:
        layer = layers.pop(planned.spec.name, None)  # so that each weight is freed before the next is made
        if planned.spec.is_router and type(layer) is torch.nn.Linear:
            layer.register_load_state_dict_pre_hook(follow_state)
        if layer is None or not planned.scheme:
            lines.append(planned.report_line())
            continue
        new, error = quantized_layer(layer, planned)
        before = 0 if planned.spec.is_shared else layer.weight.nbytes
        lines.append(planned.report_line(before, new.quantized()._nbytes, error))
        if isinstance(new, Stack):
            install(*places[planned.spec.name], new)
        else:
            replace(model, {layer: new})
    adopt(model)
    return Report(tuple(lines), quality, other_weights=others)
