"""Finds the linear layers of a torch model, and says which a recipe leaves alone."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..ops.linear import FLOAT_DTYPES
from ..quantization.recipe import Recipe, Scheme, why_excluded
from ..quantization.weights import quantize_weight
from .layer import Linear

HEAD_IS_LEFT_ALONE = "the output head is left alone"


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


def left_alone(model: Module, recipe: Recipe) -> dict[str, str]:
    """With the reason."""
    embeddings, heads = embedding_tables(model), heads_of(model)

    def why_not(name: str, layer: Module) -> str:
        if isinstance(layer, Linear):
            return "the weight is quantized already"
        if reason := why_excluded(recipe, name):
            return reason
        if not recipe.head and name in heads:
            return HEAD_IS_LEFT_ALONE
        if not recipe.head and layer.weight.data_ptr() in embeddings:
            return "an embedding shares the weight"
        if type(layer) not in (torch.nn.Linear, Conv1D):
            return f"a {type(layer).__name__} may compute something else"
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return "it has hooks, which a new layer would lose"
        if str(layer.weight.dtype).removeprefix("torch.") not in FLOAT_DTYPES:
            return f"only {', '.join(FLOAT_DTYPES)} are quantized"
        return ""

    return {name: why for name, layer in linear_layers(model).items() if (why := why_not(name, layer))}


def quantized_layer(name: str, layer: Module, recipe: Recipe, scale: float | None) -> tuple[Linear, float]:
    """With the relative error of its weight. `scale` is that of its input, if the recipe is static."""
    scheme = Scheme.of(recipe)
    weight, error = quantize_weight(name, matrix_of(layer), scheme.weights)
    return Linear(scheme, weight, layer.bias, scale, layer.weight, isinstance(layer, Conv1D)), error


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
