"""A quantized transformers model's tensors and config, in compressed-tensors' layout."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints.config import compressed_tensors_config
from ..checkpoints.names import FileNames
from ..checkpoints.writer import (
    check_writable,
    layer_tensors,
    stack_tensors,
    warn_of_other_readers,
    why_unwritable,
)
from ..quantization.layers import LayerSpec
from ..quantization.siblings import group_of
from .held import STORED, Held
from .layer import Conv1D
from .stack import Stack


def _where_readable(layer: Held) -> contextlib.AbstractContextManager:
    if not layer.weight_data.is_meta:
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(layer, "cpu")


def state_and_config(model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Raises an error if the layout cannot hold the model."""
    state = model.state_dict()
    layers = {
        name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, Held)
    }
    if not layers:
        return state, None
    if shards := [name for name, layer in layers.items() if layer._is_a_shard]:
        raise ValueError(f"{shards[0]} is split over several ranks: save from one process, with no tp_plan")
    for name, layer in layers.items():
        for key in (*STORED, "_extra_state"):
            state.pop(f"{name}.{key}", None)
        values = torch.empty(layer._shape, device="meta")  # whose shape tells what the files make of it
        state[name if isinstance(layer, Stack) else f"{name}.weight"] = values
    names, owners = FileNames.on_saving(model, state), list(layers.values())
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    stacks = {name: layer for name, layer in layers.items() if isinstance(layer, Stack)}
    for name, stack in stacks.items():
        if reason := why_unwritable(name, names.of_stacks.get(name), stack._scheme):
            raise ValueError(f"{name} cannot be saved, since {reason}: exclude it")
    for name, layer in ((name, layer) for name, layer in layers.items() if name not in stacks):
        if layer._encoding.format.bits == 4 and not layer._encoding.packed:
            raise ValueError(f"{name} cannot be saved, since its K is odd and its codes are not packed")
        is_shared = owners.count(layer) > 1 or f"{name}.weight" in (*tied, *tied.values())
        spec = LayerSpec(name, tuple(layer._shape), is_shared=is_shared)
        check_writable([spec], {} if isinstance(layer, Conv1D) else names.of_layers, layer._scheme)
    config = compressed_tensors_config(
        {name: each._scheme for name, each in layers.items()}, names, model.dtype
    )
    warn_of_other_readers([(names.of_stacks[name], stack._scheme) for name, stack in stacks.items()])
    for name, layer in layers.items():
        with _where_readable(layer), torch.no_grad():
            if isinstance(layer, Stack):  # under the keys of the files, which transformers leaves as they are
                del state[name]
                state |= stack_tensors(
                    name, names.of_stacks[name], layer._scheme, layer.quantized(), layer.input_scale
                )
            else:
                del state[f"{name}.weight"]
                state |= layer_tensors(name, layer.quantized(), layer.input_scale)
    _warn_of_unequal_siblings(state)
    return state, config


def _warn_of_unequal_siblings(state: Mapping[str, Tensor]) -> None:
    scales = {
        (group_of(key.rpartition(".")[0]), float(each))
        for key, each in state.items()
        if key.endswith(".weight_global_scale") and ".experts." not in key
    }
    if len(dict(scales)) < len(scales):
        warnings.warn(
            "vLLM needs Q, K and V, and gate and up, to share NVFP4's second scale: for it, write the "
            "checkpoint with quantize_checkpoint",
            stacklevel=1,
        )
