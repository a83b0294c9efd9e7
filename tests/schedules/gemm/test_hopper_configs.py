"""The Hopper kernels in configs that the default choice may not reach, at the corners of their pipelines."""

import pytest
import torch
from support import assert_linear, needs_hopper

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.runtime.linear import plan_linear
from tvm_fp8.schedules.gemm.hopper import swapped, transposed, wide

pytestmark = [pytest.mark.gpu, needs_hopper]


def check(variant_of, n, k, x_dtype, out_dtype, accumulate="float32", blocks=False, residual_dtype=None):
    x_as, w_as = ((1, 128), (128, 128)) if blocks else ("row", "row")
    w, bias = fp8.quantize(torch.randn(n, k, device="cuda"), scaling=w_as), torch.randn(n, device="cuda")
    kernel = None
    for m in (1, 17, 128, 129, 700):
        x = torch.randn(m, k, device="cuda") * torch.rand(m, 1, device="cuda")
        x = fp8.quantize(x, scaling=x_as) if x_dtype is None else x.to(x_dtype)
        residual = torch.randn(m, n, device="cuda", dtype=residual_dtype) * 8 if residual_dtype else None
        op, _, inputs = plan_linear(x, w, bias, out_dtype, accumulate, residual=residual)
        kernel = kernel or build(op.function([variant_of(op)]), resolve_target("cuda"))
        out = torch.full((m + 3, n), float("nan"), dtype=out_dtype, device="cuda")
        kernel(*(tensor.value for tensor in inputs.values()), out[:m])
        assert_linear(out[:m], x, w, bias, fast=accumulate == "fast", residual=residual)
        assert out[m:].isnan().all()


@pytest.mark.parametrize("tile_n", wide.WIDTHS)
@pytest.mark.parametrize(
    ("k", "out_dtype", "accumulate", "blocks"),
    [
        (48, torch.float32, "float32", False),
        (1296, torch.bfloat16, "float32", False),
        (1296, torch.float16, "fast", False),
        (48, torch.float32, "fast", False),
        (2320, torch.bfloat16, "float32", True),
        (144, torch.float32, "float32", True),
    ],
)
def test_wide(tile_n, k, out_dtype, accumulate, blocks):
    few_sms = 4  # so that each block walks through several tiles
    config = wide.Config(tile_n)
    check(lambda op: wide.variant(op.gemm, config, few_sms), 600, k, None, out_dtype, accumulate, blocks)


@pytest.mark.parametrize("tile_n", wide.WIDTHS)
@pytest.mark.parametrize(
    ("n", "k", "dtypes", "accumulate", "blocks"),
    [
        (600, 784, (torch.bfloat16, torch.bfloat16), "float32", False),
        (600, 48, (torch.float32, torch.float16), "fast", False),
        (264, 400, (torch.float16, torch.float32), "float32", True),
    ],
)
def test_wide_with_a_residual(tile_n, n, k, dtypes, accumulate, blocks):
    config, (residual_dtype, out_dtype) = wide.Config(tile_n), dtypes
    check(
        lambda op: wide.variant(op.gemm, config, 2), n, k, None, out_dtype, accumulate, blocks, residual_dtype
    )


def test_wide_with_a_residual_whose_rows_tma_cannot_read():
    config = wide.Config(192)
    check(
        lambda op: wide.variant(op.gemm, config, 2),
        260,
        48,
        None,
        torch.float32,
        residual_dtype=torch.float16,
    )


@pytest.mark.parametrize(
    "config", [(64, 16, 1, 4, 1), (64, 16, 8, 2, 2), (128, 32, 2, 1, 1), (64, 64, 4, 1, 2)], ids=str
)
@pytest.mark.parametrize(
    ("x_dtype", "blocks"),
    [(None, False), (None, True), (torch.float16, False), (torch.bfloat16, True), (torch.float32, False)],
)
def test_swapped(config, x_dtype, blocks):
    config = swapped.Config(*config)
    check(lambda op: swapped.variant(op.gemm, config), 203, 2704, x_dtype, torch.float32, blocks=blocks)


@pytest.mark.parametrize("config", [(128, 2), (208, 2, 4), (256, 2, 32, 1), (192, 1, 2, 1)], ids=str)
@pytest.mark.parametrize(
    ("accumulate", "blocks", "residual_dtype"),
    [("float32", False, torch.bfloat16), ("fast", False, None), ("float32", True, None)],
)
def test_wide_with_a_split_another_order_or_one_slot(config, accumulate, blocks, residual_dtype):
    config, how = wide.Config(*config), (torch.bfloat16, accumulate, blocks, residual_dtype)
    check(lambda op: wide.variant(op.gemm, config, 4), 600, 2448, None, *how)


@pytest.mark.parametrize("tokens", transposed.TOKENS)
@pytest.mark.parametrize(
    ("k", "x_dtype", "out_dtype", "residual_dtype"),
    [
        (48, torch.bfloat16, torch.float32, None),
        (1296, torch.float16, torch.bfloat16, torch.float16),
        (1296, None, torch.float16, None),
    ],
)
def test_transposed(tokens, k, x_dtype, out_dtype, residual_dtype):
    config = transposed.Config(tokens, group_m=2)
    check(
        lambda op: transposed.variant(op.gemm, config, 4),
        602,
        k,
        x_dtype,
        out_dtype,
        residual_dtype=residual_dtype,
    )


@pytest.mark.parametrize("tokens", swapped.HALF_TILES)
@pytest.mark.parametrize("split", [1, 2])
def test_swapped_with_half_tiles(tokens, split):
    config = swapped.Config(128, tokens, split, 1)
    check(lambda op: swapped.variant(op.gemm, config), 203, 2704, None, torch.bfloat16)
