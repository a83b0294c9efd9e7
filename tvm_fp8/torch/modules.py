"""Finds the linear layers of a torch model, describes them to the planner, and swaps them."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..checkpoints.names import is_plain_linear
from ..numerics.scaling import as_matrix
from ..quantization.layers import LayerPlan, LayerSpec
from ..quantization.plan import by_recipe, check_patterns, chosen_by
from ..quantization.recipe import Recipe
from ..quantization.siblings import group_of
from ..quantization.stacks import quantize_stack
from ..quantization.weights import Prequantized, quantize_weight
from ..schedules.core.tensors import FLOAT_DTYPES
from . import shared_input
from .experts import layout_obstacle, routers_of, stacks_of
from .held import Held
from .layer import Quantized, quantized_like
from .stack import Stack, WideStack


def linear_layers(model: Module) -> dict[str, Module]:
    """A layer that has several names stands under its first."""
    kinds = torch.nn.Linear, Conv1D
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def is_quantized(model: Module) -> bool:
    return any(isinstance(module, Held) for module in model.modules())


def matrix_of(layer: Module) -> torch.Tensor:
    """The weight as (N, K)."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def heads_of(model: Module) -> list[str]:
    """What a Hugging Face model adds to its base model."""
    within = model.modules() if hasattr(model, "peft_config") else [model]
    if (whole := next((each for each in within if isinstance(each, PreTrainedModel)), None)) is None:
        return []
    base, last = set(whole.base_model.modules()), whole.get_output_embeddings()
    base -= set(last.modules()) if isinstance(last, Module) else set()
    return [name for name, layer in linear_layers(model).items() if layer not in base]


def _adapters(model: Module) -> set[Module]:
    """The layers that peft has added."""
    names = ((each, name) for each in model.modules() for name in getattr(each, "adapter_layer_names", ()))
    return {layer for each, name in names if name in each._modules for layer in each._modules[name].modules()}


def embedding_tables(model: Module) -> set[int]:
    """The addresses of the embedding tables, which tell whether a layer shares its weight with one."""
    return {each.weight.data_ptr() for each in model.modules() if isinstance(each, torch.nn.Embedding)} - {0}


def obstacle_of(layer: Module) -> str:
    """Why one of our layers cannot take its place, if so."""
    if isinstance(layer, Quantized):
        return "the weight is quantized already"
    if not is_plain_linear(layer) and type(layer) is not Conv1D:
        return f"a {type(layer).__name__} may compute something else"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which a new layer would lose"
    if str(layer.weight.dtype).removeprefix("torch.") not in FLOAT_DTYPES:
        return f"only {', '.join(FLOAT_DTYPES)} are quantized"
    return ""


def stack_obstacle(name: str, module: Module, own: str) -> str:
    if isinstance(stack := getattr(module, own), Stack):
        return "the weight is quantized already"
    if reason := layout_obstacle(module):
        return reason
    if ".base_layer." in name or "forward" in vars(module):
        return "an adapter or a hook reads the wide weight"
    if str(stack.dtype).removeprefix("torch.") not in FLOAT_DTYPES:
        return f"only {', '.join(FLOAT_DTYPES)} are quantized"
    return ""


def wide_stacks(model: Module) -> dict[str, WideStack]:
    """The stacks that can be quantized, each as a layer that is no part of the model."""
    found = stacks_of(model).items()
    return {name: WideStack(getattr(*place)) for name, place in found if not stack_obstacle(name, *place)}


def other_weights(model: Module) -> dict[str, int]:
    """The bytes of each parameter that is the weight of no layer or stack."""
    layers = (each._parameters.get("weight") for each in linear_layers(model).values())
    listed = {id(each) for each in (*layers, *(getattr(*place) for place in stacks_of(model).values()))}
    return {name: each.nbytes for name, each in model.named_parameters() if id(each) not in listed}


