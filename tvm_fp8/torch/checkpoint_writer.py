"""Writes a compressed-tensors checkpoint, tensor by tensor."""

import json
import os
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from ..checkpoints.hub import CONFIG, INDEX, TEXTS, Checkpoint, read_json
from ..checkpoints.layouts import Layout, compressed_tensors_config
from ..quantization.recipe import Recipe, Scheme, check_recipe, listed
from ..quantization.report import Report
from ..quantization.weights import quantize_weight
from ..support.files import check_folder, folder_written_atomically, read_utf8
from .checkpoint_reader import layers_by_key, open_model
from .modules import embedding_tables, linear_layers
from .samples import batches_of
from .study import Plan, check_budget, plan_layers
from .swap import layers_to_quantize, report_line

_VERSION = 1
_COPIED = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "LICENSE"
_MOST_SHARD_BYTES, _SHARDS_AT_LEAST = 2 * 10**9, 4  # a shard is held in memory until it is written


def _check_destination(folder: Path) -> None:
    """It may hold an earlier output of ours and nothing else, since it is replaced as a whole."""
    check_folder(folder)
    metadata = read_json(folder / INDEX).get("metadata", {}) if (folder / INDEX).is_file() else {}
    ours = metadata.get("tvm_fp8", {}).get("files", [])
    if others := [path.name for path in sorted(folder.glob("*")) if path.name not in ours]:
        raise FileExistsError(
            f"{folder} holds other files, such as {others[0]}: choose a new or empty folder"
        )


def _check_writable(layers: dict[str, Module], keys: dict[str, str], model: Module, scheme: Scheme) -> None:
    """Refuses what compressed-tensors would not read back."""
    embedded = embedding_tables(model)
    if odd := [
        name for name, layer in layers.items() if name not in keys or layer.weight.data_ptr() in embedded
    ]:
        raise ValueError(
            f"compressed-tensors holds only a torch.nn.Linear with a weight of its own, "
            f"unlike {listed(odd)}: exclude them, or use quantize_ or compile_model"
        )
    for encoding in filter(None, (scheme.weights, scheme.activations)):
        rows, width = encoding.block
        if (
            rows == 1
            and width
            and (odd := [name for name, each in layers.items() if each.in_features % width])
        ):
            raise ValueError(
                f"compressed-tensors needs K to be a multiple of a group of {width}, unlike that of "
                f"{listed(odd)}: exclude them, or choose another scaling"
            )


class _Shards:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit, self._held = folder, limit, dict[str, Tensor]()
        self.places, self.total_bytes = dict[str, str](), 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """A layer's tensors stay together."""
        self._held |= tensors
        if sum(each.nbytes for each in self._held.values()) >= self._limit:
            self.flush()

    def flush(self) -> None:
        if self._held:
            path = self._folder / f"model-{len(set(self.places.values())) + 1:05}.safetensors"
            try:
                save_file(self._held, path, {"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"cannot write {path.name}: {error}") from error
            path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner
            self.places |= dict.fromkeys(self._held, path.name)
            self.total_bytes += sum(each.nbytes for each in self._held.values())
            self._held = {}


def _write_texts(checkpoint: Checkpoint, folder: Path, quantization: dict[str, Any], shards: _Shards) -> None:
    (folder / CONFIG).write_text(
        json.dumps(checkpoint.config | {"quantization_config": quantization}, indent=2)
    )
    for name in (*TEXTS, *_COPIED):
        if path := checkpoint.file(name):
            (folder / name).write_bytes(read_utf8(path).encode() if name in TEXTS else path.read_bytes())
    ours = {"version": _VERSION, "files": sorted([INDEX, *(path.name for path in folder.iterdir())])}
    index = {"metadata": {"total_size": shards.total_bytes, "tvm_fp8": ours}, "weight_map": shards.places}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _plan(checkpoint: Checkpoint, empty: Module, recipe: Recipe, calibration: Any, budget: Any) -> Plan:
    if calibration is None:
        return plan_layers(empty, recipe, None, budget)
    model = open_model(checkpoint)
    if torch.cuda.is_available() and 2 * model.get_memory_footprint() < torch.cuda.mem_get_info()[0]:
        model.cuda()
    elif 4 * model.get_memory_footprint() < psutil.virtual_memory().available:
        model.float()  # which most CPUs multiply many times faster than 16 bits
    return plan_layers(model, recipe, batches_of(calibration, model, checkpoint.tokenizer()), budget)


def quantize_checkpoint(
    name: str | os.PathLike,
    folder: str | os.PathLike,
    recipe: Recipe | str | None = None,
    *,
    calibration: Any = None,
    budget: float | None = None,
) -> Report:
    """Writes a Hugging Face model, by name or folder, as a compressed-tensors checkpoint.

    `calibration` and `budget` are those of `quantize_`. Only with them is the whole model loaded.
    """
    recipe, destination = check_recipe(recipe), Path(folder)
    scheme = Scheme.of(recipe)
    compressed_tensors_config(scheme, ())
    check_budget(budget, has_data=calibration is not None)
    _check_destination(destination)
    checkpoint = Checkpoint(name)
    if Layout(checkpoint).method or any(each.dtype.startswith("F8") for each in checkpoint.entries.values()):
        raise ValueError(f"{checkpoint.name} is quantized already: start from the original")

    stand_ins = {
        key: checkpoint.stand_in(key) for key, each in checkpoint.entries.items() if "F" in each.dtype
    }
    empty = checkpoint.model(
        stand_ins | {key: checkpoint.read(key) for key in checkpoint.entries.keys() - stand_ins}
    )
    layers = linear_layers(empty)
    keys = {layer_name: key for key, (layer_name, _) in layers_by_key(empty, stand_ins).items()}
    _check_writable(layers_to_quantize(empty, recipe), keys, empty, scheme)
    plan = _plan(checkpoint, empty, recipe, calibration, budget)

    lines = {each: report_line(each, layers[each], plan, why) for each, why in plan.left_alone.items()}
    chosen = {keys[each]: each for each in layers if each not in plan.left_alone}
    limit = min(_MOST_SHARD_BYTES, sum(each.numel() for each in stand_ins.values()) // _SHARDS_AT_LEAST)
    with folder_written_atomically(destination) as draft:
        shards = _Shards(draft, limit)
        for key in checkpoint.entries:
            if key not in chosen:
                shards.add({key: checkpoint.read(key)})
                continue
            layer, matrix, prefix = chosen[key], checkpoint.read(key), key.removesuffix("weight")
            weight, error = quantize_weight(layer, matrix, scheme.weights)
            scale = weight.scale.view(getattr(torch, scheme.weights.scale_dtype))
            tensors = {key: weight.data, f"{key}_scale": scale[0] if recipe.weights == "tensor" else scale}
            if recipe.static:
                tensors[f"{prefix}input_scale"] = torch.tensor([plan.input_scales[layer]])
            shards.add(tensors)
            sizes = matrix.nbytes, weight.data.nbytes + scale.nbytes, error
            lines[layer] = report_line(layer, layers[layer], plan, str(recipe), sizes)
        shards.flush()
        _write_texts(checkpoint, draft, compressed_tensors_config(scheme, list(plan.left_alone)), shards)
    return Report(tuple(lines[each] for each in layers), plan.quality)
