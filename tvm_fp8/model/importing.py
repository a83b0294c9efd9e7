"""Makes a quantized `Program` of a torch or ONNX model. Those libraries are imported only when needed."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tvm
from tvm.runtime import Device
from tvm.target import Target

from ..importers.imported import Imported
from ..lowering.targets import device_of
from ..quantization.plan import check_data, check_patterns, make_plan
from ..quantization.precision import WIDE_RANGE, Precision, choose_precision
from ..quantization.quality import Task
from ..quantization.recipe import Recipe, attention_encoding
from ..quantization.report import Report
from ..relax.attention import fuse_attention
from ..relax.calibration import JUDGED_BATCHES, as_batches
from ..relax.quantize import ModuleLayers
from ..support.extras import require_extra
from ..support.progress import step
from .check import check_import
from .model import Model
from .program import Program, split_weights
from .quality import inputs_in, quality_of

if TYPE_CHECKING:
    from ..importers.torch.original import Source


class Data(NamedTuple):
    """What a user gives besides the model and the recipe."""

    examples: Any = None
    calibration: Any = None
    budget: float | None = None
    # The text that quality is measured on. It stands in for `calibration`, except for static scales.
    text: str | None = None
    revision: str | None = None
    check: bool = True
    target: Target | None = None  # where a graph runs for calibration, and where the weights go
    dtype: str | None = None
    cache_tokens: int | None = None

    @property
    def device(self) -> Device:
        return tvm.cpu() if self.target is None else device_of(self.target)


class Quantized(NamedTuple):
    program: Program
    judge: Callable[[Model], dict[str, float]]  # checks the compiled model, and gives its quality
    source: "Source | None" = None  # none for ONNX


def is_onnx(model: Any) -> bool:
    is_path = isinstance(model, str | os.PathLike)
    return os.fspath(model).lower().endswith(".onnx") if is_path else type(model).__name__ == "ModelProto"


def import_program(model: Any, recipe: Recipe | None, data: Data, progress: bool) -> Quantized:
    if data.revision is not None and (is_onnx(model) or not isinstance(model, str | os.PathLike)):
        raise ValueError("a revision goes with a name on the Hub, not with an ONNX model or a torch module")
    return (_from_onnx if is_onnx(model) else _from_torch)(model, recipe, data, progress)


def _check(imported: Imported, data: Data, progress: bool) -> None:
    if data.check:
        with step("Checking the import", progress):
            check_import(imported)


def _layers(imported: Imported, recipe: Recipe, ignores_padding: bool) -> tuple[ModuleLayers, dict[str, str]]:
    """The model's layers, and what each attention became."""
    module, notes = fuse_attention(
        imported.module, imported.naming, attention_encoding(recipe), ignores_padding
    )
    return ModuleLayers(module, imported.naming), notes


def _program(imported: Imported, report: Report, attention: dict[str, str], precision: Precision) -> Program:
    report = dataclasses.replace(
        report, attention=attention, dtype=precision.dtype, dtype_reason=precision.reason
    )
    graph, weights = split_weights(imported.module)
    return Program(graph, weights, imported.signature, report, imported.tokenizer, decoder=imported.decoder)


def _from_onnx(model: Any, recipe: Recipe | None, data: Data, progress: bool) -> Quantized:
    require_extra("compiling an ONNX model", "onnx", "onnx")
    if data.budget is not None or data.examples is not None:
        raise ValueError("an ONNX model takes neither a budget nor example_inputs")
    with step("Importing", progress):
        from ..importers.onnx.files import load_onnx
        from ..importers.onnx.importer import import_onnx

        imported = import_onnx(load_onnx(model))
    if imported.naming.given is not None and recipe:
        raise ValueError("the model is quantized already, and takes no recipe")
    recipe, batches = recipe or Recipe(), _onnx_batches(imported, data.calibration)
    layers, attention = _layers(imported, recipe, ignores_padding=False)
    check_patterns(recipe, layers.specs)
    check_data(recipe, layers.specs, bool(batches), None)
    _check(imported, data, progress)
    with step("Quantizing", progress):
        study = layers.study([tuple(each.values()) for each in batches], data.target) if batches else None
        plan = make_plan(recipe, layers.specs, study)
        module, report = layers.quantized(plan, data.device)
        precision = choose_precision(data.dtype, plan, None, lambda: WIDE_RANGE)
        program = _program(dataclasses.replace(imported, module=module), report, attention, precision)
    assert imported.original
    return Quantized(
        program, functools.partial(quality_of, imported.original, batches[:JUDGED_BATCHES], Task())
    )


def _onnx_batches(imported: Imported, calibration: Any) -> list[dict[str, np.ndarray]]:
    if calibration is None:
        return []
    signature = imported.signature
    batches = as_batches(calibration, [each.name for each in signature.inputs])
    return [inputs_in(signature.by_name((), batch), signature) for batch in batches]


def _from_torch(model: Any, recipe: Recipe | None, data: Data, progress: bool) -> Quantized:
    require_extra("compiling a model", "torch", "torch", "transformers")
    with step("Loading the model", progress):
        from transformers import PreTrainedModel

        from ..importers.torch.export import import_torch
        from ..importers.torch.original import MainOutput, example_inputs
        from ..importers.torch.sources import open_source
        from ..torch.modules import is_quantized, layer_specs
        from ..torch.precision import precision_of
        from ..torch.samples import batches_of
        from ..torch.study import TorchStudy
        from .compare import judge

        source = open_source(model, data.examples, data.revision)
        original = MainOutput(source)
    has_fp8 = is_quantized(source.module)
    if has_fp8 and (recipe or data.budget):
        raise ValueError("the model is quantized already, and takes no recipe or budget")
    recipe = recipe or Recipe()
    # On most CPUs, torch's 16-bit matmuls are many times slower than its float32 ones.
    studied = source.module if any(each.is_cuda for each in source.module.parameters()) else original.inner
    given, text = (
        None if each is None else batches_of(each, studied, source.tokenizer)
        for each in (
            data.calibration,
            data.text if source.tokenizer and "input_ids" in source.examples else None,
        )
    )
    batches = given or (None if recipe.static else text)
    check_data(recipe, layer_specs(original.hollow), bool(batches), data.budget)
    with step("Tracing", progress):
        imported = import_torch(source, original)
    layers, attention = _layers(imported, recipe, ignores_padding=isinstance(source.module, PreTrainedModel))
    check_patterns(recipe, layers.specs)
    _check(imported, data, progress)
    with step("Measuring the layers", progress and bool(batches)):
        study = TorchStudy(studied, batches, data.budget is not None, by_weight=True) if batches else None
        plan = make_plan(recipe, layers.specs, study, data.budget)
        del study
    example = functools.partial(original.forward, *example_inputs(source))
    precision = choose_precision(
        data.dtype, plan, data.budget, lambda: precision_of(source.module, original.inner, example)
    )
    with step("Quantizing", progress):
        module, report = layers.quantized(plan, data.device)
        program = _program(dataclasses.replace(imported, module=module), report, attention, precision)
    assert imported.original
    return Quantized(
        program, functools.partial(judge, imported.original, source, text or given or []), source
    )
