"""What a quantized layer computes, on plain tensors and with as little work on the host as it can."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..compat.thread_pool import use_all_cores
from ..ops import CastRows, Linear, Quantize
from ..quantization.scheme import Scheme
from ..runtime.cache import announcing
from ..runtime.kernels import target_of
from ..runtime.layers import compiled_layer, compiled_lone_row
from ..runtime.linear import linear, plan_linear
from ..runtime.quantize import quantize_by
from ..runtime.quantized import QuantizedTensor
from ..runtime.repeats import MOST_KEPT, maker
from ..runtime.tensors import GPU_ALIGNMENT, Device

Codes = tuple[Tensor, Tensor]  # a quantized input as a matrix, and its scales
Call = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Codes | None], tuple[Tensor, Any]]

scheme_in = functools.cache(Scheme.from_json)  # torch's operators take it as text
_known: dict[Hashable, Call] = {}


def run(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
    codes: Codes | None = None,
) -> tuple[Tensor, Any]:
    """The result, and the `codes` of x, which another layer with the same dynamic scaling may pass in.

    There are none if it quantizes within the product's kernel.
    """
    key = x.shape, x.dtype, x.device, data.shape, data.device, bias is not None and bias.dtype, scheme
    if call := _known.get(key):
        return call(x, data, scale, bias, input_scale, codes)
    with announcing("tvm_fp8 is compiling a kernel for a layer of {} x {}".format(*data.shape)):
        call = _plan(x, data, scale, bias, scheme_in(scheme))
        results = call(x, data, scale, bias, input_scale, codes)
    if len(_known) >= MOST_KEPT:
        _known.clear()
    _known[key] = call
    return results


def _plan(x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, scheme: Scheme) -> Call:
    op, m, inputs = plan_linear(x, QuantizedTensor._unchecked(scheme.weights, data, scale), bias, x.dtype)
    if not (scheme.activations and x.numel() and data.numel()):
        return functools.partial(_apart, dataclasses.replace(scheme, is_static=False))
    device, kind = inputs["x"].device, CastRows if scheme.is_static else Quantize
    first = kind(op.k, op.out_dtype, scheme.activations)
    if isinstance(first, CastRows) and not first.has_kernel(target_of(device)):
        return functools.partial(_apart, scheme)
    op = dataclasses.replace(op, x=scheme.activations)
    if m == 1 and not scheme.limit and (kernel := compiled_lone_row(first, op, x.ndim, device)):
        return _on_its_gpu(_lone_row(kernel, maker(x.new_empty(*x.shape[:-1], op.n))), device)
    return _on_its_gpu(_Together(first, op, m, x, device, scheme.limit), device)


def dense(tensor: Tensor) -> Tensor:
    is_fit = tensor.is_contiguous() and not tensor.data_ptr() % GPU_ALIGNMENT
    return tensor if is_fit else tensor.clone(memory_format=torch.contiguous_format)


def _on_its_gpu(call: Call, device: Device) -> Call:
    if device.kind == "cpu" or torch.cuda.device_count() == 1:
        return call

    def switching(*args: Any) -> tuple[Tensor, Any]:
        if torch.cuda.current_device() == device.number:
            return call(*args)
        with torch.cuda.device(device.number):
            return call(*args)

    return switching


def _lone_row(kernel: Callable[..., None], new_out: Callable[[], Tensor]) -> Call:
    """Decoding is bound by the host, so this does the least that it can."""

    def call(
        x: Tensor, data: Tensor, scale: Tensor, bias: Any, input_scale: Any, _: object
    ) -> tuple[Tensor, None]:
        inputs = [dense(x), dense(data), scale.contiguous()]
        if input_scale is not None:
            inputs.insert(1, input_scale)
        if bias is not None:
            inputs.append(bias.contiguous())
        kernel(*inputs, out := new_out())
        return out, None

    return call


def _apart(
    scheme: Scheme, x: Tensor, data: Tensor, scale: Tensor, bias: Any, input_scale: Any, _: object
) -> tuple[Tensor, None]:
    """For a weight-only layer, an empty one, or a static scale that no kernel of rows takes."""
    operand = (
        quantize_by(x, input_scale, scheme.activations) if scheme.activations and scheme.is_static else x
    )
    return linear(operand, QuantizedTensor._unchecked(scheme.weights, data, scale), bias, x.dtype), None


class _Together:
    """For inputs of one shape. The kernel itself refuses operands of any other shape, dtype or device."""

    def __init__(
        self, first: Quantize | CastRows, op: Linear, m: int, x: Tensor, device: Device, limit: float | None
    ) -> None:
        self._kernel, self._limit = compiled_layer(first, op, device), limit
        self._m, self._is_cpu = m, device.kind == "cpu"
        shapes = [op.operands(m)["x"], op.operands(m)["x_scale"], ((*x.shape[:-1], op.n), op.out_dtype)]
        self._new_data, self._new_scales, self._new_out = (
            maker(x.new_empty(shape, dtype=getattr(torch, dtype))) for shape, dtype in shapes
        )

    def __call__(
        self, x: Tensor, data: Tensor, scale: Tensor, bias: Any, input_scale: Any, codes: Codes | None
    ) -> tuple[Tensor, Codes]:
        if self._is_cpu:
            use_all_cores()
        if quantizes := codes is None:
            x = x.clamp(-self._limit, self._limit) if self._limit else x
            codes = self._new_data(), self._new_scales() if input_scale is None else input_scale
        assert codes
        inputs = [x.reshape(self._m, -1), *codes, data, scale]
        if bias is not None:
            inputs.append(bias)
        out = self._new_out()
        self._kernel(int(quantizes), *map(dense, inputs), out.view(self._m, -1))
        return out, codes
