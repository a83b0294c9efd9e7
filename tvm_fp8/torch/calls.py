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
Call = Callable[..., Any]
_OPERANDS = 4  # of each layer, in `run_several`

scheme_in = functools.cache(Scheme.from_json)  # torch's operators take it as text
_known: dict[Hashable, Call] = {}


def run(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    scheme: str,
    tensor_scale: Tensor | None = None,
    codes: Codes | None = None,
) -> tuple[Tensor, Any]:
    """The result, and the `codes` of x, which another layer with the same scaling may pass in.

    There are none if it quantizes within the product's kernel.
    """
    key = x.shape, x.dtype, x.device, data.shape, data.device, bias is not None and bias.dtype, scheme
    operands = x, data, scale, bias, input_scale, tensor_scale, codes
    if call := _known.get(key):
        return call(*operands)
    w = QuantizedTensor._unchecked(scheme_in(scheme).weights, data, scale, tensor_scale)
    with announcing("tvm_fp8 is compiling a kernel for a layer of {} x {}".format(*w.shape)):
        results = (call := _plan(x, w, bias, scheme_in(scheme)))(*operands)
    _remember(key, call)
    return results


def run_several(x: Tensor, operands: list[Any], scheme: str) -> list[Tensor]:
    """Runs several layers on one token. Each has its codes, scales, bias and static scale in `operands`."""
    key: tuple = x.shape, x.dtype, x.device, scheme
    for start in range(0, len(operands), _OPERANDS):  # the kernel itself checks the rest
        key += operands[start].shape, operands[start + 2] is not None and operands[start + 2].dtype
    if (call := _known.get(key)) is None:
        with announcing("tvm_fp8 is compiling a kernel for the layers that read one token"):
            _remember(key, call := _plan_several(x, operands, scheme))
    return call(x, *operands)


def _remember(key: Hashable, call: Call) -> None:
    if len(_known) >= MOST_KEPT:
        _known.clear()
    _known[key] = call


def _operators(
    x: Tensor, w: QuantizedTensor, bias: Tensor | None, scheme: Scheme
) -> tuple[Quantize | CastRows | None, Linear, int, Device]:
    """The first quantizes x for the second. There is none where they cannot be one call."""
    op, m, inputs = plan_linear(x, w, bias, x.dtype)
    device = inputs["x"].device
    if not (scheme.activations and x.numel() and w.data.numel()):
        return None, op, m, device
    first = (CastRows if scheme.is_static else Quantize)(op.k, op.out_dtype, scheme.activations)
    has_kernel = isinstance(first, Quantize) or first.has_kernel(target_of(device))
    return first if has_kernel else None, dataclasses.replace(op, x=scheme.activations), m, device


def _plan(x: Tensor, w: QuantizedTensor, bias: Tensor | None, scheme: Scheme) -> Call:
    first, op, m, device = _operators(x, w, bias, scheme)
    if first is None:
        return functools.partial(_apart, dataclasses.replace(scheme, is_static="x" in op.encodings))
    if m == 1 and not scheme.limit and (call := _lone_row(x, first, [op], device)):
        return lambda x, *operands: (call(x, *operands[:_OPERANDS])[0], None)
    return _on_its_gpu(_Together(first, op, m, x, device, scheme.limit), device)


def _plan_several(x: Tensor, operands: list[Any], text: str) -> Call:
    scheme, starts, ops = scheme_in(text), range(0, len(operands), _OPERANDS), []
    for start in starts:
        w = QuantizedTensor._unchecked(scheme.weights, *operands[start : start + 2])
        first, op, _, device = _operators(x, w, operands[start + 2], scheme)
        ops.append(op)
    if first and not scheme.limit and (call := _lone_row(x, first, ops, device)):
        return call

    def one_by_one(x: Tensor, *operands: Any) -> list[Tensor]:
        results, codes = [], None
        for start in starts:
            data, scale, bias, input_scale = operands[start : start + _OPERANDS]
            out, made = run(x, data, scale, bias, input_scale, text, codes=codes)
            results.append(out)
            codes = None if scheme.is_static else made
        return results

    return one_by_one


def dense(tensor: Tensor) -> Tensor:
    is_fit = tensor.is_contiguous() and not tensor.data_ptr() % GPU_ALIGNMENT
    return tensor if is_fit else tensor.clone(memory_format=torch.contiguous_format)


def _on_its_gpu(call: Call, device: Device) -> Call:
    if device.kind == "cpu" or torch.cuda.device_count() == 1:
        return call

    def switching(*args: Any) -> Any:
        if torch.cuda.current_device() == device.number:
            return call(*args)
        with torch.cuda.device(device.number):
            return call(*args)

    return switching


def _lone_row(x: Tensor, first: Quantize | CastRows, ops: list[Linear], device: Device) -> Call | None:
    """Decoding is bound by the host, so this does the least that it can."""
    if (kernel := compiled_lone_row(first, tuple(ops), x.ndim, device)) is None:
        return None
    makers = [(_OPERANDS * nth, maker(x.new_empty(*x.shape[:-1], op.n))) for nth, op in enumerate(ops)]

    def call(x: Tensor, *operands: Any) -> list[Tensor]:
        arguments, results = [dense(x)], []
        for start, new_out in makers:
            data, scale, bias, input_scale = operands[start : start + _OPERANDS]
            if input_scale is not None:
                arguments.append(input_scale)
            arguments += dense(data), scale.contiguous()
            if bias is not None:
                arguments.append(bias.contiguous())
            arguments.append(out := new_out())
            results.append(out)
        kernel(*arguments)
        return results

    return _on_its_gpu(call, device)


def _apart(
    scheme: Scheme,
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    bias: Any,
    input_scale: Any,
    second: Any,
    _: object,
) -> tuple[Tensor, None]:
    """Makes separate calls, for a weight-only or empty layer, or a static scale that no row kernel takes."""
    operand = (
        quantize_by(x, input_scale, scheme.activations) if scheme.activations and scheme.is_static else x
    )
    return linear(
        operand, QuantizedTensor._unchecked(scheme.weights, data, scale, second), bias, x.dtype
    ), None


class _Together:
    """Quantizes and multiplies in one call, for inputs of one shape.

    The kernel refuses any other operands.
    """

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
        self,
        x: Tensor,
        data: Tensor,
        scale: Tensor,
        bias: Any,
        input_scale: Any,
        _: None,
        codes: Codes | None,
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
