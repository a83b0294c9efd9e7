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
from ..runtime.layers import compiled_layer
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
    """The result, and the `codes` of x, which another layer with the same dynamic scaling may pass in."""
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
    return _Together(first, dataclasses.replace(op, x=scheme.activations), m, x, device, scheme.limit)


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
        self._gpu = device.number if not self._is_cpu and torch.cuda.device_count() > 1 else None
        shapes = [op.operands(m)["x"], op.operands(m)["x_scale"], ((*x.shape[:-1], op.n), op.out_dtype)]
        self._new_data, self._new_scales, self._new_out = (
            maker(x.new_empty(shape, dtype=getattr(torch, dtype))) for shape, dtype in shapes
        )

    def __call__(
        self, x: Tensor, data: Tensor, scale: Tensor, bias: Any, input_scale: Any, codes: Codes | None
    ) -> tuple[Tensor, Codes]:
        if self._is_cpu:
            use_all_cores()
        elif self._gpu is not None and torch.cuda.current_device() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(x, data, scale, bias, input_scale, codes)
        if quantizes := codes is None:
            x = x.clamp(-self._limit, self._limit) if self._limit else x
            codes = self._new_data(), self._new_scales() if input_scale is None else input_scale
        assert codes
        inputs = [x.reshape(self._m, -1), *codes, data, scale]
        if bias is not None:
            inputs.append(bias)
        for nth, each in enumerate(inputs):
            if each.data_ptr() % GPU_ALIGNMENT or not each.is_contiguous():
                inputs[nth] = each.clone(memory_format=torch.contiguous_format)
        out = self._new_out()
        self._kernel(int(quantizes), *inputs, out.view(self._m, -1))
        return out, codes
