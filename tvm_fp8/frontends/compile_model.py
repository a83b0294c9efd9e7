"""`compile_model`. torch is imported only once it is called."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ..lowering.targets import TargetLike, describe
from ..relax.recipe import Recipe, check_recipe
from ..schedules.records import Folder, Records
from .extras import require_extra
from .model import Model, runnable_target
from .program import Program

if TYPE_CHECKING:
    from .torch_import import MainOutput, Source

# Far beyond what FP8 does to a model's output.
_SUSPICIOUS_ERROR = 0.5


@contextlib.contextmanager
def step(text: str, shown: bool = True) -> Iterator[None]:
    """A spinner on standard error, and then a line with the time taken."""
    console, start = Console(stderr=True, quiet=not shown, markup=False, highlight=False), time.perf_counter()
    with console.status(text):
        yield
    console.print(f"{text}: {time.perf_counter() - start:.1f} s")


def compile_model(
    model: Any,
    recipe: Recipe | None = None,
    target: TargetLike = None,
    *,
    example_inputs: Any = None,
    progress: bool = True,
    records: Folder = None,
) -> Model:
    """Quantizes and compiles a Hugging Face model, by name or folder, or a torch module.

    Batch and length stay symbolic. A module that is not a Hugging Face text model needs
    `example_inputs`: a tensor, or a tuple or dict of them. The module itself is not changed.
    `records` is the `work_dir` of a tuning run.
    """
    return compile_with_source(model, recipe, target, example_inputs, progress, records)[0]


def import_program(
    model: Any, recipe: Recipe, examples: Any, progress: bool
) -> tuple[Program, "Source", "MainOutput"]:
    require_extra("compiling a model", "torch", "torch", "transformers")
    with step("Loading the model", progress):
        from .sources import open_source
        from .torch_import import MainOutput, import_quantized

        source = open_source(model, examples)
        original = MainOutput(source)
    with step("Tracing and quantizing", progress):
        return import_quantized(source, original, recipe), source, original


def compile_with_source(
    model: Any,
    recipe: Recipe | None,
    target: TargetLike,
    examples: Any,
    progress: bool,
    records: Folder = None,
) -> tuple[Model, "Source"]:
    recipe, resolved = check_recipe(recipe), runnable_target(target)
    tuned = Records.open(records, resolved)
    program, source, original = import_program(model, recipe, examples, progress)
    with step(f"Compiling for {describe(resolved)}", progress):
        compiled = Model(program, resolved, tuned)

    import torch

    from .torch_import import example_inputs

    with torch.no_grad():
        expected, got = (run(*example_inputs(source)).double() for run in (original, compiled))
    if got.shape != expected.shape:
        raise RuntimeError(f"TVM imported the model wrongly: its output is {got.shape}, not {expected.shape}")
    if not (got - expected).norm() <= _SUSPICIOUS_ERROR * expected.norm():
        error = float((got - expected).norm() / expected.norm())
        warnings.warn(
            f"on an example, the compiled model is off by {error:.0%} of the original's output", stacklevel=3
        )
    return compiled, source
