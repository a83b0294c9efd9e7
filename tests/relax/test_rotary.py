"""Rotary embedding as models write it becomes one kernel, and gives what torch gives."""

import pytest
import torch
from support import HOPPER, kernels_of
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Rotary
from tvm_fp8.runtime.kernels import run
from tvm_fp8.runtime.tensors import wrap
from tvm_fp8.schedules.attention.problem import View


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def turn(x, cos, sin, rotate=rotate_half):
    width = cos.shape[-1]
    if width == x.shape[-1]:
        return x * cos + rotate(x) * sin
    return torch.cat([sin * rotate(x[..., :width]) + cos * x[..., :width], x[..., width:]], -1)


@pytest.mark.parametrize(
    ("op", "tokens", "positions"),
    [
        (Rotary(5, 128, 128, "bfloat16", "float32", "bfloat16", View(1, 7)), 66, 33),
        (Rotary(3, 80, 20, "float16", "float16", "float32", View(0, 3)), 1, 1),
        (Rotary(1, 7, 6, "float32", "bfloat16", "float16", View(2, 3)), 300, 300),
    ],
)
def test_the_kernel_against_float64(op, tokens, positions, device):
    tensors = {
        name: torch.randn(shape, device=device).to(getattr(torch, dtype))
        for name, (shape, dtype) in op.operands(tokens, positions).items()
    }
    run(op, (tokens, positions), {name: wrap(each, name) for name, each in tensors.items()})
    x = tensors["x"][:, op.view.first_head :][:, : op.heads].double()
    cos, sin = (tensors[name].double().repeat(tokens // positions, 1)[:, None] for name in ("cos", "sin"))
    rounding = torch.finfo(tensors["out"].dtype).eps
    torch.testing.assert_close(tensors["out"].double(), turn(x, cos, sin), rtol=0.51 * rounding, atol=2**-19)


def test_the_gpu_moves_16_bytes_at_a_time(tmp_path):
    op, target = Rotary(40, 128, 64, "bfloat16", "float32", "bfloat16", View(0, 48)), resolve_target(HOPPER)
    for kernel in kernels_of(build(op.function(op.variants(target)), target), "sm_90a", tmp_path):
        assert kernel.count("LDG.E") == kernel.count("LDG.E.128") > 0
        assert kernel.count("STG.E") == kernel.count("STG.E.128") > 0


def merged(x, rotate=rotate_half, width=16, table=lambda x: x[:1, None, :, 0]):
    """Two heads of q, and one each of k and v. The two halves of a table differ."""
    q, k, v = (each.unflatten(-1, (-1, 16)).transpose(1, 2) for each in x.split([32, 16, 16], -1))
    angles = table(x)[..., None] * torch.arange(1, width + 1)
    cos, sin = angles.cos(), angles.sin()
    q, k = (turn(each, cos, sin, rotate) for each in (q, k))
    return sdpa(q, k, v, enable_gqa=True)


def interleaved_heads(x):
    """As GPT-NeoX stores them, with tokens before heads until attention."""
    q, k, v = x[..., :48].unflatten(-1, (2, 24)).chunk(3, -1)
    angles = x[0, :, :8, None].mT
    q, k = (turn(each, angles.cos(), angles.sin()).transpose(1, 2) for each in (q, k))
    return sdpa(q, k, v.transpose(1, 2))


# Each stands beside the heads of the kernels that it must get.
FORMS = {
    "shared positions": (merged, [3]),
    "own positions, in part": (lambda x: merged(x, width=4, table=lambda x: x[:, None, :, 0]), [3]),
    "interleaved heads": (interleaved_heads, [2]),
    "a table for each sequence alone": (lambda x: merged(x, table=lambda x: x[:, None, :1, 0]), []),
    "the other way round": (lambda x: merged(x, lambda x: torch.cat([x[..., 8:], -x[..., :8]], -1)), []),
    "halves in place": (lambda x: merged(x, lambda x: torch.cat([-x[..., :8], x[..., 8:]], -1)), []),
}


class Forms(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x):
        return torch.cat([FORMS[name][0](x).transpose(1, 2).flatten(2) for name in self.names], -1)


@pytest.mark.parametrize(
    "names", [list(FORMS)[::4], pytest.param(list(FORMS), marks=pytest.mark.slow)], ids=["two", "all"]
)
def test_only_a_rotary_embedding_is_taken_for_one(names, device):
    target, original = "cuda" if device == "cuda" else "llvm", Forms(names)
    model = fp8.compile_model(
        original, None, target, example_inputs=(torch.randn(2, 5, 64),), progress=False, check=False
    )
    found = {each.kernel for each in fp8.explain(model) if each.kernel.startswith("rotary")}
    assert sorted(int(each.split()[3]) for each in found) == sorted(
        n for name in names for n in FORMS[name][1]
    )
    x = torch.randn(3, 11, 64)
    torch.testing.assert_close(
        model(x), original(x.double()).float(), rtol=0, atol=2**-9 if device == "cuda" else 2**-14
    )
