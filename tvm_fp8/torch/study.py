"""Measures a torch model on a user's data, for the planner. The model is left as it was."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.quality import compare
from ..quantization.study import Study
from . import probes
from .experts import stacks_as_layers, stacks_of
from .modules import linear_layers, obstacle_of, quantized_layer, replaced, wide_stacks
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

    def __init__(
        self, model: Module, batches: Sequence[Batch], serves_a_budget: bool, by_weight: bool = False
    ) -> None:
        """With `by_weight`, as in a traced graph, a name stands for all the layers that share its weight."""
        super().__init__()
        self._model, self._batches, self._judged = model, batches, judged(batches, model)
        # A quarter of the data ranks the layers well enough for a report.
        self._ranking = self._judged if serves_a_budget else self._judged[: math.ceil(len(self._judged) / 4)]
        self._wide = {name: layer for name, layer in linear_layers(model).items() if not obstacle_of(layer)}
        stacks, places = wide_stacks(model), stacks_of(model)
        self._wide, self._stacks = self._wide | stacks, {places[name]: each for name, each in stacks.items()}
        self._quantized: dict[str, Module] = {}
        # Only a compiled model quantizes these, so they are calibrated and not measured.
        self._inputs = self._wide | {
            x: each for x, each in model.named_modules() if type(each) in probes.CONVOLUTIONS
        }
        tied = collections.defaultdict(list)
        for name, layer in self._inputs.items():
            tied[id(layer.weight) if by_weight else name].append(name)
        self._meant = {name: names for names in tied.values() for name in names}

    def can_measure(self, spec: LayerSpec) -> bool:
        return spec.name in self._inputs

    def largest_inputs(self, specs: Sequence[LayerSpec]) -> list[float | None]:
        with _evaluating(self._model), stacks_as_layers(self._stacks):
            layers = {name: self._inputs[name] for spec in specs for name in self._meant[spec.name]}
            found = probes.largest_inputs(self._model, layers, self._batches)
        seen = ([found[name] for name in self._meant[spec.name] if name in found] for spec in specs)
        return [float(np.max(values)) if values else None for values in seen]

    def sensitivities(self, layers: Sequence[LayerPlan]) -> dict[str, float]:
        with _evaluating(self._model), stacks_as_layers(self._stacks):
            if not (quantized := self._quantize([x for x in layers if x.spec.name in self._wide])):
                return {}
            wide = {name: self._wide[name] for name in quantized}
            found = probes.sensitivities(self._model, wide, quantized, self._ranking)
        totals = {name: sum(found.get(each, 0) for each in self._meant[name]) for name in found}
        return {each: total for name, total in totals.items() for each in self._meant[name]}

    def _measure_quality(self, layers: Sequence[LayerPlan]) -> dict[str, float]:
        original = functools.partial(probes.outputs_of, self._model)
        with _evaluating(self._model):
            swaps = {self._wide[name]: layer for name, layer in self._quantize(layers).items()}

            def quantized(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
                with stacks_as_layers(self._stacks), replaced(self._model, swaps):
                    return original(batch)

            with torch.no_grad():
                return compare(original, quantized, self._judged, task_of(self._model), torch)

    def _quantize(self, layers: Sequence[LayerPlan]) -> dict[str, Module]:
        plans = {name: layer for layer in layers for name in self._meant[layer.spec.name]}
        for name in plans.keys() - self._quantized:
            self._quantized[name] = quantized_layer(self._wide[name], plans[name])[0]
        return {name: self._quantized[name] for name in plans}
