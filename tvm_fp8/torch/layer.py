"""A linear layer with quantized weights, and the custom operators that torch.compile sees it as."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..quantization.scheme import Scheme
from ..runtime.linear import linear
from ..runtime.quantize import quantize, quantize_by
from ..runtime.quantized import QuantizedTensor

_STATE_VERSION = 1
_scheme = functools.cache(Scheme.from_json)  # an operator takes it as text


def _forward(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None, scheme: str
) -> Tensor:
    how, dtype = _scheme(scheme), x.dtype
    operand: Any = x.clamp(-how.limit, how.limit) if how.limit else x
    if how.activations and input_scale is not None:
        operand = quantize_by(operand, input_scale, how.activations)
    elif how.activations:
        operand = quantize(operand, how.activations.format, how.activations.scaling)
    return linear(operand, QuantizedTensor._unchecked(how.weights, data, scale), bias, dtype)


_linear = torch.library.custom_op("tvm_fp8::linear", _forward, mutates_args=())
_linear.register_fake(lambda x, data, *_: x.new_empty(*x.shape[:-1], data.shape[0]))


@torch.library.custom_op("tvm_fp8::dequantize", mutates_args=())
def _dequantize(data: Tensor, scale: Tensor, scheme: str) -> Tensor:
    return QuantizedTensor._unchecked(_scheme(scheme).weights, data, scale).dequantize()


_dequantize.register_fake(lambda data, *_: data.new_empty(data.shape, dtype=torch.float32))


def _keep_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.scheme = inputs[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weights are frozen, and the rounding of the activations counts as the identity."""
    weight = _dequantize(*ctx.saved_tensors, ctx.scheme).to(gradient.dtype)
    of_bias = gradient.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[3] else None
    return gradient @ weight, None, None, of_bias, None, None


_linear.register_autograd(_backward, setup_context=_keep_for_backward)


class Linear(torch.nn.Module):
    """Takes the place of a torch.nn.Linear. Its buffers move between devices, and keep their dtypes."""

    def __init__(
        self,
        scheme: Scheme,
        weight: QuantizedTensor,
        bias: Tensor | None,
        input_scale: float | None,
        like: Tensor,
        is_transposed: bool = False,
    ) -> None:
        """`like` is the weight that it replaces, which a Conv1D holds transposed."""
        super().__init__()
        self._scheme, self._scheme_text, self._is_transposed = scheme, scheme.to_json(), is_transposed
        self.out_features, self.in_features = weight.shape
        self.register_buffer("weight_data", weight.data.view(getattr(torch, scheme.weights.data_dtype)))
        self.register_buffer("weight_scale", weight.scale.view(getattr(torch, scheme.weights.scale_dtype)))
        grid = None if input_scale is None else like.new_full((1, 1), input_scale, dtype=torch.float32)
        self.register_buffer("input_scale", grid)
        self.register_parameter("bias", bias)
        self._dtype = like.dtype

    @property
    def weight(self) -> Tensor:
        """The dequantized values, for code that reads a layer's weight in place of calling it."""
        values = _dequantize(self.weight_data, self.weight_scale, self._scheme_text).to(self._dtype)
        return values.T if self._is_transposed else values

    def _dequantized(self, codes: Tensor) -> Tensor:
        """In float32, as (N, K). `codes` are those of `weight_data`."""
        return QuantizedTensor._unchecked(self._scheme.weights, codes, self.weight_scale).dequantize()

    def forward(self, input: Tensor) -> Tensor:
        # The operator costs an eager call as much again as the kernels' launch.
        run = _linear if torch.is_grad_enabled() or torch.compiler.is_compiling() else _forward
        return run(input, self.weight_data, self.weight_scale, self.bias, self.input_scale, self._scheme_text)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """`half()` and its kin would convert the codes and round the scales. They leave integers alone."""
        dtypes = {name: buffer.dtype for name, buffer in self.named_buffers()}
        self._dtype = fn(self.weight_scale.new_empty(0, dtype=self._dtype)).dtype
        try:
            for name in dtypes:
                setattr(self, name, getattr(self, name).view(torch.uint8))
            return super()._apply(fn, recurse)
        finally:
            for name, dtype in dtypes.items():
                setattr(self, name, getattr(self, name).view(dtype))

    def get_extra_state(self) -> Tensor:
        """A tensor, so that safetensors can hold it."""
        text = json.dumps({"version": _STATE_VERSION, "scheme": self._scheme_text})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """It has been checked by now, and holds nothing to set."""

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (state := state_dict.get(f"{prefix}_extra_state")) is not None:
            stored = json.loads(bytes(state.tolist()))
            if stored["version"] != _STATE_VERSION:
                raise ValueError(f"{prefix[:-1]} has the format version {stored['version']}: upgrade tvm-fp8")
            if (scheme := _scheme(stored["scheme"])) != self._scheme:
                raise ValueError(f"{prefix[:-1]} was saved as {scheme}, but this model has {self._scheme}")
        data: Any = state_dict.get(f"{prefix}weight_data", self.weight_data)
        if data.dtype != self.weight_data.dtype:
            raise ValueError(f"{prefix}weight_data is {data.dtype}, not {self.weight_data.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args)
