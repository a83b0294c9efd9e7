"""The benchmark's MLP block, kernel by kernel, against float64 and torch's own FP8 cast.

Each kernel is judged on the inputs that it got, so a rounding that tips in one cannot excuse the next.
"""

import pytest
import torch
from support import torch_quantize
from torch.nn import functional as F
from tvm import relax

from tvm_fp8.bench.fused import compiled_mlp


def assert_quantized(data, scale, exact, in_bfloat16):
    # Half a step of e4m3, after at most two roundings to bfloat16.
    assert ((data * scale - exact).abs() <= exact.abs() * (2**-4 + 2**-7) + scale * 2**-10).all()
    torch.testing.assert_close(448 * scale, exact.abs().amax(1, keepdim=True), rtol=2**-7, atol=0)
    assert (torch_quantize(in_bfloat16)[0].double() == data.cpu()).double().mean() > 0.999


def product_and_error(x, weight):
    data, scale = torch_quantize(weight)
    product = x @ (data.cuda().double() * scale.cuda()).T
    return product, 2**-8 * (product.abs() + product.abs().mean())


@pytest.mark.gpu
def test_each_kernel_of_the_block():
    (norm, gate, up, down), machine, stored = compiled_mlp()
    calls = []

    def keep(_, name, is_before, __, *args):
        if name.startswith("tvm_fp8_kernel") and not is_before:
            calls.append([torch.from_dlpack(each).double() for each in args if hasattr(each, "dtype")])
        return relax.VMInstrumentReturnKind.NO_OP

    machine.set_instrument(keep)
    compiled_mlp.cache_clear()  # a benchmark must not get the instrumented machine
    for m in (1, 16, 2048):
        calls.clear()
        x = torch.randn(m, len(norm), device="cuda", dtype=torch.bfloat16)
        result = torch.from_dlpack(machine["main"](x, *stored))
        (*_, normal, normal_scale), (*_, wide), (*_, gated, gated_scale), _ = calls

        exact = F.rms_norm(x.double(), norm.shape, norm.double(), 1e-5)
        assert_quantized(normal, normal_scale, exact, exact.bfloat16())
        (left, of_left), (right, of_right) = (product_and_error(normal * normal_scale, w) for w in (gate, up))
        # SiLU's slope is at most 1.1. It and the product with it are each rounded to bfloat16.
        expected, carried = F.silu(left) * right, 1.1 * of_left * (right.abs() + of_right)
        allowed = carried + F.silu(left).abs() * of_right + 2**-7 * expected.abs()
        assert ((wide - expected).abs() <= allowed).all()
        assert_quantized(gated, gated_scale, wide, wide.bfloat16())
        product, error = product_and_error(gated * gated_scale, down)
        assert ((result - product - x).abs() <= error + 2**-8 * (product + x).abs()).all()
