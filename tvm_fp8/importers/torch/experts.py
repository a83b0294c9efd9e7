"""Traces transformers' experts as operators of ours, since their own loop depends on the tokens' values."""

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations.moe import ExpertsInterface

from ...torch.experts import expert_modules, layout_obstacle, use_implementation

# They are only ever traced, and so have no kernels in torch.
_NAMESPACE = "tvm_fp8_import"
_OPERATORS = {
    "route": (
        "(Tensor picks, int experts) -> (Tensor, Tensor, Tensor)",
        lambda picks, experts: tuple(
            picks.new_empty(size, dtype=torch.int32) for size in (experts, picks.numel(), picks.numel())
        ),
    ),
    "take_rows": (
        "(Tensor x, Tensor tokens) -> Tensor",
        lambda x, tokens: x.new_empty(tokens.shape[0], x.shape[1]),
    ),
    "grouped_linear": (
        "(Tensor x, Tensor stack, Tensor ends) -> Tensor",
        lambda x, stack, _: x.new_empty(x.shape[0], stack.shape[1]),
    ),
    "combine_rows": (
        "(Tensor x, Tensor shares, Tensor places) -> Tensor",
        lambda x, shares, _: x.new_empty(shares.shape[0], x.shape[1]),
    ),
}
for _name, (_schema, _empty_result) in _OPERATORS.items():
    torch.library.define(f"{_NAMESPACE}::{_name}", _schema)
    torch.library.register_fake(f"{_NAMESPACE}::{_name}", _empty_result)


def _traced(module: Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if reason := layout_obstacle(module):
        raise NotImplementedError(f"{type(module).__name__} cannot be compiled, since {reason}")
    ops = getattr(torch.ops, _NAMESPACE)
    ends, tokens, places = ops.route(top_k_index, module.down_proj.shape[0])
    both = ops.grouped_linear(ops.take_rows(hidden_states, tokens), module.gate_up_proj, ends)
    rows = ops.grouped_linear(module._apply_gate(both), module.down_proj, ends)
    return ops.combine_rows(rows, top_k_weights, places)


ExpertsInterface.register(_NAMESPACE, _traced)


def use_for_experts(traced: Module, original: Module) -> None:
    """The original runs each model's own loop over its experts, which the import is then checked against."""
    for model, implementation in ((traced, _NAMESPACE), (original, "eager")):
        for module in expert_modules(model).values():
            use_implementation(module, implementation)
