"""Finds the linear layers of a torch model, describes them to the planner, and swaps them."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.weights import quantize_weight
from ..schedules.core.tensors import FLOAT_DTYPES
from .layer import Linear


def linear_layers(model: Module) -> dict[str, Module]:
    """A layer that has several names stands under its first."""
    kinds = torch.nn.Linear, Conv1D, Linear
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def is_quantized(model: Module) -> bool:
    return any(isinstance(module, Linear) for module in model.modules())


def matrix_of(layer: Module) -> torch.Tensor:
    """The weight as (N, K)."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def heads_of(model: Module) -> list[str]:
    """What a Hugging Face model adds to its base model."""
    if not isinstance(model, PreTrainedModel):
        return []
    base, last = set(model.base_model.modules()), model.get_output_embeddings()
    return [name for name, layer in linear_layers(model).items() if layer not in base or layer is last]


def embedding_tables(model: Module) -> set[int]:
    """Their addresses, which tell whether a layer shares its weight with one."""
    return {each.weight.data_ptr() for each in model.modules() if isinstance(each, torch.nn.Embedding)} - {0}


def obstacle_of(layer: Module) -> str:
    """Why one of our layers cannot take its place, if so."""
    if isinstance(layer, Linear):
        return "the weight is quantized already"
    if type(layer) not in (torch.nn.Linear, Conv1D):
        return f"a {type(layer).__name__} may compute something else"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which a new layer would lose"
    if str(layer.weight.dtype).removeprefix("torch.") not in FLOAT_DTYPES:
        return f"only {', '.join(FLOAT_DTYPES)} are quantized"
    return ""


def layer_specs(model: Module) -> list[LayerSpec]:
    embeddings, heads, specs = embedding_tables(model), set(heads_of(model)), []
    for name, layer in linear_layers(model).items():
        weight = layer.weight_data if isinstance(layer, Linear) else matrix_of(layer)
        is_shared = weight.data_ptr() in embeddings
        specs.append(LayerSpec(name, tuple(weight.shape), obstacle_of(layer), name in heads, is_shared))
    return specs


def quantized_layer(layer: Module, plan: LayerPlan) -> tuple[Linear, float]:
    """With the relative error of its weight."""
    assert plan.scheme
    weight, error = quantize_weight(plan.spec.name, matrix_of(layer), plan.scheme.weights)
    is_transposed = isinstance(layer, Conv1D)
    return Linear(plan.scheme, weight, layer.bias, plan.input_scale, layer.weight, is_transposed), error


def replace(model: Module, new: Mapping[Module, Module]) -> None:
    """Under every name that each has."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in new:
                parent._modules[name] = new[child].train(child.training)


@contextlib.contextmanager
def replaced(model: Module, new: Mapping[Module, Module]) -> Iterator[None]:
    replace(model, new)
    try:
        yield
    finally:
        replace(model, {ours: theirs for theirs, ours in new.items()})
