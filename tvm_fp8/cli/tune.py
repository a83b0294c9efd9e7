"""`tvm-fp8 tune`."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from ..model import saved
from ..model.importing import Data, import_program
from ..ops import Linear
from ..quantization.recipe import Recipe, scheme_of
from ..schedules.core.selection import describe_range
from ..schedules.core.tensors import FLOAT_DTYPES, MAX_EXTENT
from ..schedules.core.variant import Range
from ..schedules.gemm.problem import Accumulate
from ..support.plots import check_plot_path, new_figure, save_figure
from ..tuning.tasks import Wanted, check_rows, kernels_in, tasks_for
from ..tuning.tune import checked_target, run_tasks
from . import recipe as options
from .output import AsJson, TargetName, show, show_json, table

if TYPE_CHECKING:
    from ..tuning.tuner import Result

_MOST_LABELS = 12


def layer_of(shape: str, recipe: Recipe, dtype: str, accumulate: str) -> Wanted:
    parts = re.fullmatch(r"(any|\d+),(\d+),(\d+)", shape.replace(" ", ""))
    if parts is None or not all(each == "any" or 0 < int(each) <= MAX_EXTENT for each in parts.groups()):
        raise ValueError(
            f"--shape takes M,N,K up to {MAX_EXTENT}, as in 16,4096,4096 or any,4096,4096, not {shape!r}"
        )
    for flag, given, known in (
        ("--dtype", dtype, FLOAT_DTYPES),
        ("--accumulate", accumulate, get_args(Accumulate)),
    ):
        if given not in known:
            raise ValueError(f"{flag} must be one of {', '.join(known)}, not {given!r}")
    n, k = int(parts[2]), int(parts[3])
    scheme = scheme_of(recipe, k)
    op = Linear(n, k, scheme.activations or dtype, scheme.weights, None, dtype, accumulate)  # type: ignore[arg-type]
    return op, [None if parts[1] == "any" else int(parts[1])]


def _rows(texts: Sequence[str]) -> list[Range]:
    if bad := [text for text in texts if not re.fullmatch(r"\d+(-\d+)?", text)]:
        raise ValueError(f"--rows takes an M or a range, as in 16 or 17-64, not {bad[0]!r}")
    return check_rows([(int(text.split("-")[0]), int(text.split("-")[-1])) for text in texts])


def _draw(results: Sequence["Result"], path: Path) -> None:
    figure = new_figure(9, 5.5)
    axes = figure.subplots()
    for result in results:
        best = list(itertools.accumulate((time or math.inf for time in result.trials.values()), min))
        speeds = [result.default_microseconds / time for time in best]
        label = f"{result.kernel}, {describe_range(*result.rows)}"
        axes.step(range(1, len(best) + 1), speeds, where="post", label=label)
    axes.set(xlabel="Trials", ylabel="The default's time over the best so far")
    if len(results) <= _MOST_LABELS:
        figure.legend(loc="outside lower center", fontsize="small")
    save_figure(figure, path)


def _show(results: Sequence["Result"], work_dir: Path) -> None:
    rows = [
        (
            each.kernel,
            describe_range(*each.rows),
            f"{len(each.trials)} ({len(each.errors)} failed)" if each.errors else len(each.trials),
            f"{each.default_microseconds:.1f}",
            f"{each.tuned_microseconds:.1f}",
            f"{each.default_microseconds / each.tuned_microseconds:.2f}",
            each.config,
        )
        for each in results
    ]
    show("Microseconds.", table(("Kernel", "For", "Trials", "Before", "After", "Ratio", "Config"), rows))
    show(*(f"{config} failed: {error}" for each in results for config, error in each.errors.items()))
    show(f"To use the records, pass records={str(work_dir)!r}.")


def tune(
    work_dir: Annotated[Path, typer.Option(help="The folder for the records. A second run resumes from it.")],
    model: Annotated[
        str | None, typer.Argument(help="A saved model, or a Hugging Face name or folder.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="M,N,K of a layer; M may be any. Repeatable.")
    ] = None,
    trials: Annotated[int, typer.Option(help="The most trials for each kernel and range of M.")] = 64,
    rows: Annotated[
        list[str] | None, typer.Option(help="Where M is not fixed: an M, or a range as in 17-64. Repeatable.")
    ] = None,
    target: TargetName = None,
    recipe: options.RecipeName = None,
    format: options.FormatName = None,
    weights: options.WeightScaling = None,
    activations: options.ActivationScaling = None,
    exclude: options.Excluded = None,
    head: options.WithHead = False,
    dtype: Annotated[
        str, typer.Option(help="For --shape: the dtype of the output, and of plain activations.")
    ] = "float32",
    accumulate: Annotated[str, typer.Option(help="For --shape: float32 or fast.")] = "float32",
    tracker: Annotated[str | None, typer.Option(help="HOST:PORT/KEY, to measure on RPC servers.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that a trial may run for.")] = 120,
    plot: Annotated[Path | None, typer.Option(help="A .png, .svg or .pdf file for the convergence.")] = None,
    as_json: AsJson = False,
    revision: options.Revision = None,
) -> None:
    """Search for the fastest kernels of a model or of some shapes, with MetaSchedule."""
    if (model is None) == (not shape):
        raise ValueError("give either a model or --shape M,N,K")
    if revision is not None and (model is None or saved.holds_a_model(Path(model))):
        raise ValueError("--revision goes with a name on the Hub")
    resolved, ranges = checked_target(target, trials, tracker, timeout), _rows(rows) if rows else None
    chosen = options.recipe_of(recipe, format, weights, activations, exclude, head)
    if plot:
        check_plot_path(plot, coming=work_dir)
    if model is None:
        wanted = [layer_of(each, chosen or Recipe(), dtype, accumulate) for each in shape or ()]
    elif (dtype, accumulate) != ("float32", "float32"):
        raise ValueError("--dtype and --accumulate go with --shape, not with a model")
    elif not saved.holds_a_model(Path(model)):
        program = import_program(model, chosen, Data(revision=revision, check=False), progress=True).program
        wanted = kernels_in(program.for_target(resolved)[0], resolved, None)
    elif chosen not in (None, Recipe()):
        raise ValueError(f"{model} is already quantized, and keeps its recipe")
    else:
        wanted = kernels_in(saved.load(Path(model)).for_target(resolved)[0], resolved, None)

    tasks = tasks_for(wanted, resolved, ranges)
    try:
        results = run_tasks(tasks, resolved, work_dir, trials, tracker, timeout, progress=True)
    except KeyboardInterrupt:
        typer.echo(f"Stopped. The finished trials are in {work_dir}: run again to resume.", err=True)
        raise typer.Exit(130) from None
    if as_json:
        show_json([dataclasses.asdict(result) for result in results])
    else:
        _show(results, work_dir)
    if plot:
        _draw(results, plot)
