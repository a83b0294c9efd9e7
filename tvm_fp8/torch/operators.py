"""The custom operators that autograd, torch.compile and torch.export see a quantized layer as."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.quantized import QuantizedTensor
from .calls import run, run_several, scheme_in


def _empty_result(x: Tensor, data: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], data.shape[0])


@torch.library.custom_op("tvm_fp8::linear", mutates_args=())
def linear(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
    tensor_scale: Tensor | None = None,
) -> Tensor:
    return run(x, data, scale, bias, input_scale, scheme, tensor_scale)[0]


@torch.library.custom_op("tvm_fp8::linears", mutates_args=())
def linears(x: Tensor, operands: list[Tensor | None], scheme: str) -> list[Tensor]:
    """The results of several layers for a single token."""
    return run_several(x, operands, scheme)


@torch.library.custom_op("tvm_fp8::linear_and_codes", mutates_args=())
def linear_and_codes(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, scheme: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives the quantized input and its scales, for `linear_of_codes`."""
    out, codes = run(x, data, scale, bias, None, scheme)
    return out, *(codes or _empty_codes(x, scheme))


@torch.library.custom_op("tvm_fp8::linear_of_codes", mutates_args=())
def linear_of_codes(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, scheme: str, codes: Tensor, scales: Tensor
) -> Tensor:
    return run(x, data, scale, bias, None, scheme, codes=(codes, scales))[0]


@torch.library.custom_op("tvm_fp8::dequantize", mutates_args=())
def dequantize(data: Tensor, scale: Tensor, scheme: str, tensor_scale: Tensor | None = None) -> Tensor:
    """Gives the values in float32."""
    return QuantizedTensor._unchecked(scheme_in(scheme).weights, data, scale, tensor_scale).dequantize()


def _empty_codes(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    encoding, shape = scheme_in(scheme).activations, (math.prod(x.shape[:-1]), x.shape[-1])
    assert encoding
    return (
        x.new_empty(shape, dtype=getattr(torch, encoding.data_dtype)),
        x.new_empty(encoding.grid(*shape), dtype=getattr(torch, encoding.scale_dtype)),
    )


linear.register_fake(_empty_result)
linear_of_codes.register_fake(_empty_result)
linear_and_codes.register_fake(lambda x, data, *rest: (_empty_result(x, data), *_empty_codes(x, rest[-1])))
linears.register_fake(lambda x, operands, _: [_empty_result(x, data) for data in operands[::4]])


@dequantize.register_fake
def _empty_values(data: Tensor, scale: Tensor, scheme: str, tensor_scale: Tensor | None = None) -> Tensor:
    return data.new_empty(scheme_in(scheme).weights.value_shape(*data.shape), dtype=torch.float32)


def _keep_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3], inputs[-1])
    ctx.scheme = inputs[-2]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of the activations counts as the identity."""
    of_x, of_data, of_scale, of_bias, *of_others = ctx.needs_input_grad
    if of_data or of_scale or any(of_others):
        raise NotImplementedError("an FP8 layer has no gradient for its codes or scales: freeze them")
    data, scale, tensor_scale = ctx.saved_tensors
    weight = dequantize(data, scale, ctx.scheme, tensor_scale).to(gradient.dtype)
    summed = gradient.reshape(-1, len(weight)).sum(0) if of_bias else None
    return gradient @ weight if of_x else None, None, None, summed, *[None] * len(of_others)


linear.register_autograd(_backward, setup_context=_keep_for_backward)
