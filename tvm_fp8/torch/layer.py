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
from .held import Held, scheme_of_state, typed
from .weight import FROZEN, TracedWeight, Weight


class Quantized(Held):
    _is_transposed = False  # whether `weight` is (K, N)
    _input_group = ""  # which it has in common with the siblings that read its input
    _name = ""  # in its parent
    _siblings: tuple[str, ...] = ()  # the names of all in its group, if it is the first to be called
    _hf_quantized_needs_local_tp = True  # transformers then passes plain tensors to a shard

    def dequantized(self, codes: Tensor | None = None) -> Tensor:
        """The weight in float32, as (N, K). `codes` may stand for `weight_data`."""
        codes = self.weight_data if codes is None else codes
        return operators.dequantize(codes, self.weight_scale, self._scheme_text, self.weight_tensor_scale)

    def quantize(self, matrix: Tensor) -> None:
        """Takes new values, as (N, K). They go in place if they fit, where a CUDA graph finds them."""
        if self.weight_data.is_meta:
            raise RuntimeError("an FP8 layer that is offloaded or on the meta device cannot be written to")
        if matrix.ndim != 2:
            raise ValueError(f"a layer's weight must be a matrix, not of the shape {tuple(matrix.shape)}")
        tensors = typed(quantize_weight("the layer", matrix.detach(), self._scheme.weights)[0])
        fits = (matrix.shape, matrix.device) == (self._shape, self.weight_data.device)
        for name, tensor in tensors.items():
            if fits:
                getattr(self, name).view(torch.uint8).copy_(tensor.view(torch.uint8))
            else:
                setattr(self, name, tensor)
        self._note_shape()

    def _note_shape(self) -> None:
        self.out_features, self.in_features = self.nf, self.nx = self._shape

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            values = self.dequantized().to(self._dtype)
            return TracedWeight.of(self, values.T if self._is_transposed else values, self._is_transposed)
        matrix = torch.empty(self._shape, dtype=self._dtype, device="meta")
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

    def _operands(self) -> list[Any]:
        """Its codes, scales, bias and static scale. As attributes they would cost much of the call."""
        parameters, buffers = self._parameters, self._buffers
        held = buffers if "weight_data" in buffers else parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return [held["weight_data"], held["weight_scale"], bias, buffers["input_scale"]]

    def forward(self, input: Tensor) -> Tensor:
        if self._input_group and shared_input.is_open() and input.numel() == self.in_features:
            results = self._multiply_siblings(input) if self._siblings else None
            if results is None and self._is_unwatched():
                results = shared_input.kept_for(input, "results")
            if results is not None and self._name in results:
                return results.pop(self._name)
        return self._multiply(input, *self._operands())

    def _is_unwatched(self) -> bool:
        """A hook could change the input between two layers."""
        return not (self._forward_hooks or self._forward_pre_hooks)

    def _multiply_siblings(self, x: Tensor) -> dict[str, Tensor] | None:
        """For one token, the launches cost much of the time. So one launch gives all the group's results."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            return None
        layers, operands, device = shared_input.layers_named(self._siblings), [], x.device
        if layers[0] is not self:
            return None
        for layer in layers:
            if not (
                isinstance(layer, Quantized)
                and layer._input_group == self._input_group
                and layer._is_unwatched()
            ):
                return None
            operands += (own := layer._operands())
            if own[0].device != device:
                return None
        is_direct = not torch.compiler.is_compiling() and _is_plain(x, None)
        outputs = (calls.run_several if is_direct else operators.linears)(x, operands, self._scheme_text)
        shared_input.keep(x, "results", results := dict(zip(self._siblings, outputs, strict=True)))
        return results

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        data, scale, _, input_scale = self._operands()
        return self._multiply(x, data, scale, bias, input_scale)

    def _multiply(self, x: Tensor, data: Tensor, scale: Tensor, bias: Any, input_scale: Any) -> Tensor:
        scheme, second = self._scheme_text, self.weight_tensor_scale if scale.dtype == torch.uint8 else None
        if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu") and not x.is_meta:
            x = x.to(torch.get_autocast_dtype(kind))
        needs_gradient = torch.is_grad_enabled() and (
            x.requires_grad or scale.requires_grad or (bias is not None and bias.requires_grad)
        )
        is_direct = not torch.compiler.is_compiling() and _is_plain(x, bias) and not data.is_meta
        group = (
            self._input_group if self._input_group and shared_input.is_open() and self._is_unwatched() else ""
        )
        if group and input_scale is not None:
            group = self._static_group(input_scale) if is_direct else ""
        if needs_gradient or not group:
            if is_direct and not needs_gradient:  # the operator would cost as much again as the launch
                return calls.run(x, data, scale, bias, input_scale, scheme, second)[0]
            return operators.linear(x, data, scale, bias, input_scale, scheme, second)
        codes = shared_input.kept_for(x, group)
        if is_direct:
            out, made = calls.run(x, data, scale, bias, input_scale, scheme, codes=codes)
        elif codes:
            return operators.linear_of_codes(x, data, scale, bias, scheme, *codes)
        else:
            out, *made = operators.linear_and_codes(x, data, scale, bias, scheme)
        if made and not codes:
            shared_input.keep(x, group, made)
        return out

    def _static_group(self, scale: Tensor) -> str:
        """Only layers with equal scales share codes. Reading one waits for the GPU, so its value is kept."""
        if scale.is_inference():  # whose changes leave no trace
            return ""
        source, version, group = vars(self).get("_last_static", (None, 0, ""))
        if source is not scale or version != scale._version:
            if scale.is_cuda and torch.cuda.is_current_stream_capturing():
                return ""
            group = f"{self._input_group} {float(scale)}"
            self._last_static = scale, scale._version, group
        return group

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
    if unpack_dual(x)[1] is not None or (bias is not None and unpack_dual(bias)[1] is not None):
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
