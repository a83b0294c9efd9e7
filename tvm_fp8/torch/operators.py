"""The custom operators that autograd, torch.compile and torch.export see a quantized layer as."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.quantized import QuantizedTensor
from .calls import run, scheme_in


def _empty_result(x: Tensor, data: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], data.shape[0])


@torch.library.custom_op("tvm_fp8::linear", mutates_args=())
def linear(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None, scheme: str
) -> Tensor:
    return run(x, data, scale, bias, input_scale, scheme)[0]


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
    return run(x, data, scale, bias, None, scheme, (codes, scales))[0]


@torch.library.custom_op("tvm_fp8::dequantize", mutates_args=())
def dequantize(data: Tensor, scale: Tensor, scheme: str) -> Tensor:
    """In float32."""
    return QuantizedTensor._unchecked(scheme_in(scheme).weights, data, scale).dequantize()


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
dequantize.register_fake(lambda data, *_: data.new_empty(data.shape, dtype=torch.float32))


def _keep_for_backward(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.scheme = inputs[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of the activations counts as the identity."""
    of_x, of_data, of_scale, of_bias, of_input_scale, *_ = ctx.needs_input_grad
    if of_data or of_scale or of_input_scale:
        raise NotImplementedError("an FP8 layer has no gradient for its codes or scales: freeze them")
    weight = dequantize(*ctx.saved_tensors, ctx.scheme).to(gradient.dtype)
    summed = gradient.reshape(-1, len(weight)).sum(0) if of_bias else None
    return gradient @ weight if of_x else None, None, None, summed, None, None


linear.register_autograd(_backward, setup_context=_keep_for_backward)
