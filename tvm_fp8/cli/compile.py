"""`tvm-fp8 compile`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ..model.compile import compile_with_source
from ..model.importing import Data, is_onnx
from ..model.saved import check_destination
from ..programs import explain
from ..quantization.precision import check_dtype
from ..quantization.tables import full_table
from ..support.extras import require_extra
from ..support.plots import check_plot_path
from ..support.progress import step
from . import recipe as options
from .output import AsJson, TargetName, schedule_table, show, show_json

_SPEED = (
    "One pass over {timed_tokens} tokens: {milliseconds_fp8:.1f} ms, "
    "against {milliseconds_torch_cpu:.1f} ms for torch on the CPU."
)


def _data(model: str, text: Path | None, calibration: Path | None, budget: float | None) -> Data:
    if is_onnx(model):
        if text or calibration:
            raise ValueError("an ONNX model has no tokenizer: calibrate it on tensors, with compile_model")
        return Data(budget=budget)
    require_extra("compiling a model", "torch", "torch", "transformers")
    from ..torch.samples import default_text, read_text

    return Data(
        None, calibration and read_text(calibration), budget, read_text(text) if text else default_text()
    )


def compile_command(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder, or an ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to save the model in.")],
    target: TargetName = None,
    recipe: options.RecipeName = None,
    format: options.FormatName = None,
    weights: options.WeightScaling = None,
    activations: options.ActivationScaling = None,
    exclude: options.Excluded = None,
    head: options.WithHead = False,
    calibration: options.Calibration = None,
    budget: options.Budget = None,
    plot: options.ReportPlot = None,
    text: Annotated[
        Path | None, typer.Option(help="UTF-8 text to compare on, with a passage on each line.")
    ] = None,
    as_json: AsJson = False,
    records: Annotated[Path | None, typer.Option(help="The work folder of `tvm-fp8 tune`.")] = None,
    revision: options.Revision = None,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not run the imported model beside the original first.")
    ] = False,
    full_report: options.FullReport = False,
    attention: options.WithAttention = False,
    dtype: Annotated[
        str | None, typer.Option(help="The activations on a GPU: bfloat16, float16 or float32.")
    ] = None,
) -> None:
    """Quantize and compile a model, save it, and compare it with the original on real text."""
    chosen = options.recipe_of(recipe, format, weights, activations, exclude, head, attention)
    dtype = check_dtype(dtype)
    if plot:
        check_plot_path(plot, coming=output)
    check_destination(output)

    data = _data(model, text, calibration, budget)._replace(
        revision=revision, check=not no_check, dtype=dtype
    )
    compiled, source = compile_with_source(model, chosen, target, data, progress=True, records=records)
    with step("Saving"):
        compiled.save(output)
    figures = None
    if source and compiled.report.quality:
        from ..model.compare import speed_of  # which imports torch

        with step("Timing"):
            figures = {**compiled.report.quality, **speed_of(compiled, source)}
    if plot:
        compiled.report.plot(plot)

    if as_json:
        layers = [dataclasses.asdict(layer) for layer in compiled.report.layers]
        schedules = [dataclasses.asdict(choice) for choice in explain(compiled)]
        more = {"attention": compiled.report.attention, "dtype": compiled.report.dtype}
        show_json(
            {"output": str(output), "layers": layers, "schedules": schedules, "comparison": figures} | more
        )
        return
    if full_report:
        show("", schedule_table(explain(compiled)), "", full_table(compiled.report))
    else:
        show("", compiled.report)
    if figures:
        show(_SPEED.format(**figures))
    elif compiled._runs_here:
        show("The model takes no text or has no tokenizer, so its quality was not measured.")
    else:
        show("This machine lacks that GPU: the CUDA compiler has checked the model, but it has not run.")
    size = sum(path.stat().st_size for path in output.iterdir() if path.is_file())
    show(f"Saved {decimal(size)} in {output}. Open it with tvm_fp8.load_model.")
