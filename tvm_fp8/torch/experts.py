"""Finds transformers' modules of experts, and gives them our stacks through its interface for experts."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.integrations.moe import ExpertsInterface

from ..quantization.stacks import DOWN, GATE_UP, MATRICES
from ..schedules.core.groups import MOST_GROUPS
from .expert_calls import Routing
from .stack import Stack, WideStack, route, whole_layer, wide_product

_IMPLEMENTATION = "tvm_fp8"
_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
}
_UNUSUAL = {
    "is_transposed": "its experts are stored transposed",
    "has_bias": "its experts have biases",
    "has_post_expert_norm": "its experts have norms of their own",
    "_is_expert_parallel": "its experts are spread over several ranks",
}


def expert_modules(model: Module) -> dict[str, Module]:
    """The modules that take their forward pass from transformers' interface for experts, which marks them."""
    return {name: each for name, each in model.named_modules() if "is_concatenated" in vars(each)}


def stacks_of(model: Module) -> dict[str, tuple[Module, str]]:
    """By its name in the model: the module that has each stack, and its name there."""
    return {
        f"{name}.{own}".lstrip("."): (module, own)
        for name, module in expert_modules(model).items()
        for own in ("up_proj", *MATRICES)
        if hasattr(module, own)
    }


def layout_obstacle(module: Module) -> str:
    """Why our kernels cannot compute these experts, if so."""
    for flag, reason in _UNUSUAL.items():
        if getattr(module, flag, False):
            return reason
    if not (module.has_gate and module.is_concatenated):
        return "its experts have no gate, or one whose rows alternate with the others"
    stacks = [getattr(module, own, None) for own in MATRICES]
    if not all(isinstance(each, Stack | WideStack | Parameter) and len(each.shape) == 3 for each in stacks):
        return "its experts' weights are not plain parameters"
    if not (module.down_proj.shape.numel() and module.down_proj.shape[0] <= MOST_GROUPS):
        return f"it is empty, or has more than {MOST_GROUPS} experts"
    return ""


def routers_of(model: Module) -> set[Module]:
    """The modules beside the experts that give a score for each."""
    counts = {module: getattr(module, own).shape[0] for module, own in stacks_of(model).values()}
    return {
        each
        for parent in model.modules()
        for count in {counts[child] for child in parent.children() if child in counts}
        for name, child in parent.named_children()
        if name in ("gate", "router")
        for each in child.modules()
        if getattr(each, "out_features", None) == count
        or getattr(each._parameters.get("weight"), "shape", [0])[0] == count
    }


def use_implementation(module: Module, name: str) -> None:
    """With a config of its own, the module is not affected when `generate` or a user switches the model's."""
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = name  # the public setter would reach shared sub-configs


def _put(module: Module, own: str, stack: Module | Parameter) -> None:
    delattr(module, own)
    setattr(module, own, stack)


def install(module: Module, own: str, stack: Stack) -> None:
    _put(module, own, stack.train(module.training))
    if module.config._experts_implementation != _IMPLEMENTATION:
        module._shared_config = module.config
        use_implementation(module, _IMPLEMENTATION)
        module.register_load_state_dict_pre_hook(_take_wide_stacks)


def _take_wide_stacks(module: Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """A state from a model whose experts were left wide makes them wide again, and so loses nothing."""
    for own in MATRICES:
        if prefix + own in state and isinstance(stack := getattr(module, own), Stack):
            wide = stack.weight_data.new_empty(stack.shape, dtype=stack._dtype)
            _put(module, own, Parameter(wide.mT.contiguous() if module.is_transposed else wide))
    if not any(isinstance(each, Stack) for each in module.children()):
        module.config = module._shared_config


@contextlib.contextmanager
def stacks_as_layers(layers: Mapping[tuple[Module, str], WideStack]) -> Iterator[None]:
    configs = {module: module.config for module, _ in layers}
    orders = {module: dict(module._parameters) for module in configs}
    try:
        for (module, own), layer in layers.items():
            _put(module, own, layer)
            use_implementation(module, _IMPLEMENTATION)
        yield
    finally:
        for module, own in layers:
            module._modules.pop(own, None)
            module._parameters, module.config = orders[module], configs[module]


def _is_plain(stack: Any) -> bool:
    """accelerate replaces `forward` where it fetches offloaded weights."""
    is_watched = isinstance(stack, Stack) and (stack._forward_hooks or stack._forward_pre_hooks)
    return isinstance(stack, Stack) and not is_watched and "forward" not in vars(stack)


def _forward(module: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, gate_up, down, kind = hidden_states, module.gate_up_proj, module.down_proj, hidden_states.device.type
    if not x.is_meta and torch.is_autocast_enabled(kind):
        x = x.to(torch.get_autocast_dtype(kind))
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
    # It asks the class, since under torch.compile 2.11 a bound method's name equals no text.
    gate = vars(module).get("_apply_gate", type(module)._apply_gate)
    has_usual_gate = getattr(gate, "__name__", "") == "_default_apply_gate"
    activation = _ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__) if has_usual_gate else None
    if activation and not module.has_bias and _is_plain(gate_up) and _is_plain(down) and not needs_gradient:
        return whole_layer(x, top_k_index, top_k_weights, gate_up, down, activation).to(hidden_states.dtype)

    def product(own: str, rows: Tensor) -> Tensor:
        if isinstance(stack := getattr(module, own), Module):
            y = stack(rows, routing)
        else:
            y = wide_product(rows, routing.ends, stack, transposes=not module.is_transposed)
        if not module.has_bias:
            return y
        places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        return y + getattr(module, f"{own}_bias")[torch.bucketize(places, routing.ends[:-1], right=True)]

    routing = Routing(*route(top_k_index, down.shape[0]))
    y = product(DOWN, module._apply_gate(product(GATE_UP, x[routing.tokens])))
    picked = y[routing.places].unflatten(0, top_k_index.shape).float()
    return (picked * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(_IMPLEMENTATION, _forward)
