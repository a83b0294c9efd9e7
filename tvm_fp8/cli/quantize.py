"""`tvm-fp8 quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from ..quantization.tables import full_table
from ..support.plots import check_plot_path
from ..support.progress import step
from . import recipe as options
from .output import AsJson, show


def quantize(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the checkpoint.")],
    recipe: options.RecipeName = None,
    weights: options.WeightScaling = None,
    activations: options.ActivationScaling = None,
    exclude: options.Excluded = None,
    head: options.WithHead = False,
    calibration: options.Calibration = None,
    budget: options.Budget = None,
    plot: options.ReportPlot = None,
    as_json: AsJson = False,
    revision: options.Revision = None,
    target: Annotated[
        str | None, typer.Option(help="Where calibration runs: llvm, cuda, or a GPU such as cuda:1.")
    ] = None,
    full_report: options.FullReport = False,
) -> None:
    """Write a model as an FP8 checkpoint, in the layout of compressed-tensors."""
    chosen = options.recipe_of(recipe, None, weights, activations, exclude, head)
    if plot:
        check_plot_path(plot)
    from ..torch import quantize_checkpoint
    from ..torch.samples import read_text

    text = calibration and read_text(calibration)
    with step("Quantizing"):
        report = quantize_checkpoint(
            model, output, chosen, calibration=text, budget=budget, revision=revision, target=target
        )
    if plot:
        report.plot(plot)
    if as_json:
        print(report.to_json())
    else:
        show(full_table(report) if full_report else report)
        show(f"Saved in {output}. Open it with tvm_fp8.torch.load_checkpoint, or with transformers.")
