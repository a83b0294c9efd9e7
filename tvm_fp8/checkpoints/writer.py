"""Writes a compressed-tensors checkpoint, tensor by tensor."""

import codecs
import json
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.report import Layer
from ..quantization.scheme import Scheme
from ..quantization.siblings import group_of
from ..quantization.stacks import GATE_UP, matrix_rows, quantize_stack
from ..quantization.tables import listed
from ..quantization.weights import quantize_weight
from ..runtime.quantize import tensor_scale_of
from ..runtime.quantized import QuantizedTensor
from ..support.files import check_folder, folder_written_atomically
from .config import compressed_tensors_config
from .experts import StackKeys
from .hub import CONFIG, INDEX, TEXTS, Checkpoint, read_json
from .names import FileNames
from .side_files import side_files

_VERSION = 1
_MOST_SHARD_BYTES, _SHARDS_AT_LEAST = 2 * 10**9, 4  # a shard is held in memory until it is written


def check_destination(folder: Path) -> None:
    """It may hold an earlier output of ours and nothing else, since it is replaced as a whole."""
    check_folder(folder)
    metadata = read_json(folder / INDEX).get("metadata", {}) if (folder / INDEX).is_file() else {}
    ours = metadata.get("tvm_fp8", {}).get("files", [])
    places = (str(path.relative_to(folder)) for path in sorted(folder.rglob("*")))
    if others := [place for place in places if place not in ours]:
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


def why_unwritable(name: str, stack: StackKeys | None, scheme: Scheme) -> str:
    """Why compressed-tensors cannot hold a stack of experts, if so."""
    if stack is None:
        return "its files have no place for the scales of experts"
    for rows, width in (each.block for each in (scheme.weights, scheme.activations) if each):
        if rows == 1 and width and stack.shape[2] % width:
            return f"compressed-tensors needs K to be a multiple of a group of {width}"
    if not stack.is_split and scheme.weights.packed:
        return "its files have no place for packed experts"
    height = scheme.weights.block[0] or 1
    if not stack.is_split and matrix_rows(name, stack.shape[1]) % height and name.endswith(GATE_UP):
        return "in its files, a block would span the gate and the up projection"
    return ""


