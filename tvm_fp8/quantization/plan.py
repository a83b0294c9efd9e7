"""Decides which layers of a model are quantized, and how. Every entry point follows this plan."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import replace

from ..numerics.scaling import MIN_SCALE
from .budget import check_budget, names_to_keep
from .layers import LayerPlan, LayerSpec
from .recipe import Recipe, scheme_of
from .study import Study
from .tables import listed

# With fewer products of each input value, a convolution is bound by memory, and FP8 measured slower.
LEAST_REUSE = 1024


def make_plan(
    recipe: Recipe, specs: Sequence[LayerSpec], study: Study | None = None, budget: float | None = None
) -> list[LayerPlan]:
    """A plan for each of `specs`, in their order. There is a `study` if the user gave data."""
    check_patterns(recipe, specs)
    check_data(recipe, specs, study is not None, budget)
    plans = {spec: by_recipe(recipe, spec) for spec in specs}
    if study:
        chosen = [plans[spec] for spec in chosen_by(recipe, specs)]
        plans |= {layer.spec: layer for layer in _studied(recipe, chosen, study, budget)}
    return list(plans.values())


def by_recipe(recipe: Recipe, spec: LayerSpec) -> LayerPlan:
    """The plan before anything is measured. The first reason that holds is the one that is reported."""
    if spec.obstacle:
        return LayerPlan(spec, reason=spec.obstacle)
    if spec.stored:
        return LayerPlan(spec, spec.stored.scheme, input_scale=spec.stored.input_scale)
    for pattern in recipe.exclude:
        if fnmatch.fnmatchcase(spec.name, pattern):
            return LayerPlan(spec, reason=f"excluded by {pattern!r}")
    if spec.is_router:
        return LayerPlan(
            spec, reason="a router stays wide, since rounding would change the experts that it picks"
        )
    if spec.is_head and not recipe.head:
        return LayerPlan(spec, reason="the output head is left alone")
    if spec.is_shared and not recipe.head:
        return LayerPlan(spec, reason="another operator, such as an embedding, shares the weight")
    if spec.reuse is not None and spec.reuse < LEAST_REUSE and recipe.activations:
        return LayerPlan(spec, reason="it makes too few products of each input for FP8 to pay")
    return LayerPlan(spec, scheme_of(recipe, spec.shape[1] if spec.shape else 0))


def chosen_by(recipe: Recipe, specs: Sequence[LayerSpec]) -> list[LayerSpec]:
    """The wide layers that the recipe quantizes, unless a measurement says otherwise."""
    return [spec for spec in specs if by_recipe(recipe, spec).scheme and not spec.stored]


def check_patterns(recipe: Recipe, specs: Sequence[LayerSpec]) -> None:
    names = [spec.name for spec in specs]
    for pattern in recipe.exclude:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"exclude pattern {pattern!r} matches no layer: their names are like {names[:3]}"
            )


def check_data(recipe: Recipe, specs: Sequence[LayerSpec], has_data: bool, budget: float | None) -> None:
    if recipe.static and not has_data and (names := [spec.name for spec in chosen_by(recipe, specs)]):
        raise ValueError(f"static scales need calibration data, for the inputs of {listed(names)}")
    if recipe.attention and budget is not None:
        raise ValueError(
            "a budget measures the linear layers alone, so it cannot go with quantized attention"
        )
    check_budget(budget, has_data)


def _studied(
    recipe: Recipe, chosen: Sequence[LayerPlan], study: Study, budget: float | None
) -> list[LayerPlan]:
    """Static scales and a budget promise something of each layer, so one that was not measured stays wide."""
    layers = [layer for layer in chosen if study.can_measure(layer.spec)]
    if layers and recipe.static:
        layers = _calibrated(recipe, layers, study)
    found = study.sensitivities(layers) if layers else {}
    if not all(map(math.isfinite, found.values())):
        raise ValueError("on the calibration data, the model's output or its slope is NaN or infinite")
    layers = [replace(layer, sensitivity=found.get(layer.spec.name)) for layer in layers]

    if budget is not None:
        layers = [layer for layer in layers if layer.sensitivity is not None]
        kept, reason = names_to_keep(budget, layers, study), f"kept as it is, to stay within {budget:g}"
        layers = [_wide(layer, reason) if layer.spec.name in kept else layer for layer in layers]
    elif not recipe.static:
        return layers
    reason = "its input was not calibrated" if recipe.static else "its error could not be measured"
    measured = {layer.spec: layer for layer in layers}
    return [measured.get(layer.spec) or _wide(layer, reason) for layer in chosen]


def _wide(layer: LayerPlan, reason: str) -> LayerPlan:
    return replace(layer, scheme=None, reason=reason, input_scale=None)


def _calibrated(recipe: Recipe, layers: Sequence[LayerPlan], study: Study) -> list[LayerPlan]:
    """Layers of one name get one scale, as a torch layer that is called several times does."""
    names, found = [layer.spec.name for layer in layers], study.largest_inputs([each.spec for each in layers])
    if unreached := [name for name, largest in zip(names, found, strict=True) if largest is None]:
        raise ValueError(f"the calibration data never reaches {listed(unreached)}: exclude them, or add data")
    scales, encoding = dict.fromkeys(names, MIN_SCALE), scheme_of(recipe).activations
    assert encoding
    for name, largest in zip(names, found, strict=True):
        if not largest or not math.isfinite(largest):
            raise ValueError(f"in calibration, the input of {name} was all zero, or held NaN or infinity")
        scales[name] = max(scales[name], largest / encoding.format.max)
    return [replace(layer, input_scale=scales[layer.spec.name]) for layer in layers]
