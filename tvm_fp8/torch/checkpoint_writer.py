"""Quantizes a Hugging Face model into a new checkpoint, one tensor at a time."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn import Module
from tvm.target import Target

from ..checkpoints.config import config_group
from ..checkpoints.hub import Checkpoint
from ..checkpoints.layouts import Layout
from ..checkpoints.writer import check_destination, check_writable, why_unwritable, write_quantized
from ..lowering.targets import TargetLike, gpu_index, is_cuda, runnable_target
from ..quantization.budget import check_budget
from ..quantization.recipe import Recipe, check_recipe, scheme_of
from ..quantization.report import Report
from ..quantization.siblings import group_of
from .checkpoint_reader import empty_model, open_model
from .experts import stacks_of
from .modules import layer_specs, layers_to_quantize, other_weights
from .samples import Batch, batches_of
from .swap import plan_and_quality


def _model_and_batches(
    checkpoint: Checkpoint, empty: Module, data: Any, target: Target | None
) -> tuple[Module, list[Batch] | None]:
    """Without data, the plan needs only the shapes, which the model with no weights has."""
    if data is None:
        return empty, None
    model = open_model(checkpoint)
    if target is not None and is_cuda(target):
        model.cuda(gpu_index(target))
    elif (
        target is None
        and torch.cuda.is_available()
        and 2 * model.get_memory_footprint() < torch.cuda.mem_get_info()[0]
    ):
        model.cuda()
    elif 4 * model.get_memory_footprint() < psutil.virtual_memory().available:
        model.float()  # which most CPUs multiply many times faster than 16 bits
    return model, batches_of(data, model, checkpoint.tokenizer())


def quantize_checkpoint(
    name: str | os.PathLike,
    folder: str | os.PathLike,
    recipe: Recipe | str | None = None,
    *,
    calibration: Any = None,
    budget: float | None = None,
    revision: str | None = None,
    target: TargetLike = None,
) -> Report:
    """Writes a Hugging Face model, by name or folder, as a compressed-tensors checkpoint.

    `calibration` and `budget` are those of `quantize_`. Only with them is the whole model loaded, and
    `target` says where it then runs: by default on the GPU if it fits there twice.
    """
    recipe, destination = check_recipe(recipe), Path(folder).expanduser()
    scheme = scheme_of(recipe)
    config_group(scheme)
    check_budget(budget, has_data=calibration is not None)
    check_destination(destination)
    resolved = None if target is None else runnable_target(target)
    checkpoint = Checkpoint(name, revision)
    if Layout(checkpoint).method or any(
        each.dtype.startswith(("F8", "F4")) for each in checkpoint.entries.values()
    ):
        raise ValueError(f"{checkpoint.name} is quantized already: start from the original")

    empty, names = empty_model(checkpoint)
    specs, stacks = layer_specs(empty), stacks_of(empty)
    reasons = {group_of(x): why for x in stacks if (why := why_unwritable(x, names.of_stacks.get(x), scheme))}
    specs = [dataclasses.replace(x, obstacle=x.obstacle or reasons.get(group_of(x.name), "")) for x in specs]
    layers = [spec for spec in layers_to_quantize(recipe, specs) if spec.name not in stacks]
    check_writable(layers, names.of_layers, scheme)
    model, batches = _model_and_batches(checkpoint, empty, calibration, resolved)
    plan, quality = plan_and_quality(model, specs, recipe, batches, budget)
    del model  # the weights are read again, one at a time
    others = other_weights(empty.to("meta", checkpoint.dtype))
    return Report(write_quantized(checkpoint, destination, plan, names), quality, other_weights=others)
