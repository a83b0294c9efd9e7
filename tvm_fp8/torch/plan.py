"""Decides what happens to each layer of a torch model, by running it on data if there is any.

The model is left as it was.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..relax.recipe import Recipe, listed, no_calibration, static_scale
from .modules import left_alone, linear_layers, quantized_layer, replaced
from .quality import compare, embeddings, error_of, main_output, predictions
from .samples import Batch, judged, predicts_tokens

_PROBES = 4  # random directions for each batch of an encoder. A language model has one for each token.


@dataclasses.dataclass
class Plan:
    left_alone: dict[str, str]  # with the reason
    kept: dict[str, str] = dataclasses.field(default_factory=dict)  # those of them that the budget chose
    input_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    sensitivities: dict[str, float] = dataclasses.field(default_factory=dict)
    quality: dict[str, float] = dataclasses.field(default_factory=dict)


def _run(model: Module, batch: Batch) -> torch.Tensor:
    return main_output(model(**batch))


@contextlib.contextmanager
def _hooked(layers: Mapping[str, Module], hook: Callable[..., Any]) -> Iterator[None]:
    """The hook gets a layer's name, its input and its output."""

    def call(name: str, _: Module, args: tuple, kwargs: dict, output: torch.Tensor) -> Any:
        return hook(name, *args, *kwargs.values(), output)

    with contextlib.ExitStack() as handles:
        for name, layer in layers.items():
            handles.enter_context(
                layer.register_forward_hook(functools.partial(call, name), with_kwargs=True)
            )
        yield


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def _input_scales(
    model: Module, layers: Mapping[str, Module], batches: Sequence[Batch], recipe: Recipe
) -> dict[str, float]:
    largest: dict[str, torch.Tensor] = {}

    def note(name: str, x: torch.Tensor, _: torch.Tensor) -> None:
        if x.numel():
            largest[name] = torch.maximum(own := x.abs().max().float(), largest.get(name, own))

    with _hooked(layers, note):
        for batch in batches:
            model(**batch)
    if unreached := [name for name in layers if name not in largest]:
        raise ValueError(f"the calibration data never reaches {listed(unreached)}: exclude them, or add data")
    return {name: static_scale(name, float(largest[name]), recipe) for name in layers}


def _sensitivities(
    model: Module, layers: Mapping[str, Module], quantized: Mapping[str, Module], batches: Sequence[Batch]
) -> dict[str, float]:
    """For all layers in one backward pass, where measuring each would take a forward pass of its own.

    To second order, a small change costs half the expected square of what it adds to the log-probability
    of a token that the model draws itself, or to a random projection of an embedding.
    """
    probes: list[tuple[str, torch.Tensor]] = []

    def probe(name: str, x: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            change = quantized[name](x) - exact
        probes.append((name, exact.new_zeros(*exact.shape[:-1], 1, requires_grad=True)))
        return exact + probes[-1][1] * change

    random, count = torch.Generator().manual_seed(0), 0
    totals: dict[str, float] = collections.defaultdict(float)
    for batch in batches:
        probes.clear()
        with _hooked(layers, probe):
            output = _run(model, batch)
        if predicts_tokens(model):
            scores = predictions(output, batch)[0]
            drawn = torch.multinomial(scores.detach().exp().cpu(), 1, generator=random)
            objectives = [scores.gather(1, drawn.to(scores.device)).sum()]
        else:
            scores = embeddings(output, batch)
            directions = torch.randn(_PROBES, *scores.shape, generator=random).to(scores)
            objectives = list((directions * scores).sum((1, 2)))
        count += len(scores) * len(objectives)
        for objective in objectives if output.requires_grad else ():
            slopes = torch.autograd.grad(
                objective, [each for _, each in probes], retain_graph=True, materialize_grads=True
            )
            for (name, _), slope in zip(probes, slopes, strict=True):
                # Tokens of a passage add to one embedding, so their changes add up before they are squared.
                by_sample = slope.float() if predicts_tokens(model) else _by_passage(slope, len(scores))
                totals[name] += float(by_sample.square().sum()) / 2
    return {name: totals[name] / max(count, 1) for name in layers}


def _by_passage(slope: torch.Tensor, passages: int) -> torch.Tensor:
    return slope.float().flatten(1).sum(1) if slope.ndim > 1 and len(slope) == passages else slope.float()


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
            plan.input_scales = _input_scales(model, layers, batches, recipe)
        batches = judged(batches, model)
        quantized = {
            name: quantized_layer(name, layer, recipe, plan.input_scales.get(name))[0]
            for name, layer in layers.items()
        }
        ranking = batches if budget else batches[: math.ceil(len(batches) / 4)]  # enough for a report
        plan.sensitivities = _sensitivities(model, layers, quantized, ranking)
        if not all(map(math.isfinite, plan.sensitivities.values())):
            raise ValueError("on the calibration data, the model's output or its slope is NaN or infinite")

        def measure(names: Sequence[str]) -> dict[str, float]:
            def run_quantized(batch: Batch) -> torch.Tensor:
                with replaced(model, {layers[name]: quantized[name] for name in names}):
                    return _run(model, batch)

            return compare(functools.partial(_run, model), run_quantized, batches, predicts_tokens(model))

        ranked = sorted(layers, key=plan.sensitivities.__getitem__, reverse=True)
        if budget is not None:
            count, plan.quality = _spend(budget, ranked, measure)
            plan.kept = dict.fromkeys(ranked[:count], f"kept as it is, to stay within {budget:g}")
            plan.left_alone |= plan.kept
        elif measures_quality:
            plan.quality = measure(ranked)
    return plan
