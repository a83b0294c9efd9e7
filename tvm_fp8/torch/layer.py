"""The layers with quantized weights, which take the places of torch.nn.Linear and of GPT-2's Conv1D."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import Module
from torch.overrides import has_torch_function_unary
from transformers import pytorch_utils

from ..quantization.weights import Prequantized, quantize_weight
from . import calls, operators, shared_input
from .held import STORED, Held, scheme_of_state, typed
from .weight import FROZEN, TracedWeight, Weight


class Quantized(Held):
    _is_transposed = False  # whether `weight` is (K, N)
    _input_group = ""  # which it has in common with the siblings that read its input
    _hf_quantized_needs_local_tp = True  # transformers then passes plain tensors to a shard

    def dequantized(self, codes: Tensor | None = None) -> Tensor:
        """In float32, as (N, K). `codes` may stand for `weight_data`."""
        codes = self.weight_data if codes is None else codes
        return operators.dequantize(codes, self.weight_scale, self._scheme_text)

    def quantize(self, matrix: Tensor) -> None:
        """Takes new values, as (N, K). They go in place if they fit, where a CUDA graph finds them."""
        if self.weight_data.is_meta:
            raise RuntimeError("an FP8 layer that is offloaded or on the meta device cannot be written to")
        if matrix.ndim != 2:
            raise ValueError(f"a layer's weight must be a matrix, not of the shape {tuple(matrix.shape)}")
        data, scale = typed(quantize_weight("the layer", matrix.detach(), self._scheme.weights)[0])
        if (data.shape, data.device) == (self.weight_data.shape, self.weight_data.device):
            self.weight_data.view(torch.uint8).copy_(data.view(torch.uint8))
            self.weight_scale.copy_(scale)
        else:
            self.weight_data, self.weight_scale = data, scale
            self._note_shape()

    def _note_shape(self) -> None:
        self.out_features, self.in_features = self.nf, self.nx = self.weight_data.shape

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            values = self.dequantized().to(self._dtype)
            return TracedWeight.of(self, values.T if self._is_transposed else values, self._is_transposed)
        matrix = torch.empty(self.weight_data.shape, dtype=self._dtype, device="meta")
        return Weight(self, matrix.T if self._is_transposed else matrix)

    @weight.setter
    def weight(self, values: Tensor) -> None:
        if isinstance(values, Weight) and values.layer is self and values.is_whole(self._is_transposed):
            return  # as after `weight.data += ...`, which has written already
        if values.grad_fn is not None:
            raise RuntimeError(FROZEN)
        self.quantize(values.detach().T.clone() if self._is_transposed else values.detach().clone())
        self._dtype = values.dtype

    def __setattr__(self, name: str, value: Any) -> None:
        """A module would register a parameter under the name, as when transformers ties the head."""
        (object.__setattr__ if name == "weight" else Module.__setattr__)(self, name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            warnings.warn(FROZEN, stacklevel=2)
        return super().requires_grad_(requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        is_registered = "bias" in self._parameters  # `self.bias` would cost a tenth of the whole call
        return self.multiply(input, self._parameters["bias"] if is_registered else self.bias)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        held = self._buffers if "weight_data" in self._buffers else self._parameters
        data, scale, input_scale, scheme = (
            held[STORED[0]],
            held[STORED[1]],
            self._buffers[STORED[2]],
            self._scheme_text,
        )
        if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu") and not x.is_meta:
            x = x.to(torch.get_autocast_dtype(kind))
        needs_gradient = torch.is_grad_enabled() and (
            x.requires_grad or scale.requires_grad or (bias is not None and bias.requires_grad)
        )
        is_direct = not torch.compiler.is_compiling() and _is_plain(x, bias) and not data.is_meta
        # A hook could change the input between two layers.
        group = "" if self._forward_hooks or self._forward_pre_hooks else self._input_group
        if needs_gradient or not (group and shared_input.is_open()):
            if is_direct and not needs_gradient:  # the operator would cost as much again as the launch
                return calls.run(x, data, scale, bias, input_scale, scheme)[0]
            return operators.linear(x, data, scale, bias, input_scale, scheme)
        codes = shared_input.codes_of(x, group)
        if is_direct:
            out, made = calls.run(x, data, scale, bias, None, scheme, codes)
        elif codes:
            return operators.linear_of_codes(x, data, scale, bias, scheme, *codes)
        else:
            out, *made = operators.linear_and_codes(x, data, scale, bias, scheme)
        if made and not codes:
            shared_input.keep(x, group, made)
        return out

    def __repr__(self) -> str:
        return Module.__repr__(self)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._scheme}"


class Linear(Quantized, torch.nn.Linear):
    pass


class Conv1D(Quantized, pytorch_utils.Conv1D):
    _is_transposed = True


def _is_plain(x: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing records or transforms the call, so that the kernel may run unseen."""
    if unpack_dual(x).tangent is not None or (bias is not None and unpack_dual(bias).tangent is not None):
        raise NotImplementedError("an FP8 layer has no forward-mode derivative")
    is_watched = has_torch_function_unary(x) or torch.jit.is_tracing() or torch.func.debug_unwrap(x) is not x
    return type(x) is Tensor and not is_watched and not x.is_meta


def become_quantized(layer: Module, stored: Prequantized) -> Quantized:
    """Changes a wide layer itself, so that whatever refers to it goes on working."""
    dtype = layer._parameters.pop("weight").dtype
    layer.__class__ = Conv1D if isinstance(layer, pytorch_utils.Conv1D) else Linear
    assert isinstance(layer, Quantized)
    layer.hold(stored, dtype)
    return layer


def follow_state(layer: Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook for a wide layer that earlier releases quantized, so that their states still load."""
    if f"{prefix}weight_data" in state and not isinstance(layer, Quantized):
        scheme = scheme_of_state(prefix[:-1], state[f"{prefix}_extra_state"])
        weight = quantize_weight(prefix[:-1], layer.weight.detach(), scheme.weights)[0]
        become_quantized(layer, Prequantized(scheme, weight, 1.0 if scheme.is_static else None))


def quantized_like(layer: Module, stored: Prequantized) -> Quantized:
    """A new layer with the same bias."""
    new = Module.__new__(Conv1D if isinstance(layer, pytorch_utils.Conv1D) else Linear)
    Module.__init__(new)
    new.register_parameter("bias", layer.bias)
    new.hold(stored, layer.weight.dtype)
    new._note_shape()
    return new
