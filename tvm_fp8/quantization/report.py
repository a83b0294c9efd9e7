"""What quantization did to each matmul of a model, and to its output."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console, Group

from ..support.plots import check_plot_path, new_figure, save_figure
from .tables import full_table, summary

_PLOTTED_LAYERS = 40


@dataclass(frozen=True)
class Layer:
    name: str
    quantized: bool
    note: str  # what was done, or why not
    shape: tuple[int, int] | None = None  # (N, K) of the weight
    bytes_before: int = 0
    bytes_after: int = 0  # with the scales
    error: float | None = None  # |w - dequantized| / |w|, in the Frobenius norm
    sensitivity: float | None = None  # an estimate of the error, as a budget counts it, that it alone costs


@dataclass(frozen=True)
class Report:
    layers: tuple[Layer, ...]
    quality: Mapping[str, float] = field(default_factory=dict, hash=False)  # empty without data to judge by
    attention: Mapping[str, str] = field(default_factory=dict, hash=False)  # what each became, or why not
    dtype: str | None = None  # of a compiled model's activations on a GPU
    dtype_reason: str = ""
    other_weights: Mapping[str, int] = field(
        default_factory=dict, hash=False
    )  # the bytes of those in no layer

    @property
    def bytes_saved(self) -> int:
        return sum(layer.bytes_before - layer.bytes_after for layer in self.layers)

    def _has_sensitivities(self) -> bool:
        return any(layer.sensitivity is not None for layer in self.layers)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def plot(self, path: str | os.PathLike) -> None:
        """Plots the most sensitive layers, or without sensitivities those whose weights changed most."""
        check_plot_path(Path(path), name="plot")
        measure = "sensitivity" if self._has_sensitivities() else "error"
        measured = (layer for layer in self.layers if getattr(layer, measure) is not None)
        layers = sorted(measured, key=lambda layer: getattr(layer, measure))[-_PLOTTED_LAYERS:]
        figure = new_figure(9, 1.5 + 0.2 * len(layers))
        axes = figure.subplots()
        for is_quantized, label in ((True, "Quantized"), (False, "Left alone")):
            places = [place for place, layer in enumerate(layers) if layer.quantized == is_quantized]
            if places:
                axes.barh(places, [getattr(layers[place], measure) for place in places], label=label)
                axes.legend(loc="lower right")
        axes.set_yticks(range(len(layers)), [each.name for each in layers], fontsize=8, parse_math=False)
        axes.set_xlabel("Sensitivity" if measure == "sensitivity" else "Relative error of the weight")
        save_figure(figure, Path(path))

    def __rich__(self) -> Group:
        return summary(self)

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """f"{report}" fits on a screen, and f"{report:full}" has a line for each layer and each output."""
        if spec not in ("", "full"):
            raise ValueError(f"a report's only format is 'full', not {spec!r}")
        console = Console(width=160, color_system=None)
        with console.capture() as capture:
            console.print(full_table(self) if spec else summary(self))
        return "\n".join(line.rstrip() for line in capture.get().splitlines())
