"""Writes a compressed-tensors checkpoint, tensor by tensor."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.report import Layer
from ..quantization.scheme import Scheme
from ..quantization.tables import listed
from ..quantization.weights import quantize_weight
from ..support.files import check_folder, folder_written_atomically, read_utf8
from .hub import CONFIG, INDEX, TEXTS, Checkpoint, read_json
from .layouts import compressed_tensors_config

_VERSION = 1
_COPIED = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "LICENSE"
_MOST_SHARD_BYTES, _SHARDS_AT_LEAST = 2 * 10**9, 4  # a shard is held in memory until it is written


def check_destination(folder: Path) -> None:
    """It may hold an earlier output of ours and nothing else, since it is replaced as a whole."""
    check_folder(folder)
    metadata = read_json(folder / INDEX).get("metadata", {}) if (folder / INDEX).is_file() else {}
    ours = metadata.get("tvm_fp8", {}).get("files", [])
    if others := [path.name for path in sorted(folder.glob("*")) if path.name not in ours]:
        raise FileExistsError(
            f"{folder} holds other files, such as {others[0]}: choose a new or empty folder"
        )


def check_writable(specs: Sequence[LayerSpec], keys: Mapping[str, str], scheme: Scheme) -> None:
    """Refuses what compressed-tensors would not read back."""
    if odd := [spec.name for spec in specs if spec.name not in keys or spec.is_shared]:
        raise ValueError(
            f"compressed-tensors holds only a torch.nn.Linear with a weight of its own, "
            f"unlike {listed(odd)}: exclude them, or use quantize_ or compile_model"
        )
    for encoding in filter(None, (scheme.weights, scheme.activations)):
        rows, width = encoding.block
        odd = [spec.name for spec in specs if rows == 1 and width and spec.shape and spec.shape[1] % width]
        if odd:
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


def _layer_tensors(key: str, matrix: Tensor, plan: LayerPlan) -> tuple[dict[str, Tensor], Layer]:
    assert plan.scheme
    encoding = plan.scheme.weights
    weight, error = quantize_weight(plan.spec.name, matrix, encoding)
    scale = weight.scale.view(getattr(torch, encoding.scale_dtype))
    tensors = {key: weight.data, f"{key}_scale": scale[0] if encoding.scaling == "tensor" else scale}
    if plan.input_scale is not None:
        tensors[f"{key.removesuffix('weight')}input_scale"] = torch.tensor([plan.input_scale])
    return tensors, plan.report_line(matrix.nbytes, weight.data.nbytes + scale.nbytes, error)


def write_quantized(
    checkpoint: Checkpoint, folder: Path, scheme: Scheme, plan: Sequence[LayerPlan], keys: Mapping[str, str]
) -> tuple[Layer, ...]:
    """Gives the report's lines. `keys` has the key of each layer's weight, by the layer's name."""
    chosen = {keys[layer.spec.name]: layer for layer in plan if layer.scheme}
    ignored = [layer.spec.name for layer in plan if not layer.scheme]
    lines = {layer.spec: layer.report_line() for layer in plan}
    elements = sum(math.prod(each.shape) for each in checkpoint.entries.values() if "F" in each.dtype)
    with folder_written_atomically(folder) as draft:
        shards = _Shards(draft, min(_MOST_SHARD_BYTES, elements // _SHARDS_AT_LEAST))
        for key in checkpoint.entries:
            if layer := chosen.get(key):
                tensors, lines[layer.spec] = _layer_tensors(key, checkpoint.read(key), layer)
            else:
                tensors = {key: checkpoint.read(key)}
            shards.add(tensors)
        shards.flush()
        _write_texts(checkpoint, draft, compressed_tensors_config(scheme, ignored), shards)
    return tuple(lines.values())
