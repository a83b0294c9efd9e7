"""The options that choose a model's revision and make a recipe."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ..numerics.scaling import Scaling, check_scaling
from ..quantization.recipe import NAMED, Recipe

Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model on the Hub.")]
RecipeName = Annotated[str | None, typer.Option(help=f"One of {', '.join(NAMED)}. The default is rowwise.")]
FormatName = Annotated[str | None, typer.Option(help="e4m3, or another that `tvm-fp8 formats` lists.")]
WeightScaling = Annotated[
    str | None, typer.Option(help="Scale weights by row, tensor, mx, mx-up, nvfp4 or a block, as in 128x128.")
]
ActivationScaling = Annotated[
    str | None, typer.Option(help="The same for activations, or none for weight-only.")
]
Excluded = Annotated[
    list[str] | None, typer.Option(help="A pattern of layer names to leave alone. Repeatable.")
]
WithHead = Annotated[bool, typer.Option("--head", help="Quantize the output head too.")]
WithAttention = Annotated[bool, typer.Option("--attention", help="Quantize queries, keys and values too.")]
Calibration = Annotated[Path | None, typer.Option(help="UTF-8 text, for static scales and sensitivities.")]
Budget = Annotated[
    float | None, typer.Option(help="The most error of any output, such as its KL divergence.")
]
FullReport = Annotated[bool, typer.Option("--full-report", help="List every layer, with none grouped.")]
ReportPlot = Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file for the layers' ranking.")]


def _scaling(text: str) -> Scaling:
    block = re.fullmatch(r"(\d+)[x,](\d+)", text)
    return check_scaling((int(block[1]), int(block[2])) if block else text)


def recipe_of(
    name: str | None,
    format: str | None,
    weights: str | None,
    activations: str | None,
    exclude: list[str] | None,
    head: bool,
    attention: bool = False,
) -> Recipe | None:
    """The other options change the named one. None if no option was given."""
    if name is not None and name not in NAMED:
        raise ValueError(f"--recipe must be one of {', '.join(NAMED)}, not {name!r}")
    given = {
        "format": format,
        "weights": weights and _scaling(weights),
        "exclude": exclude or None,
        "head": head or None,
        "attention": attention or None,
    }
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if activations is not None:
        changes["activations"] = None if activations == "none" else _scaling(activations)
    return dataclasses.replace(NAMED[name or "rowwise"], **changes) if name or changes else None
