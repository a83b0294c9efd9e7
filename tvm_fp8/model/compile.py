"""`compile_model`, which imports, quantizes and compiles a model."""

import dataclasses
from typing import TYPE_CHECKING, Any

from ..lowering.targets import TargetLike, describe, resolve_target, why_not_here
from ..quantization.precision import check_dtype
from ..quantization.recipe import Recipe, check_recipe
from ..schedules.core.records import Folder, Records
from ..support.garbage import few_full_collections
from ..support.progress import step
from .importing import Data, import_program
from .model import Model, check_cache_tokens

if TYPE_CHECKING:
    from ..importers.torch.original import Source


def compile_model(
    model: Any,
    recipe: Recipe | str | None = None,
    target: TargetLike = None,
    *,
    example_inputs: Any = None,
    progress: bool = True,
    records: Folder = None,
    calibration: Any = None,
    budget: float | None = None,
    revision: str | None = None,
    check: bool = True,
    dtype: Any = None,
    cache_tokens: int | None = None,
) -> Model:
    """Quantizes and compiles a Hugging Face model, by name or folder, a torch module or an ONNX file.

    Batch and length stay symbolic. A module that is not a Hugging Face text or image model needs
    `example_inputs`: a tensor, or a tuple or dict of them. The module itself is not changed.
    `records` is the `work_dir` of a tuning run. `calibration` and `budget` are those of
    `tvm_fp8.torch.quantize_`. A model that holds FP8 layers keeps them as they are, and takes no recipe.
    `revision` is a branch, tag or commit on the Hub. `check` runs the imported model beside the original
    before it is quantized, and raises an error if they differ. `dtype` is that of the activations on a GPU,
    which is otherwise chosen by the model. `cache_tokens` limits the cache that `generate` keeps.
    """
    data = Data(example_inputs, calibration, budget, revision=revision, check=check, dtype=check_dtype(dtype))
    data = data._replace(cache_tokens=cache_tokens)
    return compile_with_source(model, recipe, target, data, progress, records)[0]


@few_full_collections()
def compile_with_source(
    model: Any, recipe: Recipe | str | None, target: TargetLike, data: Data, progress: bool, records: Folder
) -> tuple[Model, "Source | None"]:
    check_cache_tokens(data.cache_tokens)
    chosen = None if recipe is None else check_recipe(recipe)
    resolved = resolve_target(target)
    tuned = Records.open(records, resolved)
    data = data._replace(target=None if why_not_here(resolved) else resolved)
    program, judge, source = import_program(model, chosen, data, progress)
    with step(f"Compiling for {describe(resolved)}", progress):
        compiled = Model(program, resolved, tuned, data.cache_tokens, progress)
    program = compiled._program  # whose weights are those that it runs on
    if compiled._runs_here:
        with step("Comparing with the original", progress):
            report = dataclasses.replace(program.report, quality=judge(compiled))
        compiled._program = dataclasses.replace(program, report=report)
    return compiled, source
