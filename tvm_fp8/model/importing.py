"""Makes a quantized `Program` of a torch or ONNX model. Those libraries are imported only when needed."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..quantization.recipe import Recipe
from ..support.extras import require_extra
from ..support.progress import step
from .model import Model
from .program import Program

if TYPE_CHECKING:
    from ..importers.torch.export import Source


class Data(NamedTuple):
    """What a user gives besides the model and the recipe."""

    examples: Any = None
    calibration: Any = None
    budget: float | None = None
    # To judge by, if the model has a tokenizer. It stands in for `calibration`, except for static scales.
    text: str | None = None


class Imported(NamedTuple):
    program: Program
    judge: Callable[[Model], dict[str, float]]  # checks the compiled model, and gives its quality
    source: "Source | None" = None  # none for ONNX


def is_onnx(model: Any) -> bool:
    is_path = isinstance(model, str | os.PathLike)
    return os.fspath(model).lower().endswith(".onnx") if is_path else type(model).__name__ == "ModelProto"


def import_program(model: Any, recipe: Recipe | None, data: Data, progress: bool) -> Imported:
    if is_onnx(model):
        require_extra("compiling an ONNX model", "onnx", "onnx")
        if data.budget is not None or data.examples is not None:
            raise ValueError("an ONNX model takes neither a budget nor example_inputs")
        with step("Importing and quantizing", progress):
            from ..importers.onnx.importer import import_onnx

            return Imported(*import_onnx(model, recipe, data.calibration))

    require_extra("compiling a model", "torch", "torch", "transformers")
    with step("Loading the model", progress):
        from ..importers.torch.export import MainOutput, import_quantized
        from ..importers.torch.sources import open_source
        from ..torch.modules import is_quantized
        from ..torch.samples import batches_of
        from ..torch.study import check_budget, plan_layers
        from .compare import judge

        source = open_source(model, data.examples)
        original = MainOutput(source)
    has_fp8 = is_quantized(source.module)
    if has_fp8 and (recipe or data.budget):
        raise ValueError("the model is quantized already, and takes no recipe or budget")
    recipe, plan = recipe or Recipe(), None
    # On most CPUs, torch's 16-bit matmuls are many times slower than its float32 ones.
    studied = source.module if any(each.is_cuda for each in source.module.parameters()) else original.inner
    given, text = (
        None if each is None else batches_of(each, studied, source.tokenizer)
        for each in (data.calibration, data.text if source.tokenizer else None)
    )
    batches = given or (None if recipe.static else text)
    check_budget(data.budget, has_data=bool(batches) or recipe.static)
    if (batches or recipe.static) and not has_fp8:
        with step("Measuring the layers", progress):
            plan = plan_layers(studied, recipe, batches, data.budget, measures_quality=False)
    with step("Tracing and quantizing", progress):
        program = import_quantized(source, original, recipe, plan)
    return Imported(program, functools.partial(judge, original, source, text or given), source)
