"""`tvm-fp8 compile`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ..frontends.compile_model import compile_with_source, step
from ..frontends.saved import check_destination
from ..programs import explain
from .output import AsJson, TargetName, schedule_table, show, show_json
from .recipe import ActivationScaling, Excluded, FormatName, WeightScaling, recipe_of


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text: save it as UTF-8 ({error.reason} at byte {error.start})"
        ) from error
    if len(text.split()) < 2 and len(text.strip()) < 8:
        raise ValueError(f"{path} holds too little text to compare the models on")
    return text


def _sentences(figures: dict[str, float]) -> list[str]:
    if "perplexity_fp8" in figures:
        quality = (
            "Perplexity on {tokens} tokens: {perplexity_original:.2f} originally, {perplexity_fp8:.2f} "
            "in FP8 ({perplexity_change:+.2%}). The top token is the same {top1_agreement:.1%} of the time."
        )
    else:
        quality = (
            "Cosine to the original's embeddings of {passages} passages: "
            "{cosine_mean:.4f} on average, {cosine_min:.4f} at worst."
        )
    speed = (
        "One pass over {timed_tokens} tokens: {milliseconds_fp8:.1f} ms, "
        "against {milliseconds_torch_cpu:.1f} ms for torch on the CPU."
    )
    return [quality.format(**figures), speed.format(**figures)]


def compile_command(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to save the model in.")],
    target: TargetName = None,
    format: FormatName = "e4m3",
    weights: WeightScaling = "row",
    activations: ActivationScaling = "row",
    exclude: Excluded = None,
    text: Annotated[
        Path | None, typer.Option(help="UTF-8 text to compare on, with a passage on each line.")
    ] = None,
    as_json: AsJson = False,
    records: Annotated[Path | None, typer.Option(help="The work folder of `tvm-fp8 tune`.")] = None,
) -> None:
    """Quantize and compile a model, save it, and compare it with the original on real text."""
    recipe = recipe_of(format, weights, activations, exclude)
    passages = None if text is None else _read_text(text)
    check_destination(output)

    compiled, source = compile_with_source(
        model, recipe, target, examples=None, progress=True, records=records
    )
    with step("Saving"):
        compiled.save(output)
    figures = None
    if source.tokenizer is not None:
        from ..frontends.compare import compare, default_text  # these import torch

        with step("Comparing with the original"):
            figures = compare(compiled, source, passages or default_text())

    if as_json:
        layers = [dataclasses.asdict(layer) for layer in compiled.report.layers]
        schedules = [dataclasses.asdict(choice) for choice in explain(compiled)]
        show_json({"output": str(output), "layers": layers, "schedules": schedules, "comparison": figures})
        return
    show("", compiled.report, "", schedule_table(explain(compiled)), "")
    show(
        *(_sentences(figures) if figures else ["The model has no tokenizer, so it was not compared on text."])
    )
    size = sum(path.stat().st_size for path in output.iterdir() if path.is_file())
    show(f"Saved {decimal(size)} in {output}. Open it with tvm_fp8.load_model.")