def warn_of_other_readers(stacks: Sequence[tuple[StackKeys, Scheme]]) -> None:
    """transformers applies the scales of experts only to separate matrices, and only by row or tensor."""
    if any(not stack.is_split or scheme.weights.block[1] for stack, scheme in stacks):
        warnings.warn(
            "transformers' own from_pretrained does not read these FP8 experts correctly: open the "
            "checkpoint with load_checkpoint, or leave them wide with exclude='*.experts.*'",
            stacklevel=1,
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


def _write_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    for place, path in side_files(checkpoint):
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes()  # transformers refuses a byte-order mark
        (folder / place).write_bytes(content.removeprefix(codecs.BOM_UTF8 if path.suffix in TEXTS else b""))


def _write_index(folder: Path, shards: _Shards) -> None:
    files = sorted([INDEX, *(str(path.relative_to(folder)) for path in folder.rglob("*"))])
    metadata = {"total_size": shards.total_bytes, "tvm_fp8": {"version": _VERSION, "files": files}}
    (folder / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": shards.places}, indent=2))


def layer_tensors(prefix: str, weight: QuantizedTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
    """A stack that the files hold whole has an axis for its experts in its scales too."""
    encoding, tensors = weight._encoding, {"weight_packed" if weight.packed else "weight": weight.data}
    scale = weight.scale.view(
        torch.float8_e4m3fn if encoding.has_tensor_scale else getattr(torch, encoding.scale_dtype)
    )
    tensors["weight_scale"] = scale[..., 0] if encoding.scaling == "tensor" else scale
    if encoding.has_tensor_scale:
        tensors["weight_global_scale"] = 1 / weight.tensor_scale.flatten()
    if input_scale is not None:
        tensors["input_scale"] = input_scale.flatten()
    return {f"{prefix}.{name}": each.detach() for name, each in tensors.items()}


def stack_tensors(
    name: str, keys: StackKeys, scheme: Scheme, stack: QuantizedTensor, input_scale: Tensor | None
) -> dict[str, Tensor]:
    """Each tensor needs memory of its own in a file, so the small ones are copies."""
    tensors: dict[str, Tensor] = {}
    for nth, (key, data, scale) in enumerate(keys.parts(name, stack, scheme.weights)):
        second = None if stack.tensor_scale is None else stack.tensor_scale[nth * keys.rows]
        weight = QuantizedTensor._unchecked(scheme.weights, data, scale.clone(), second)
        tensors |= layer_tensors(
            key.removesuffix(".weight"), weight, None if input_scale is None else input_scale.clone()
        )
    return tensors


def _write_stack(checkpoint: Checkpoint, keys: StackKeys, plan: LayerPlan, shards: _Shards) -> Layer:
    assert plan.scheme
    input_scale = None if plan.input_scale is None else torch.tensor(plan.input_scale)
    before, after, squared_errors = 0, 0, []
    for expert in keys.of_each_expert():
        stack, error = quantize_stack(plan.spec.name, wide := expert.read(checkpoint), plan.scheme.weights)
        shards.add(tensors := stack_tensors(plan.spec.name, expert, plan.scheme, stack, input_scale))
        before, after = before + wide.nbytes, after + sum(each.nbytes for each in tensors.values())
        squared_errors.append(error**2)
    return plan.report_line(before, after, math.sqrt(statistics.fmean(squared_errors)))


def _shared_tensor_scales(checkpoint: Checkpoint, layers: Mapping[str, LayerPlan]) -> dict[str, Tensor]:
    """One second scale for each group of siblings, since a server multiplies by them all at once."""
    scales: dict[str, Tensor] = {}
    for key, layer in layers.items():
        if layer.scheme and layer.scheme.weights.has_tensor_scale:
            own, group = (
                tensor_scale_of(checkpoint.read(key), layer.scheme.weights),
                group_of(layer.spec.name),
            )
            scales[group] = torch.maximum(scales.get(group, own), own)
    return scales


def _quantized(
    key: str, matrix: Tensor, plan: LayerPlan, tensor_scale: Tensor | None
) -> tuple[dict[str, Tensor], Layer]:
    assert plan.scheme
    weight, error = quantize_weight(plan.spec.name, matrix, plan.scheme.weights, tensor_scale)
    input_scale = None if plan.input_scale is None else torch.tensor(plan.input_scale)
    tensors = layer_tensors(key.removesuffix(".weight"), weight, input_scale)
    return tensors, plan.report_line(matrix.nbytes, weight._nbytes, error)


def write_quantized(
    checkpoint: Checkpoint, folder: Path, plan: Sequence[LayerPlan], names: FileNames
) -> tuple[Layer, ...]:
    """Gives the report's lines."""
    schemes = {each.spec.name: each.scheme for each in plan if each.scheme}
    stacks = {name: keys for name, keys in names.of_stacks.items() if name in schemes}
    chosen = {
        key: layer
        for layer in plan
        if (name := layer.spec.name) in schemes
        for key in (stacks[name].keys if name in stacks else [names.of_layers[name]])
    }
    warn_of_other_readers([(keys, schemes[name]) for name, keys in stacks.items()])
    config = compressed_tensors_config(
        schemes, names, checkpoint.dtype, bool(checkpoint.file("modules.json"))
    )
    shared = _shared_tensor_scales(
        checkpoint, {key: x for key, x in chosen.items() if x.spec.name not in stacks}
    )
    lines = {layer.spec: layer.report_line() for layer in plan}
    elements = sum(math.prod(each.shape) for each in checkpoint.entries.values() if "F" in each.dtype)
    with folder_written_atomically(folder) as draft:
        _write_side_files(checkpoint, draft)
        (draft / CONFIG).write_text(json.dumps(checkpoint.config | {"quantization_config": config}, indent=2))
        shards = _Shards(draft, min(_MOST_SHARD_BYTES, elements // _SHARDS_AT_LEAST))
        for key in checkpoint.entries:
            if (layer := chosen.get(key)) is None:
                shards.add({key: checkpoint.read(key)})
            elif (stack := stacks.get(layer.spec.name)) is None:
                tensors, lines[layer.spec] = _quantized(
                    key, checkpoint.read(key), layer, shared.get(group_of(layer.spec.name))
                )
                shards.add(tensors)
            elif key == stack.keys[0]:
                lines[layer.spec] = _write_stack(checkpoint, stack, layer, shards)
        shards.flush()
        _write_index(draft, shards)
    return tuple(lines.values())
