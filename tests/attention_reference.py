"""Attention in float64, and operands to try it on."""

import dataclasses

import torch
from support import as_float64

import tvm_fp8 as fp8
from tvm_fp8.runtime.attention import plan_attention, run_attention
from tvm_fp8.runtime.kernels import target_of
from tvm_fp8.runtime.tensors import wrap
from tvm_fp8.schedules.attention.problem import BiasAxes, View
from tvm_fp8.schedules.core.variant import variant_for


def operand(shape, held_as, device, spread=1.0):
    """Its rows differ in size, so a misplaced scale shows. `held_as` is a dtype, or a format and scaling."""
    values = spread * torch.randn(shape, device=device) * (0.5 + torch.rand(*shape[:-1], 1, device=device))
    return values.to(getattr(torch, held_as)) if isinstance(held_as, str) else fp8.quantize(values, *held_as)


def exact(x):
    is_native = not isinstance(x, fp8.QuantizedTensor) or x.data.dtype != torch.uint8
    return as_float64(x) if is_native else x.dequantize().double()


def reference(
    q,
    k,
    v,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    lengths=None,
    bias=None,
    spans=None,
):
    """The result, the same of |v|, and the root of the sum of the squares of its terms."""
    q, k, v = (exact(each).transpose(1, 2) for each in (q, k, v))
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    ends = (torch.full((batch,), keys, device=q.device) if lengths is None else lengths)[:, None, None, None]
    key = torch.arange(keys, device=q.device)
    k, v = (each.where(key[:, None] < ends, 0).repeat_interleave(heads // k.shape[1], 1) for each in (k, v))
    logits = q @ k.mT * (width**-0.5 if scale is None else scale)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    position = ends - queries + torch.arange(queries, device=q.device)[:, None]
    seen = (key <= position if causal or window else key < ends) & (
        key > position - window if window else True
    )
    if spans is not None:
        bias, seen = bias.where(key >= spans[:, :1, None, None], 0), seen & (key < spans[:, 1:, None, None])
    logits = logits if bias is None else logits + bias.double()
    extra = torch.full((heads,), -1e300, device=q.device, dtype=q.dtype) if sinks is None else sinks.double()
    logits = torch.cat(
        [logits.where(seen, -torch.inf), extra[:, None, None].expand(batch, -1, queries, 1)], -1
    )
    weights = logits.softmax(-1)[..., :-1]
    results = weights @ v, weights @ v.abs(), (weights.square() @ v.square()).sqrt()
    return [each.transpose(1, 2) for each in results]


def weight_rounding(q, k, v, got, in_fp8):
    """The relative error of a weight on its way to the tensor cores."""
    if not got.is_cuda or getattr(v, "dtype", None) == torch.float32:
        return 2**-17
    return 2**-4 if in_fp8 else 2**-8


def assert_attention(got, q, k, v, in_fp8=False, **options):
    """Each element, within what rounding its weights can cost: at worst, and as errors that are independent.

    `in_fp8` is for the kernel that rounds the weights to e4m3.
    """
    expected, magnitudes, spread = reference(q, k, v, **options)
    step, rounding = weight_rounding(q, k, v, got, in_fp8), torch.finfo(got.dtype)
    summing = magnitudes * (2**-7 if in_fp8 else 2**-14 if got.is_cuda else 2**-17)
    allowed = step * torch.minimum(magnitudes, 4 * spread) + summing
    allowed += expected.abs() * rounding.eps * 0.51 + rounding.smallest_normal * rounding.eps
    assert got.shape == expected.shape
    wrong = ~((got.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}, "
        f"by up to {((got.double() - expected).abs() / allowed).max():.3g} times the limit"
    )


def check(q, k, v, out_dtype="float32", **options):
    got = fp8.attention(q, k, v, out_dtype=out_dtype, **options)
    (choice,) = fp8.explain(fp8.attention, q, k, v, out_dtype=out_dtype, **options)
    assert_attention(
        got, q, k, v, in_fp8="wgmma" in choice.instruction and "k32" in choice.instruction, **options
    )
    return got


def among_nans(x, before, after):
    """The heads of a plain or quantized tensor, with heads of NaN on each side."""
    if isinstance(x, fp8.QuantizedTensor):
        data, scale = among_nans(x.data, before, after), x.scale
        if x.scaling == "row":
            scale = among_nans(scale.view(*x.shape[:3], 1), before, after).view(-1, 1)
        return fp8.QuantizedTensor(data, scale, x.format, x.scaling)
    return torch.nn.functional.pad(x.view(torch.uint8), (0, 0, before, after), value=0xFF).view(x.dtype)


def plan_internal(q, k, v, bias=None, spans=None, margins=None, **options):
    """With the options that only compiled models have. `margins` makes views: it has, for any of "qkv", the
    heads before and after. A bias is broadcast along its axes of 1, but for the batch if it has spans.
    """
    op, *sizes, inputs = plan_attention(q, k, v, **options)
    for name, (before, after) in (margins or {}).items():
        wide = among_nans({"q": q, "k": k, "v": v}[name], before, after)
        parts = {name: wide.data, f"{name}_scale": wide.scale} if name in op.encodings else {name: wide}
        inputs |= {own: wrap(each, own) for own, each in parts.items()}
        op = dataclasses.replace(op, **{f"{name}_view": View(before, before + op.heads_of(name) + after)})
    if bias is not None:
        axes = BiasAxes(bias.shape[0] > 1 or spans is not None, bias.shape[1] > 1, bias.shape[2] > 1)
        op = dataclasses.replace(op, bias=axes, has_spans=spans is not None)
        inputs |= {"bias": wrap(bias, "bias")} | ({} if spans is None else {"spans": wrap(spans, "spans")})
    return op, sizes, inputs


def check_internal(q, k, v, out_dtype="float32", margins=None, **options):
    op, sizes, inputs = plan_internal(q, k, v, out_dtype=out_dtype, margins=margins, **options)
    got = run_attention(op, inputs)
    instruction = variant_for(sizes, op.variants(target_of(inputs["q"].device))).instruction
    assert_attention(got, q, k, v, in_fp8="wgmma" in instruction and "k32" in instruction, **options)
    return got
