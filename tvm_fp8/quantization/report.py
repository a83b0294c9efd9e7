"""What quantization did to each matmul of a model, and to its output."""

import dataclasses
import json
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console, Group
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from ..support.plots import check_plot_path, new_figure, save_figure

_PLOTTED_LAYERS = 40
_LANGUAGE_MODEL = (
    "Perplexity on {tokens} tokens: {perplexity_original:.2f} originally, {perplexity_fp8:.2f} in FP8 "
    "({perplexity_change:+.2%}). The top token is the same {top1_agreement:.1%} of the time. "
    "KL divergence: {kl_divergence:.3g}."
)
_ENCODER = (
    "Cosine to the original's embeddings of {passages} passages: "
    "{cosine_mean:.4f} on average, {cosine_min:.4f} at worst."
)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def cosine_figures(cosines: Sequence[float]) -> dict[str, float]:
    return {"passages": len(cosines), "cosine_mean": statistics.fmean(cosines), "cosine_min": min(cosines)}


@dataclass(frozen=True)
class Layer:
    name: str
    quantized: bool
    note: str  # what was done, or why not
    shape: tuple[int, int] | None = None  # (N, K) of the weight
    bytes_before: int = 0
    bytes_after: int = 0  # with the scales
    error: float | None = None  # |w - dequantized| / |w|, in the Frobenius norm
    sensitivity: float | None = None  # an estimate of the KL divergence, or 1 - cosine, that it alone costs


@dataclass(frozen=True)
class Report:
    layers: tuple[Layer, ...]
    quality: Mapping[str, float] = field(default_factory=dict, hash=False)  # empty without data to judge by

    @property
    def bytes_saved(self) -> int:
        return sum(layer.bytes_before - layer.bytes_after for layer in self.layers)

    def _ranked(self) -> list[Layer]:
        return sorted(self.layers, key=lambda layer: -(layer.sensitivity or 0))

    def _has_sensitivities(self) -> bool:
        return any(layer.sensitivity is not None for layer in self.layers)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def plot(self, path: str | os.PathLike) -> None:
        """The most sensitive layers, or without sensitivities those whose weights changed most."""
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
        done = [layer for layer in self.layers if layer.quantized]
        titles = ["N x K", "Saved", "Error"] + ["Sensitivity"] * self._has_sensitivities()
        numbers = (Column(title, justify="right", no_wrap=True) for title in titles)
        table = Table(Column("Matmul", overflow="fold"), *numbers, "Done, or why not", box=None)
        table.caption = (
            f"{len(done)} of {len(self.layers)} matmuls quantized, {decimal(self.bytes_saved)} saved"
        )
        for layer in self._ranked():
            cells = [
                " x ".join(map(str, layer.shape or ())),
                decimal(layer.bytes_before - layer.bytes_after) if layer.quantized else "",
                "" if layer.error is None else f"{layer.error:.2%}",
                "" if layer.sensitivity is None else f"{layer.sensitivity:.1e}",
            ]
            table.add_row(Text(layer.name), *cells[: len(titles)], Text(layer.note))
        sentence = _LANGUAGE_MODEL if "kl_divergence" in self.quality else _ENCODER
        return Group(table, *([Text("\n" + sentence.format(**self.quality))] if self.quality else []))

    def __str__(self) -> str:
        console = Console(width=160, color_system=None)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())
