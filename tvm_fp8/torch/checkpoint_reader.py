"""Opens a Hugging Face model, with our layers for those that its checkpoint holds in FP8."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..checkpoints.hub import Checkpoint
from ..checkpoints.layouts import Layout
from ..checkpoints.reader import fp8_weights, read_layer
from .layer import Linear
from .modules import embedding_tables, linear_layers, replace


def layers_by_key(model: Module, stand_ins: Mapping[str, Tensor]) -> dict[str, tuple[str, Module]]:
    """For each tensor that became the weight of a torch.nn.Linear: that layer's name, and the layer."""
    keys = {tensor.data_ptr(): key for key, tensor in stand_ins.items()}
    return {
        keys[layer.weight.data_ptr()]: (name, layer)
        for name, layer in linear_layers(model).items()
        if type(layer) is torch.nn.Linear and layer.weight.data_ptr() in keys
    }


def map_model(checkpoint: Checkpoint) -> tuple[Any, dict[int, Callable[[], Tensor]]]:
    """The model's tensors are maps of the files, and take no memory until they are read.

    Also gives, by its id, what maps a tensor anew. One that transformers has converted is not among those.
    """
    layout = Layout(checkpoint)
    quantized = fp8_weights(checkpoint, layout)
    stand_ins = {key: checkpoint.stand_in(key) for key in quantized}
    prefixes = {key.removesuffix(".weight") for key in quantized}
    others = {
        key: checkpoint.read(key)
        for key in checkpoint.entries
        if key.rpartition(".")[0] not in prefixes or key.endswith(".bias")
    }
    model = checkpoint.model(others | stand_ins)
    layers = layers_by_key(model, stand_ins)
    embedded = embedding_tables(model)
    if strays := [key for key, each in stand_ins.items() if key not in layers or each.data_ptr() in embedded]:
        path = checkpoint.entries[strays[0]].path
        raise ValueError(f"{strays[0]} in {path} is FP8, which is read only for a torch.nn.Linear of its own")
    new, mapped = {}, dict(others)
    for key, (name, old) in layers.items():
        scheme, weight, input_scale = read_layer(checkpoint, layout, key, name)
        new[old] = Linear(scheme, weight, old.bias, input_scale, old.weight)
        mapped[key] = new[old].weight_data
    replace(model, new)
    keys = {_place(tensor): key for key, tensor in mapped.items()}
    return model, {
        id(tensor): functools.partial(checkpoint.read, keys[_place(tensor)])
        for tensor in itertools.chain(model.parameters(), model.buffers())
        if _place(tensor) in keys
    }


def _place(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def open_model(checkpoint: Checkpoint) -> Any:
    model, remappers = map_model(checkpoint)
    for layer in (each for each in model.modules() if isinstance(each, Linear)):
        layer.weight_data = remappers[id(layer.weight_data)]().clone()  # the file may change later
    return model


def load_checkpoint(
    name: str | os.PathLike, device: str | torch.device = "cpu", *, revision: str | None = None
) -> Any:
    """A transformers model, by name or folder. Its FP8 layers keep their bits, and run on our kernels."""
    return open_model(Checkpoint(name, revision)).to(device)
