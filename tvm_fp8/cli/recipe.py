"""The options that make a recipe."""

import re
from typing import Annotated

import typer

from ..relax.recipe import Recipe
from ..scaling import Scaling, check_scaling

FormatName = Annotated[str, typer.Option(help="e4m3, or another that `tvm-fp8 formats` lists.")]
WeightScaling = Annotated[str, typer.Option(help="Their scaling: row, tensor, mx or a block, as in 128x128.")]
ActivationScaling = Annotated[str, typer.Option(help="Their scaling, or none for weight-only.")]
Excluded = Annotated[
    list[str] | None, typer.Option(help="A pattern of layer names to leave alone. Repeatable.")
]


def _scaling(text: str) -> Scaling:
    block = re.fullmatch(r"(\d+)[x,](\d+)", text)
    return check_scaling((int(block[1]), int(block[2])) if block else text)


def recipe_of(format: str, weights: str, activations: str, exclude: list[str] | None) -> Recipe:
    scaling = None if activations == "none" else _scaling(activations)
    return Recipe(format=format, weights=_scaling(weights), activations=scaling, exclude=exclude or ())
