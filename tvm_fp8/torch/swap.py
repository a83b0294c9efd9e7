"""`quantize_`."""

from typing import Any

import torch
from torch.nn import Module

from ..numerics.formats import get_format
from ..quantization.recipe import Recipe, check_patterns, check_recipe
from ..quantization.report import Layer, Report
from .layer import Linear
from .modules import embedding_tables, left_alone, linear_layers, matrix_of, quantized_layer, replace
from .samples import batches_of
from .study import Plan, plan_layers


def layers_to_quantize(model: Module, recipe: Recipe) -> dict[str, Module]:
    """Refuses a model in which the recipe would change nothing."""
    layers, reasons = linear_layers(model), left_alone(model, recipe)
    if "" in layers:
        raise ValueError("a lone layer cannot be swapped in place: put it in a torch.nn.Sequential")
    check_patterns(recipe, list(layers))
    if len(reasons) == len(layers):
        why = "".join(f"; for {name}, {reason}" for name, reason in list(reasons.items())[:1])
        raise ValueError(f"the model has no torch.nn.Linear to quantize{why}")
    return {name: layer for name, layer in layers.items() if name not in reasons}


def report_line(name: str, layer: Module, plan: Plan, note: str, sizes: tuple = ()) -> Layer:
    """`sizes` are the bytes before and after, and the error, of a layer that was quantized."""
    n, k = layer.weight_data.shape if isinstance(layer, Linear) else matrix_of(layer).shape
    before, after, error = sizes or (0, 0, None)
    return Layer(name, bool(sizes), note, (n, k), before, after, error, plan.sensitivities.get(name))


def quantize_(
    model: Module,
    recipe: Recipe | str | None = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    budget: float | None = None,
) -> Report:
    """Swaps the model's linear layers for FP8 ones, in place, on the devices where they are.

    `calibration` is batches of inputs, or with `tokenizer` text. It sets static scales, and gives the report
    its quality and sensitivities. The most sensitive layers stay as they are until the KL divergence, or
    1 - cosine for an encoder, is within `budget`. After an error the model is unchanged.
    """
    recipe = check_recipe(recipe)
    if not isinstance(model, Module):
        raise TypeError(f"quantize_ takes a torch module, not {type(model).__name__}")
    for name, layer in layers_to_quantize(model, recipe).items():
        weight = layer.weight
        if weight.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on the device {weight.device.type!r}: load it on the CPU or a GPU")
        if not torch.isfinite(weight).all():
            raise ValueError(f"the weight of {name} holds NaN or infinity")
        if not get_format(recipe.format).signed and (weight < 0).any():
            raise ValueError(f"the weight of {name} holds a negative value, which the format lacks")
    batches = None if calibration is None else batches_of(calibration, model, tokenizer)
    plan, lines = plan_layers(model, recipe, batches, budget), []
    layers, embedded = linear_layers(model), embedding_tables(model)
    for name in list(layers):
        layer = layers.pop(name)  # so that each weight is freed before the next is made
        if name in plan.left_alone:
            lines.append(report_line(name, layer, plan, plan.left_alone[name]))
            continue
        new, error = quantized_layer(name, layer, recipe, plan.input_scales.get(name))
        before = 0 if layer.weight.data_ptr() in embedded else layer.weight.nbytes
        after = new.weight_data.nbytes + new.weight_scale.nbytes
        lines.append(report_line(name, layer, plan, str(recipe), (before, after, error)))
        replace(model, {layer: new})
    return Report(tuple(lines), plan.quality)
