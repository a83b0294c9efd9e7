"""The modules that take the place of a stack of experts' weights, and the operators that torch sees."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..quantization.weights import Prequantized
from . import expert_calls, operators
from .calls import scheme_in
from .expert_calls import Operands, Routing
from .held import STORED, Held


@torch.library.custom_op("tvm_fp8::route", mutates_args=())
def route(picks: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the fields of a `Routing`."""
    ends, tokens, places = expert_calls.route(picks, experts)
    return ends, tokens, places


@route.register_fake
def _empty_routing(picks: Tensor, experts: int) -> tuple[Tensor, ...]:
    return tuple(picks.new_empty(size, dtype=torch.int32) for size in (experts, picks.numel(), picks.numel()))


@torch.library.custom_op("tvm_fp8::grouped_linear", mutates_args=())
def _grouped_linear(
    x: Tensor,
    ends: Tensor,
    data: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    second: Tensor | None,
    scheme: str,
) -> Tensor:
    return expert_calls.multiply(x, Operands(data, scale, input_scale, second, scheme_in(scheme)), ends)


@torch.library.custom_op("tvm_fp8::experts", mutates_args=())
def _experts(
    x: Tensor,
    picks: Tensor,
    shares: Tensor,
    held: list[Tensor | None],
    first: str,
    second: str,
    activation: str,
) -> Tensor:
    """`held` has the tensors of both stacks, whose schemes are `first` and `second`."""
    gate_up, down = (
        Operands._make([*held[start : start + len(STORED)], scheme_in(scheme)])
        for start, scheme in ((0, first), (len(STORED), second))
    )
    return expert_calls.whole_layer(x, picks, shares, gate_up, down, activation)


_grouped_linear.register_fake(lambda x, ends, data, *_: x.new_empty(x.shape[0], data.shape[1]))
_experts.register_fake(lambda x, picks, shares, held, *_: x.new_empty(x.shape[0], held[len(STORED)].shape[1]))


def wide_product(x: Tensor, ends: Tensor, stack: Tensor, transposes: bool = True) -> Tensor:
    """The grouped product in plain torch, which waits for the ends to reach the host."""
    limits = [0, *ends.tolist()]
    parts = [
        x[start:end] @ (stack[expert].T if transposes else stack[expert])
        for expert, (start, end) in enumerate(itertools.pairwise(limits))
        if start < end
    ]
    return torch.cat([*parts, x.new_zeros(len(x) - limits[-1], stack.shape[1 if transposes else 2])])


def _keep_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4], inputs[-2])
    ctx.scheme = inputs[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of the activations counts as the identity."""
    if any(ctx.needs_input_grad[1:]):
        raise NotImplementedError("FP8 experts have no gradient for their codes or scales: freeze them")
    ends, data, scale, second = ctx.saved_tensors
    stack = operators.dequantize(data, scale, ctx.scheme, second).to(gradient.dtype)
    return wide_product(gradient, ends, stack, transposes=False), *[None] * 6


_grouped_linear.register_autograd(_backward, setup_context=_keep_for_backward)


class Stack(Held):
    """Its scheme is that of each expert's matrices. The scales lie in one grid for the whole stack."""

    _is_hf_initialized = True  # or else transformers would fill it, as it does the weight that it replaces

    def __init__(self, stored: Prequantized, dtype: torch.dtype) -> None:
        super().__init__()
        self.hold(stored, dtype)
        self._stacked_text = dataclasses.replace(stored.scheme, weights=stored.weight._encoding).to_json()

    @property
    def shape(self) -> torch.Size:
        return self._shape

    def dequantized(self, codes: Tensor | None = None, expert: Any = ...) -> Tensor:
        """The weights of all experts or of one, in float32. `codes` may stand for `weight_data`."""
        codes, scales = self.weight_data if codes is None else codes, self.quantized()._parts[1:]
        scale, *second = scales if expert is ... else (each.chunk(self.shape[0])[expert] for each in scales)
        return operators.dequantize(codes[expert], scale, self._stacked_text, *second)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        return _grouped_linear(x, routing.ends, *self.stored(), self._stacked_text)

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {self._scheme}"


class WideStack(Module):
    """Makes a wide stack a layer for a while, so that hooks can measure it."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.shape = weight, weight.shape

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        return wide_product(x, routing.ends, self.weight)


def whole_layer(
    x: Tensor, picks: Tensor, shares: Tensor, gate_up: Stack, down: Stack, activation: str
) -> Tensor:
    """Runs a whole layer of experts in the fewest kernels, with no gradient."""
    schemes = gate_up._stacked_text, down._stacked_text
    return _experts(x, picks, shares, [*gate_up.stored(), *down.stored()], *schemes, activation)