def layer_specs(model: Module) -> list[LayerSpec]:
    """Describes the linear layers, and then the stacks of experts."""
    embeddings, heads, adapters, specs = embedding_tables(model), set(heads_of(model)), _adapters(model), []
    routers = routers_of(model)
    for name, layer in linear_layers(model).items():
        weight = layer.weight_data if isinstance(layer, Quantized) else matrix_of(layer)
        obstacle = "an adapter stays wide" if layer in adapters else obstacle_of(layer)
        is_shared = weight.data_ptr() in embeddings
        shape = tuple(layer._shape if isinstance(layer, Quantized) else weight.shape)
        specs.append(LayerSpec(name, shape, obstacle, name in heads, is_shared, layer in routers))
    for name, place in stacks_of(model).items():
        specs.append(LayerSpec(name, as_matrix(getattr(*place).shape), stack_obstacle(name, *place)))
    return specs


def layers_to_quantize(recipe: Recipe, specs: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Refuses a model in which the recipe would change nothing."""
    if recipe.attention:
        raise ValueError("only compile_model quantizes attention: a torch model keeps its own")
    if specs and specs[0].name == "":
        raise ValueError("a lone layer cannot be swapped in place: put it in a torch.nn.Sequential")
    check_patterns(recipe, specs)
    if not (chosen := chosen_by(recipe, specs)):
        why = "".join(f"; for {spec.name}, {by_recipe(recipe, spec).reason}" for spec in specs[:1])
        raise ValueError(f"the model has no torch.nn.Linear to quantize{why}")
    return chosen


def quantized_layer(layer: Module, plan: LayerPlan) -> tuple[Held, float]:
    """The new layer, and the relative error of its weight."""
    assert plan.scheme
    if isinstance(layer, WideStack):
        weight, error = quantize_stack(plan.spec.name, layer.weight.detach(), plan.scheme.weights)
        return Stack(Prequantized(plan.scheme, weight, plan.input_scale), layer.weight.dtype), error
    weight, error = quantize_weight(plan.spec.name, matrix_of(layer), plan.scheme.weights)
    return quantized_like(layer, Prequantized(plan.scheme, weight, plan.input_scale)), error


def prepare_parents(model: Module) -> None:
    for parent in model.modules():
        if isinstance(parent, torch.nn.TransformerEncoder) and is_quantized(parent):
            parent.use_nested_tensor = False
        elif isinstance(parent, torch.nn.TransformerEncoderLayer) and is_quantized(parent):
            parent.activation_relu_or_gelu = 0  # which turns off a fused path that would not call our layers
        elif type(parent).__module__.startswith("transformers."):
            _share_inputs(parent)


def _share_inputs(parent: Module) -> None:
    """Only transformers' own code is known not to change an input between the layers that read it."""
    groups: dict[str, dict[str, Quantized]] = collections.defaultdict(dict)
    for name, child in parent.named_children():
        layer = getattr(child, "base_layer", child)
        if isinstance(layer, Quantized) and layer._scheme.activations:
            # With one scheme and one K, either all of them make codes or none needs any.
            groups[f"{group_of(name)} {layer._scheme_text} {bool(layer.weight_data.numel())}"][name] = layer
    shared = {group: layers for group, layers in groups.items() if len(layers) > 1}
    if shared and shared_input.begin not in parent._forward_pre_hooks.values():
        parent.register_forward_pre_hook(shared_input.begin)
        parent.register_forward_hook(shared_input.end, always_call=True)
    # Cross-attention gives its layers different inputs.
    is_alike = not getattr(getattr(parent, "config", None), "is_encoder_decoder", False)
    for group, layers in shared.items():
        for name, layer in layers.items():
            leads = is_alike and group_of(name) == name and not layer._is_a_shard
            layer._input_group, layer._name = group, name
            layer._siblings = (name, *(each for each in layers if each != name)) if leads else ()


def replace(model: Module, new: Mapping[Module, Module]) -> None:
    """Replaces modules under every name that each has."""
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
