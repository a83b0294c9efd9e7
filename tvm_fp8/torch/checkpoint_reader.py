"""Opens a Hugging Face model, with our layers for those that its checkpoint holds in FP8."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..checkpoints.experts import StackKeys, split_stacks
from ..checkpoints.hub import BLOCKS, Checkpoint, MissingWeights, stand_in
from ..checkpoints.layouts import Layout
from ..checkpoints.names import FileNames, is_plain_linear
from ..checkpoints.reader import fp8_weights, read_layer, read_stack
from ..quantization.weights import Prequantized
from ..runtime.linear import dtype_name
from ..schedules.core.tensors import FLOAT_DTYPES
from .experts import stacks_of
from .layer import Quantized
from .modules import embedding_tables, wide_stacks
from .quantizer import StoredLayers
from .stack import Stack


def _empty_around(
    checkpoint: Checkpoint, joined: Mapping[str, StackKeys], without: Collection[str]
) -> tuple[Module, FileNames]:
    parts = {key.removesuffix(".weight") for stack in joined.values() for key in stack.keys}
    entries = {
        key: entry
        for key, entry in checkpoint.entries.items()
        if key not in without and (key.rpartition(".")[0] not in parts or key.endswith(".bias"))
    }
    shapes = {key: entry.shape for key, entry in entries.items() if "F" in entry.dtype}
    shapes |= {key: stack.shape for key, stack in joined.items() if stack.keys[0] not in without}
    stand_ins = {key: stand_in(shape, torch.bfloat16) for key, shape in shapes.items()}
    integers = {key: checkpoint.read(key) for key in entries.keys() - stand_ins}
    model = checkpoint.model(stand_ins | integers, dtype=torch.bfloat16)
    return model, FileNames.on_loading(model, stand_ins, joined)


def _split_stacks(checkpoint: Checkpoint) -> dict[str, StackKeys]:
    return split_stacks((key, entry.shape) for key, entry in checkpoint.entries.items())


def empty_model(checkpoint: Checkpoint, without: Collection[str] = ()) -> tuple[Module, FileNames]:
    """Its weights take no memory. They are bfloat16, since transformers would widen some float16 ones.

    transformers would need memory to join the experts of a layer, so it gets each stack as a whole.
    """
    if joined := _split_stacks(checkpoint):
        with contextlib.suppress(MissingWeights):  # as in a model with a module for each expert
            return _empty_around(checkpoint, joined, without)
    return _empty_around(checkpoint, {}, without)


def _names(checkpoint: Checkpoint, quantized: list[str]) -> tuple[dict[str, str], dict[str, StackKeys]]:
    """The FP8 layers by their keys, and the stacks that our kernels take by their names.

    A tensor that transformers drops, such as DeepSeek's `mtp`, is in neither.
    """
    model, files = empty_model(checkpoint)
    layers, embedded = {name: model.get_submodule(name) for name in files.of_layers}, embedding_tables(model)
    names = {
        files.of_layers[name]: name
        for name, layer in layers.items()
        if is_plain_linear(layer) and layer.weight.data_ptr() not in embedded
    }
    stacks = {name: files.of_stacks[name] for name in wide_stacks(model) if name in files.of_stacks}
    known = {*names, *(key for stack in stacks.values() for key in stack.keys)}
    if strays := [key for key in quantized if key not in known]:
        try:
            if used := [key for key in strays if key in files.of_layers.values()]:
                raise MissingWeights(used[0])
            empty_model(checkpoint, without=set(strays))
        except MissingWeights:
            where = f"{strays[0]} in {checkpoint.entries[strays[0]].path}"
            raise ValueError(
                f"{where} is FP8, which is read only for a torch.nn.Linear of its own, or for plain experts"
            ) from None
    return {key: names[key] for key in quantized if key in names}, stacks


def map_model(
    checkpoint: Checkpoint, reads_experts: bool = True, **placement: Any
) -> tuple[Any, dict[int, Callable[[], Tensor]]]:
    """The model's tensors are maps of the files, and take no memory until they are read.

    Also gives, by its id, what maps a tensor anew. One that transformers has converted is not among those.
    Without `reads_experts`, a stack that has to be joined is on the meta device, and is read only that way.
    `placement` holds further arguments of `from_pretrained`.
    """
    layout = Layout(checkpoint)
    quantized = fp8_weights(checkpoint, layout)
    joined = {stack: key for key, stack in _split_stacks(checkpoint).items()}
    transposed = [key for key in quantized if checkpoint.entries[key].key.endswith(BLOCKS)]
    usual = [key for key in quantized if key not in transposed]
    names, stacks = _names(checkpoint, usual) if usual or (joined and not reads_experts) else ({}, {})
    prefixes = {key.removesuffix(".weight") for key in quantized}
    mapped = {
        key: checkpoint.read(key)
        for key in checkpoint.entries
        if key.rpartition(".")[0] not in prefixes or key.endswith(".bias")
    }
    tensors, layers, unread = dict(mapped), dict[str, Prequantized](), dict[str, StackKeys]()
    for key, name in names.items():
        layers[name] = read_layer(checkpoint, layout, key, name)
        tensors[key] = stand_in(checkpoint.entries[key].shape, checkpoint.dtype)
        mapped[key] = layers[name].weight.data
    for name, stack in stacks.items():
        is_fp8 = any(key.removesuffix(".weight") in prefixes for key in stack.keys)
        if is_fp8:
            layers[name] = read_stack(checkpoint, layout, stack, name)
        if not reads_experts and (is_fp8 or stack.is_split):
            unread[name] = stack
            if is_fp8:
                layers[name].weight._data = torch.empty_like(layers[name].weight.data)
        if is_fp8 or name in unread:
            tensors = {key: tensors[key] for key in tensors.keys() - stack.keys}
            tensors[joined.get(stack, stack.keys[0])] = stand_in(stack.shape, checkpoint.dtype)
    for key in transposed:
        name, (experts, n, k) = key.removesuffix(".weight"), checkpoint.entries[key].shape
        layers[name] = read_stack(checkpoint, layout, StackKeys((key,), (experts, n, k), False), name)
        tensors[name] = stand_in((experts, k, n), checkpoint.dtype)
    model = checkpoint.model(
        tensors, quantization_config=StoredLayers(layers) if layers else None, **placement
    )
    if strays := [key for key in transposed if key.removesuffix(".weight") not in stacks_of(model)]:
        raise ValueError(f"{checkpoint.entries[strays[0]].key} belongs to none of the model's experts")
    if not joined.keys().isdisjoint(stacks.values()):
        model._weight_conversions = None  # or else it would save as a whole what it got as a whole
    keys = {_place(tensor): key for key, tensor in mapped.items()}
    remappers: dict[int, Callable[[], Tensor]] = {
        id(tensor): functools.partial(checkpoint.read, keys[_place(tensor)])
        for tensor in itertools.chain(model.parameters(), model.buffers())
        if _place(tensor) in keys
    }
    for name, stack in unread.items():
        remappers[id(_emptied(model, name))] = functools.partial(stack.read, checkpoint)
    return model, remappers


def _emptied(model: Module, name: str) -> Tensor:
    """Moves a stack's values to the meta device, so that nothing can take its stand-in for them."""
    owner, own = stacks_of(model)[name]
    if isinstance(stack := getattr(owner, own), Stack):
        stack.weight_data = stack.weight_data.to("meta")
        return stack.weight_data
    setattr(owner, own, torch.nn.Parameter(stack.to("meta")))
    return getattr(owner, own)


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
