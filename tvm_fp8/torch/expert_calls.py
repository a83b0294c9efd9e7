"""What quantized experts compute, on plain tensors and with no trip to the host."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.thread_pool import use_all_cores
from ..numerics.scaling import Encoding
from ..ops import CombineRows, GraphOperator, GroupedLinear, Quantize, Route, TakeRows
from ..quantization.scheme import Scheme
from ..runtime.cache import announcing
from ..runtime.kernels import compiled, target_of
from ..runtime.linear import dtype_name
from ..runtime.quantize import quantize_by
from ..runtime.repeats import MOST_KEPT
from ..runtime.tensors import Device
from ..schedules.core.formula import Draft, Formula, Source, Step
from .calls import dense

ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


class Routing(NamedTuple):
    """The tokens' picks, as rows that are sorted by expert."""

    ends: Tensor  # of each expert's rows
    tokens: Tensor  # of each row
    places: Tensor  # the row of each pick


class Operands(NamedTuple):
    """The operands of one stack. The scheme's weights are the encoding of the whole stack."""

    data: Tensor
    scale: Tensor
    input_scale: Tensor | None
    tensor_scale: Tensor | None
    scheme: Scheme


@functools.lru_cache(MOST_KEPT)
def _prepared(op: GraphOperator, sizes: tuple[int, ...], device: torch.device) -> tuple:
    outputs = list(op.operands(*sizes).values())[len(op.inputs) :]
    with announcing(f"tvm_fp8 is compiling a kernel for experts: {op}"):
        kernel = compiled(op, _device(device))
    return kernel, [(shape, getattr(torch, dtype)) for shape, dtype in outputs]


def _device(device: torch.device) -> Device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"experts cannot run on the device {device.type!r}: use the CPU or an NVIDIA GPU")
    return Device(device.type, device.index or 0)


def _call(op: GraphOperator, sizes: tuple[int, ...], *inputs: Tensor) -> list[Tensor]:
    """The kernel itself refuses inputs of any other shape or dtype."""
    device = inputs[0].device
    if strays := [each.device for each in inputs if each.device != device]:
        raise ValueError(
            f"the experts' inputs and weights are on {device} and on {strays[0]}: move one of them"
        )
    kernel, results = _prepared(op, sizes, device)
    outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in results]
    if device.type == "cpu":
        use_all_cores()
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel(*(dense(each.detach()) for each in inputs), *outputs)
    return outputs


def route(picks: Tensor, experts: int) -> Routing:
    op = Route(experts, picks.shape[1], dtype_name(picks.dtype))
    return Routing(*_call(op, (picks.numel(),), picks.flatten()))


def _quantized(x: Tensor, stack: Operands) -> Sequence[Tensor]:
    """The operands that stand for x."""
    encoding, limit = stack.scheme.activations, stack.scheme.limit
    x = x.clamp(-limit, limit) if limit else x
    if encoding is None:
        return [x]
    if stack.input_scale is not None:
        return [quantize_by(x, stack.input_scale, encoding).data, stack.input_scale]
    return _call(Quantize(x.shape[1], dtype_name(x.dtype), encoding), (len(x),), x)


def _product(stack: Operands, dtype: torch.dtype) -> GroupedLinear:
    scheme, name = stack.scheme, dtype_name(dtype)
    groups, n, k = scheme.weights.value_shape(*stack.data.shape)
    return GroupedLinear(n, k, scheme.activations or name, scheme.weights, None, name, groups=groups)


def _multiply(op: GroupedLinear, x: Sequence[Tensor], stack: Operands, ends: Tensor) -> Tensor:
    if x[0].shape[1:] != (op.k,):
        raise ValueError(f"the experts take rows of {op.k} values, not the shape {tuple(x[0].shape)}")
    w = (stack.data, stack.scale, stack.tensor_scale)[: len(stack.scheme.weights.parts)]
    return _call(op, (len(x[0]),), *x, *w, ends)[0]


def multiply(x: Tensor, stack: Operands, ends: Tensor) -> Tensor:
    """The rows of x are sorted by expert."""
    return _multiply(_product(stack, x.dtype), _quantized(x, stack), stack, ends)


def _taken(matrices: Sequence[Tensor], tokens: Tensor) -> list[Tensor]:
    op = TakeRows(tuple((each.shape[1], dtype_name(each.dtype)) for each in matrices))
    return _call(op, (len(tokens), len(matrices[0])), *matrices, tokens)


def _sorted(x: Tensor, stack: Operands, tokens: Tensor) -> Sequence[Tensor]:
    """A token is quantized once for all its experts, unless it shares its scales with a few neighbours."""
    height = stack.scheme.activations and stack.scheme.activations.block[0]
    if height == 1:
        return _taken(_quantized(x, stack), tokens)
    if height:
        return _quantized(_taken([x], tokens)[0], stack)
    data, *scale = _quantized(x, stack)
    return [*_taken([data], tokens), *scale]


def _gate(activation: str, op: GroupedLinear, source: Source | None) -> Formula:
    """The gate of a product's two halves, or of a tensor that holds them. It rounds where torch does."""
    draft, dtype = Draft(), op.out_dtype
    gate, up = (
        draft.put(Step("load" if source else "product", dtype, source=source, start=start))
        for start in (0, op.n // 2)
    )
    draft.do("multiply", draft.activate(activation, gate, dtype), up, dtype=dtype)
    return draft.formula()


@functools.cache
def _fused(
    op: GroupedLinear, activation: str, dynamic: Encoding | None, device: torch.device
) -> tuple[GroupedLinear, Quantize | None]:
    """The gate goes into the product's kernel, or else into the one that quantizes by `dynamic` scales."""
    target = target_of(_device(device))
    if op.n % 16:  # vector loads need each half to start at a multiple of 8
        return op, None
    if gated := op.with_epilogue(_gate(activation, op, None), target):
        return gated, None
    if dynamic is None:
        return op, None
    formula = _gate(activation, op, Source("both", op.out_dtype, op.n))
    return op, Quantize(op.n // 2, op.out_dtype, dynamic).with_prologue(formula, False, target)


def whole_layer(
    x: Tensor, picks: Tensor, shares: Tensor, gate_up: Operands, down: Operands, activation: str
) -> Tensor:
    routing, scheme = route(picks, len(gate_up.data)), down.scheme
    dynamic = None if scheme.is_static or scheme.limit else scheme.activations
    first, quantizer = _fused(_product(gate_up, x.dtype), activation, dynamic, x.device)
    hidden = _multiply(first, _sorted(x, gate_up, routing.tokens), gate_up, routing.ends)
    if not first.is_gated and not quantizer:
        gate, up = hidden.chunk(2, 1)
        hidden = ACTIVATIONS[activation](gate) * up
    operands = _call(quantizer, (len(hidden),), hidden) if quantizer else _quantized(hidden, down)
    y = _multiply(_product(down, x.dtype), operands, down, routing.ends)
    combine = CombineRows(y.shape[1], picks.shape[1], dtype_name(y.dtype), dtype_name(shares.dtype))
    return _call(combine, (len(x), len(y)), y, shares, routing.places)[0]
