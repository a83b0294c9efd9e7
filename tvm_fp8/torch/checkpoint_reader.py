"""Opens a Hugging Face model, with our layers for those that its checkpoint holds in FP8."""

import functools
import itertools
import os
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..checkpoints.hub import Checkpoint, MissingWeights
from ..checkpoints.layouts import Layout
from ..checkpoints.names import FileNames, is_plain_linear
from ..checkpoints.reader import fp8_weights, read_layer
from ..quantization.weights import Prequantized
from ..runtime.linear import dtype_name
from ..schedules.core.tensors import FLOAT_DTYPES
from .layer import Quantized
from .modules import embedding_tables
from .quantizer import StoredLayers


def empty_model(checkpoint: Checkpoint, without: Collection[str] = ()) -> tuple[Module, FileNames]:
    """Its weights take no memory. They are bfloat16, since transformers would widen some float16 ones."""
    entries = {key: entry for key, entry in checkpoint.entries.items() if key not in without}
    stand_ins = {
        key: checkpoint.stand_in(key, torch.bfloat16) for key in entries if "F" in entries[key].dtype
    }
    integers = {key: checkpoint.read(key) for key in entries.keys() - stand_ins}
    model = checkpoint.model(stand_ins | integers, dtype=torch.bfloat16)
    return model, FileNames.on_loading(model, stand_ins)


def _layer_names(checkpoint: Checkpoint, quantized: list[str]) -> dict[str, str]:
    """By their keys. A tensor that transformers drops, such as DeepSeek's `mtp`, has none."""
    model, files = empty_model(checkpoint)
    layers, embedded = {name: model.get_submodule(name) for name in files.of_layers}, embedding_tables(model)
    names = {
        files.of_layers[name]: name
        for name, layer in layers.items()
        if is_plain_linear(layer) and layer.weight.data_ptr() not in embedded
    }
    if strays := [key for key in quantized if key not in names]:
        try:
            if used := [key for key in strays if key in files.of_layers.values()]:
                raise MissingWeights(used[0])
            empty_model(checkpoint, without=strays)
        except MissingWeights:
            where = f"{strays[0]} in {checkpoint.entries[strays[0]].path}"
            raise ValueError(f"{where} is FP8, which is read only for a torch.nn.Linear of its own") from None
    return {key: names[key] for key in quantized if key in names}


def map_model(checkpoint: Checkpoint, **placement: Any) -> tuple[Any, dict[int, Callable[[], Tensor]]]:
    """The model's tensors are maps of the files, and take no memory until they are read.

    Also gives, by its id, what maps a tensor anew. One that transformers has converted is not among those.
    `placement` holds further arguments of `from_pretrained`.
    """
    layout = Layout(checkpoint)
    quantized = fp8_weights(checkpoint, layout)
    prefixes = {key.removesuffix(".weight") for key in quantized}
    mapped = {
        key: checkpoint.read(key)
        for key in checkpoint.entries
        if key.rpartition(".")[0] not in prefixes or key.endswith(".bias")
    }
    tensors, layers = dict(mapped), dict[str, Prequantized]()
    for key, name in _layer_names(checkpoint, quantized).items() if quantized else ():
        layers[name] = read_layer(checkpoint, layout, key, name)
        tensors[key], mapped[key] = checkpoint.stand_in(key), layers[name].weight.data
    model = checkpoint.model(
        tensors, quantization_config=StoredLayers(layers) if layers else None, **placement
    )
    keys = {_place(tensor): key for key, tensor in mapped.items()}
    return model, {
        id(tensor): functools.partial(checkpoint.read, keys[_place(tensor)])
        for tensor in itertools.chain(model.parameters(), model.buffers())
        if _place(tensor) in keys
    }


def _place(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def open_model(checkpoint: Checkpoint, **placement: Any) -> Any:
    model, remappers = map_model(checkpoint, **placement)
    for layer in (each for each in model.modules() if isinstance(each, Quantized)):
        if remap := remappers.get(id(layer.weight_data)):
            layer.weight_data = remap().clone()  # the file may change later
    return model


def load_checkpoint(
    name: str | os.PathLike,
    device: str | torch.device = "cpu",
    *,
    revision: str | None = None,
    dtype: Any = None,
    device_map: Any = None,
    offload_folder: str | os.PathLike | None = None,
    tp_plan: Any = None,
) -> Any:
    """A transformers model, by name or folder. Its FP8 layers keep their bits, and run on our kernels.

    `dtype` is that of the other weights and of the activations. The rest are as in `from_pretrained`.
    """
    if dtype not in (None, "auto") and dtype_name(dtype) not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}, not {dtype!r}")
    placement = {"device_map": device_map, "offload_folder": offload_folder and os.fspath(offload_folder)}
    if tp_plan is not None:
        from transformers.distributed import DistributedConfig

        placement["distributed_config"] = DistributedConfig(tp_plan=tp_plan)
    if (is_placed := device_map is not None or tp_plan is not None) and torch.device(device).type != "cpu":
        raise ValueError("a device_map or a tp_plan places the model, so it takes no device")
    chosen = None if dtype in (None, "auto") else getattr(torch, dtype_name(dtype))
    model = open_model(Checkpoint(name, revision, chosen), **placement)
    return model if is_placed else model.to(device)
