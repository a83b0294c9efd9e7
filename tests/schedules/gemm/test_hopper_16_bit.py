"""Hopper's parts with two 16-bit operands, which attention and layers that stay wide need."""

import pytest
import torch
from support import HOPPER, assert_linear, kernels_of, needs_hopper

from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.schedules.gemm.hopper import swapped, wide


def test_they_compile_to_wgmma_with_no_spills(tmp_path):
    op, target = Linear(4096, 4096, "bfloat16", "bfloat16", "bfloat16", "bfloat16"), resolve_target(HOPPER)
    variants = op.variants(target)
    assert {each.family for each in variants} == {"hopper_swapped", "hopper_wide", "hopper_transposed"}
    kernels = kernels_of(build(op.function([variants[0], variants[-1]]), target), "sm_90a", tmp_path)
    assert len(kernels) == 2 and all("HGMMA" in code and "UTMALDG" in code for code in kernels)


def test_two_different_16_bit_types_go_to_mma_and_say_why():
    variant = Linear(64, 64, "float16", "bfloat16", None, "float32").variants(resolve_target(HOPPER))[0]
    assert variant.family.startswith("mma") and "do not multiply float16 by bfloat16" in variant.declined


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", "bfloat16"), ("sm_89", "float16")])
def test_older_cards_multiply_them_by_mma(arch, dtype, tmp_path):
    op, target = (
        Linear(4096, 4096, dtype, dtype, None, "float32"),
        resolve_target({"kind": "cuda", "arch": arch}),
    )
    (code,) = kernels_of(build(op.function(op.variants(target)[-1:]), target), arch, tmp_path)
    assert "HMMA.16816.F32" in code and ("HMMA.16816.F32.BF16" in code) == (dtype == "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "dtype", "k"), [("sm_80", "bfloat16", 776), ("sm_89", "float16", 203)])
def test_they_are_right_on_older_cards(arch, dtype, k, older_gpu):
    op, target, like = Linear(331, k, dtype, dtype, dtype, "float32"), older_gpu(arch), getattr(torch, dtype)
    kernel = build(op.function(op.variants(target)), target)
    w, bias = (torch.randn(shape, device="cuda", dtype=like) for shape in ((331, k), (331,)))
    for m in (1, 17, 129, 700, 20000):
        x, out = torch.randn(m, k, device="cuda", dtype=like), torch.randn(m, 331, device="cuda")
        kernel(x, w, bias, out)
        assert_linear(out, x, w, bias)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("dtype", "k"), [("float16", 1304), ("bfloat16", 2056)])
@pytest.mark.parametrize(
    "config",
    [*map(wide.Config, (64, 160, 256)), swapped.Config(64, 16, 4, 2, 2), swapped.Config(128, 64, 1, 1)],
    ids=str,
)
def test_they_are_right(config, dtype, k):
    op, few_sms = Linear(600, k, dtype, dtype, "float32", dtype), 4
    is_wide = isinstance(config, wide.Config)
    variant = wide.variant(op.gemm, config, few_sms) if is_wide else swapped.variant(op.gemm, config)
    kernel, like = build(op.function([variant]), resolve_target("cuda")), getattr(torch, dtype)
    w, bias = torch.randn(600, k, device="cuda", dtype=like), torch.randn(600, device="cuda")
    for m in (1, 129, 700):
        x, out = (torch.randn(m, width, device="cuda", dtype=like) for width in (k, 600))
        kernel(x, w, bias, out)
        assert_linear(out, x, w, bias)
