"""What the planner may ask of a front end that can run the model on a user's data."""

import abc
from collections.abc import Mapping, Sequence

from .layers import LayerPlan, LayerSpec


class Study(abc.ABC):
    """Every study calibrates. One that can also run the model with some layers quantized serves a budget."""

    def __init__(self) -> None:
        self._qualities: dict[frozenset[str], Mapping[str, float]] = {}

    @abc.abstractmethod
    def can_measure(self, spec: LayerSpec) -> bool:
        """The other methods are asked only about such layers."""

    @abc.abstractmethod
    def largest_inputs(self, specs: Sequence[LayerSpec]) -> Sequence[float | None]:
        """The largest magnitude in each one's input, or None if the data never reaches it."""

    def sensitivities(self, layers: Sequence[LayerPlan]) -> Mapping[str, float]:
        """By name, the error that each alone would cost. Those that the data never reaches are left out."""
        return {}

    def quality(self, layers: Sequence[LayerPlan]) -> Mapping[str, float]:
        """The quality of the model with these layers as they are planned, and all others wide."""
        quantized = [layer for layer in layers if layer.scheme]
        key = frozenset(layer.spec.name for layer in quantized)
        if key not in self._qualities:
            self._qualities[key] = self._measure_quality(quantized)
        return self._qualities[key]

    def _measure_quality(self, layers: Sequence[LayerPlan]) -> Mapping[str, float]:
        return {}
