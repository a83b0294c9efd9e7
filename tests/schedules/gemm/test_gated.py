"""Hopper's kernels with an epilogue that combines the two halves of a product, as SwiGLU does."""

import dataclasses

import pytest
import torch
from support import HOPPER, as_float64, encoding, kernels_of, needs_hopper

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.runtime.linear import plan_linear
from tvm_fp8.schedules.core.formula import Draft, Step
from tvm_fp8.schedules.core.variant import variant_for
from tvm_fp8.schedules.gemm.hopper import heuristics, swapped, transposed, wide


def with_gate(op):
    draft = Draft()
    gate = draft.activate("silu", draft.do("product"))
    draft.do("multiply", gate, draft.put(Step("product", start=op.n // 2)), dtype=op.out_dtype)
    return dataclasses.replace(op, epilogue=draft.formula())


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("config", [transposed.Config(192), swapped.Config(64, 16, 2, 2, 2, 2)], ids=str)
def test_with_scales_that_change_along_k(config):
    w = fp8.quantize(
        torch.randn(656, 1312, device="cuda") * torch.rand(656, 1, device="cuda"),
        "e2m1fn",
        "nvfp4",
        packed=True,
    )
    x, out = torch.randn(200, 1312, device="cuda").bfloat16() / 16, torch.empty(200, 328, device="cuda")
    op, m, inputs = plan_linear(x, w)
    op = with_gate(op)
    kernel = build(op.function([heuristics.variant(op.gemm, config, 4)]), resolve_target("cuda"))
    kernel(*(inputs[name].argument(*op.operands(m)[name]) for name in inputs), out)
    gate, up = (x.double() @ as_float64(w).T).chunk(2, 1)
    torch.testing.assert_close(out.double(), torch.nn.functional.silu(gate) * up, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("config", "x_dtype", "out_dtype", "accumulate"),
    [
        *((wide.Config(tile_n), None, torch.bfloat16, "float32") for tile_n in (128, 160, 192, 224, 256)),
        (wide.Config(192, split=2), None, torch.bfloat16, "float32"),
        (transposed.Config(256), torch.bfloat16, torch.bfloat16, "float32"),
        (transposed.Config(128), torch.float16, torch.float32, "float32"),
        (wide.Config(160), None, torch.float32, "fast"),
        (wide.Config(256), None, torch.float16, "fast"),
        (swapped.Config(64, 16, 1, 2, 2), None, torch.bfloat16, "float32"),
        (swapped.Config(64, 64, 4, 1, 2), None, torch.float32, "float32"),
        (swapped.Config(128, 128, 1, 1, 1), torch.bfloat16, torch.bfloat16, "float32"),
        (swapped.Config(64, 32, 2, 1, 1), torch.float32, torch.float32, "float32"),
    ],
    ids=str,
)
def test_against_float64(config, x_dtype, out_dtype, accumulate):
    (n, k), kernel = (2 * 328, 1296), None
    w = fp8.quantize(torch.randn(n, k, device="cuda") * torch.rand(n, 1, device="cuda") * k**-0.5)
    bias = torch.randn(n, device="cuda")
    for m in (1, 17, 129, 700):
        x = torch.randn(m, k, device="cuda") * 3
        x = fp8.quantize(x) if x_dtype is None else x.to(x_dtype)
        op, _, inputs = plan_linear(x, w, bias, out_dtype, accumulate)
        op = with_gate(op)
        kernel = kernel or build(
            op.function([heuristics.variant(op.gemm, config, 4)]), resolve_target("cuda")
        )
        out = torch.full((m + 3, n // 2), torch.nan, dtype=out_dtype, device="cuda")
        kernel(*(tensor.value for tensor in inputs.values()), out[:m])

        x, exact = as_float64(x), as_float64(w)
        gate, up = (x @ exact.T + bias).chunk(2, 1)
        of_gate, of_up = (x.abs() @ exact.abs().T * (2**-8 if accumulate == "fast" else 2**-10)).chunk(2, 1)
        expected = torch.nn.functional.silu(gate) * up
        allowed = 1.1 * of_gate * up.abs() + gate.abs() * of_up + expected.abs() * torch.finfo(out_dtype).eps
        assert ((out[:m] - expected).abs() <= allowed + 2**-24).all() and out[m:].isnan().all()


def test_it_passes_the_cuda_compiler(tmp_path):
    op = with_gate(Linear(1024, 512, encoding(), encoding(), "float32", "bfloat16"))
    configs = wide.Config(256), swapped.Config(64, 16, 2, 2, 2)
    variants = [heuristics.variant(op.gemm, each, 132).up_to(99 + nth) for nth, each in enumerate(configs)]
    assert len(kernels_of(build(op.function(variants), resolve_target(HOPPER)), "sm_90a", tmp_path)) == 2


@pytest.mark.parametrize(("n", "k"), [(28672, 4096), (37888, 3584)])
def test_a_large_layer_gets_the_widest_tile_for_a_long_prompt(n, k):
    op = with_gate(Linear(n, k, encoding(), encoding(), None, "bfloat16"))
    variants = op.variants(resolve_target(HOPPER))
    assert {variant_for([m], variants).config for m in (1024, 2048, 8192)} == {"hopper_wide tile_n=256"}
