"""Measures a torch model on a user's data, for the planner. The model is left as it was."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.quality import compare
from ..quantization.study import Study
from . import probes
from .modules import linear_layers, obstacle_of, quantized_layer, replaced
from .samples import Batch, judged, task_of


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    """Gradients are on whatever the caller's mode, since sensitivities need them."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class TorchStudy(Study):
    """It holds each layer both wide and quantized, so let it go once the plan is made."""

    def __init__(self, model: Module, batches: Sequence[Batch], serves_a_budget: bool) -> None:
        super().__init__()
        self._model, self._batches, self._judged = model, batches, judged(batches, model)
        # A quarter of the data ranks the layers well enough for a report.
        self._ranking = self._judged if serves_a_budget else self._judged[: math.ceil(len(self._judged) / 4)]
        self._wide = {name: layer for name, layer in linear_layers(model).items() if not obstacle_of(layer)}
        self._quantized: dict[str, Module] = {}

    def can_measure(self, spec: LayerSpec) -> bool:
        return spec.name in self._wide

    def largest_inputs(self, specs: Sequence[LayerSpec]) -> list[float | None]:
        with _evaluating(self._model):
            layers = {spec.name: self._wide[spec.name] for spec in specs}
            found = probes.largest_inputs(self._model, layers, self._batches)
        return [found.get(spec.name) for spec in specs]

    def sensitivities(self, layers: Sequence[LayerPlan]) -> dict[str, float]:
        with _evaluating(self._model):
            quantized = self._quantize(layers)
            wide = {name: self._wide[name] for name in quantized}
            return probes.sensitivities(self._model, wide, quantized, self._ranking)

    def _measure_quality(self, layers: Sequence[LayerPlan]) -> dict[str, float]:
        original = functools.partial(probes.outputs_of, self._model)
        with _evaluating(self._model):
            swaps = {self._wide[name]: layer for name, layer in self._quantize(layers).items()}

            def quantized(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
                with replaced(self._model, swaps):
                    return original(batch)

            with torch.no_grad():
                return compare(original, quantized, self._judged, task_of(self._model), torch)

    def _quantize(self, layers: Sequence[LayerPlan]) -> dict[str, Module]:
        for layer in layers:
            if (name := layer.spec.name) not in self._quantized:
                self._quantized[name] = quantized_layer(self._wide[name], layer)[0]
        return {layer.spec.name: self._quantized[layer.spec.name] for layer in layers}
