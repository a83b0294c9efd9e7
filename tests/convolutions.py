"""Seeded convolutions, and their values in float64."""

import random

import torch
from references import E2M5
from support import as_float64, assert_linear, encoding

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Convolution, Linear
from tvm_fp8.schedules.core.formula import Draft, Source
from tvm_fp8.schedules.core.operator import Operand
from tvm_fp8.schedules.core.windows import Slide, taps_of

SAME = (Slide(3, before=1, after=1),) * 2
# How the input and the filters are held.
KINDS = {
    "rowwise": (encoding(), encoding()),
    "per-tensor": (encoding("e5m2", "tensor"), encoding("e4m3", "tensor")),
    "bfloat16": ("bfloat16", "bfloat16"),
    "float16": ("float16", "float16"),
    "block": (encoding("e4m3", (1, 128)), encoding("e4m3", (128, 128))),
    "weight-only": ("bfloat16", encoding()),
    "mxfp4": ("bfloat16", encoding("e2m1fn", "mx", packed=True)),
    "mx": (encoding("e4m3", "mx"), encoding("e4m3", "mx")),
    "float32": ("float32", "float32"),
    "custom": (encoding(E2M5), encoding(E2M5)),
}


def patches(x, window):
    """By torch's own `unfold`, from (batch, *image, channels) to (batch, *output, taps * channels)."""
    x = torch.nn.functional.pad(x, (0, 0, *(side for each in window[::-1] for side in each[3:])))
    for axis, each in enumerate(window, 1):
        x = x.unfold(axis, each.reach + 1, each.stride)[..., :: each.dilation]
    return x.movedim(len(window) + 1, -1).flatten(len(window) + 1)


def operator(kind, window, shape, n, out_dtype="float32", has_epilogue=False):
    """The epilogue adds a bias and a residual, and applies relu. To FP8, it then divides by a scale."""
    op = Convolution.of(Linear(n, 0, *KINDS[kind], None, out_dtype), window, Operand(shape, ""))
    if not has_epilogue:
        return op
    draft, is_fp8 = Draft(), out_dtype.startswith("float8")
    total = draft.do("add", draft.do("product"), draft.load(Source("residual", "bfloat16", n)))
    value = draft.activate("relu", total, "float32" if is_fp8 else out_dtype)
    if is_fp8:
        draft.do("divide", value, draft.load(Source("scale", "float32", 1, True)), dtype=out_dtype)
    return op.with_bias(Operand((n,), "float32")).with_epilogue(draft.formula(), None)


def seeded(seed):
    """An operator, and the shape of its input."""
    draw = random.Random(seed)
    kind = [*KINDS, *list(KINDS)[:3]][seed % (len(KINDS) + 3)]
    window = tuple(
        Slide(*map(draw.choice, ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2, 4], [0, 1, 3], [0, 1, 2, 6])))
        for _ in range(draw.choice([1, 2, 2]))
    )
    image = [
        max(1, x.reach + 1 - x.before - x.after) + draw.randrange(200 // 10 ** (len(window) - 1))
        for x in window
    ]
    channels = draw.choice(
        [128, 128, 128, 256, 256, 64, 96, 192, 320, 48, 32, 8, 6, *[1, 3] * (kind != "mxfp4")]
    )
    shape, n = (draw.choice([1, 2, 5]), *image, channels), draw.choice([8, 48, 64, 128, 144, 272, 320, 1, 7])
    has_epilogue = draw.random() < 0.5
    out_dtype = draw.choice(["float32", "bfloat16", "float16", *["float8_e4m3fn"] * has_epilogue])
    return operator(kind, window, shape, n, out_dtype, has_epilogue), shape


def _held(values, held_as):
    if isinstance(held_as, str):
        return values.to(getattr(torch, held_as))
    return fp8.quantize(values, held_as.format, held_as.scaling, packed=held_as.packed)


def _arguments(tensor):
    if not isinstance(tensor, fp8.QuantizedTensor):
        return [tensor]
    return [
        tensor.data,
        tensor.scale if tensor.scale.dtype == torch.float32 else tensor.scale.view(torch.uint8),
    ]


def check(op, shape, variants, device, target_of=None):
    """Pixels differ in size, so that a scale from the wrong one shows. Rows past the output must stay."""
    x = _held(
        torch.randn(shape, device=device) * 4 ** torch.randn(*shape[:-1], 1, device=device).clamp(-1, 1), op.x
    )
    w = _held(torch.randn(op.n, taps_of(op.window) * shape[-1], device=device), op.w)
    rows = patches(as_float64(x), op.window).flatten(0, -2)
    inputs, is_fp8 = [*_arguments(x), *_arguments(w)], "out" in op.formats
    bias, residual = torch.randn(op.n, device=device), torch.randn(len(rows), op.n, device=device).bfloat16()
    scale = torch.full((1, 1), 0.3, device=device)
    inputs += [bias, residual, *[scale] * is_fp8] if op.epilogue else []
    out = torch.full((len(rows) + 3, op.n), torch.nan, device=device).to(getattr(torch, op.out_dtype))
    build(
        op.function(variants),
        target_of() if target_of else resolve_target({"cpu": "llvm"}.get(device, device)),
    )(*inputs, out[:-3])
    assert out[-3:].float().isnan().all()
    truncates = device == "cuda" and isinstance(x, fp8.QuantizedTensor)
    if not op.epilogue:
        assert_linear(out[:-3], rows, w, truncates=truncates)
    elif not is_fp8:
        assert_linear(out[:-3], rows, w, bias + residual.double(), truncates=truncates, activation="relu")
    else:  # an error in the sum may carry a value to the next code
        w = as_float64(w)
        total, error = (
            rows @ w.T + bias + residual,
            (rows.abs() @ w.abs().T + 8) * 2 ** (-10 if truncates else -19),
        )
        low, high = (
            ((total + x).relu() / scale).clamp(max=448).to(out.dtype).float() for x in (-error, error)
        )
        assert ((low <= out[:-3].float()) & (out[:-3].float() <= high)).all()
