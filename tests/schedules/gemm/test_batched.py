"""Batched matmuls on wgmma, from TE and from Relax."""

import random

import numpy as np
import pytest
import torch
from support import HOPPER, kernels_of, needs_hopper, relax_module, run_relax, variable
from tvm import te, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.gemm.hopper import swapped, wide
from tvm_fp8.schedules.rules.matmul import recognised

E4M3 = "float8_e4m3fn"
BATCH, M = tirx.Var("batch", "int64"), tirx.Var("m", "int64")


def in_te(batch, m, n, k, a_dtype=E4M3, out_dtype="bfloat16"):
    """With a scale for each row of each operand, a bias that the batch shares, and a residual."""
    a, b = te.placeholder((batch, m, k), a_dtype), te.placeholder((batch, n, k), E4M3)
    a_scale, b_scale = te.placeholder((batch, m)), te.placeholder((batch, n))
    bias, residual, depth = (
        te.placeholder((n,), "float16"),
        te.placeholder((batch, m, n)),
        te.reduce_axis((0, k)),
    )
    total = te.compute(
        (batch, m, n),
        lambda z, i, j: te.sum(a[z, i, depth].astype("float32") * b[z, j, depth].astype("float32"), depth),
    )

    def finished(z, i, j):
        value = total[z, i, j] * a_scale[z, i] * b_scale[z, j] + bias[j].astype("float32") + residual[z, i, j]
        return value.astype(out_dtype)

    return te.create_prim_func([a, b, a_scale, b_scale, bias, residual, te.compute(total.shape, finished)])


def integers(*shape):
    return torch.randint(-3, 4, shape, device="cuda").float()


def check(kernel, batch, m, n, k, a_dtype=E4M3, out_dtype="bfloat16"):
    """Small integers and powers of two make every sum exact."""
    a, b, bias, residual = integers(batch, m, k), integers(batch, n, k), integers(n), integers(batch, m, n)
    a_scale, b_scale = 2 ** integers(batch, m), 2 ** integers(batch, n)
    out = torch.full((batch + 1, m, n), torch.nan, dtype=getattr(torch, out_dtype), device="cuda")
    operands = a.to(getattr(torch, a_dtype)), b.to(torch.float8_e4m3fn)
    kernel(*operands, a_scale, b_scale, bias.half(), residual, out[:batch])
    expected = a.double() @ b.double().mT * a_scale[..., None] * b_scale[:, None] + bias + residual
    assert torch.equal(out[:batch], expected.to(out.dtype)) and out[batch].isnan().all()


def in_relax(a_shape, b_shape, axes):
    params = [variable("a", a_shape, E4M3), variable("b", b_shape, E4M3)]
    return relax_module(params, lambda a, b: R.nn.relu(R.matmul(a, R.permute_dims(b, axes), "float32")))


@pytest.mark.parametrize(
    "program",
    [
        lambda: in_te(16, 1024, 1024, 4096),
        lambda: in_te(BATCH, M, 264, 256),
        lambda: in_relax((16, 1024, 4096), (16, 1024, 4096), [0, 2, 1]),
    ],
    ids=["te", "te with free sizes", "relax"],
)
def test_it_compiles_to_wgmma_with_a_tensor_map_of_three_axes(program, tmp_path):
    executable = fp8.compile(program(), HOPPER)
    choices, kernels = fp8.explain(executable), kernels_of(executable, "sm_90a", tmp_path)
    assert len(kernels) == len(choices) and any(each.schedule.startswith("hopper_wide") for each in choices)
    assert all("QGMMA" in code and "UTMALDG.3D" in code for code in kernels)


def test_an_epilogue_lists_what_it_can_fetch_ahead():
    loads = recognised(in_te(BATCH, M, 264, 256), None).gemm.epilogue.loads
    assert [each.kind for each in loads] == ["row", "column", "column", "auxiliary"]


def test_a_load_that_may_lie_outside_its_tensor_stays_behind_its_guard():
    a, short, k = te.placeholder((32, 32), E4M3), te.placeholder((16,)), te.reduce_axis((0, 32))
    total = te.compute(
        (32, 32), lambda i, j: te.sum(a[i, k].astype("float32") * a[j, k].astype("float32"), k)
    )
    out = te.compute((32, 32), lambda i, j: total[i, j] + tirx.if_then_else(j < 16, short[j], 0.0))
    assert not recognised(te.create_prim_func([a, short, out]), None).gemm.epilogue.loads


def test_too_many_axes_of_a_batch_go_to_mma_and_say_why():
    (choice,) = fp8.explain(
        fp8.compile(in_relax((2, 2, 2, 2, 8, 32), (2, 2, 2, 2, 8, 32), [0, 1, 2, 3, 5, 4]), HOPPER)
    )
    assert choice.schedule.startswith("mma") and "3 axes of a batch" in choice.declined


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("a_dtype", [E4M3, "bfloat16", "float32"])
def test_any_batch_and_any_m(a_dtype):
    executable, draw = fp8.compile(in_te(BATCH, M, 264, 400, a_dtype), "cuda"), random.Random(0)
    shapes = [(draw.randint(1, 40), int(900 ** draw.random())) for _ in range(20)]
    for batch, m in [(1, 1), (3, 129), (40, 1000), *shapes]:
        check(executable, batch, m, 264, 400, a_dtype)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("out_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "config",
    [*map(wide.Config, wide.WIDTHS), swapped.Config(64, 16, 4, 2, 2), swapped.Config(128, 64, 1, 1)],
    ids=str,
)
def test_each_config_at_the_edges_of_each_matrix(config, out_dtype):
    op, few_sms = recognised(in_te(BATCH, M, 600, 1296, out_dtype=out_dtype), None), 4
    is_wide = isinstance(config, wide.Config)
    variant = wide.variant(op.gemm, config, few_sms) if is_wide else swapped.variant(op.gemm, config)
    kernel = build(op.function([variant]), resolve_target("cuda"))
    for batch, m in ((1, 17), (5, 1), (3, 128), (4, 300)):
        check(kernel, batch, m, 600, 1296, out_dtype=out_dtype)


@pytest.mark.gpu
@needs_hopper
def test_more_batches_than_a_grids_y_takes():
    check(fp8.compile(in_te(BATCH, 2, 8, 16), "cuda"), 70_000, 2, 8, 16)


RELAX_SHAPES = [
    ((3, 200, 64), (3, 48, 64), [0, 2, 1]),
    ((2, 3, 150, 64), (2, 1, 48, 64), [0, 1, 3, 2]),  # heads that share their keys
    ((2, 3, 150, 64), (2, 48, 3, 64), [0, 2, 3, 1]),  # keys as (batch, tokens, heads, width)
    ((2, 3, 2, 9, 64), (2, 3, 2, 48, 64), [0, 1, 2, -1, -2]),
    ((150, 64), (3, 48, 64), [0, 2, 1]),
    ((64,), (3, 48, 64), [0, 2, 1]),
    ((1, 150, 64), (1, 48, 64), [0, 2, 1]),
]


@pytest.mark.parametrize(("a_shape", "b_shape", "axes"), RELAX_SHAPES, ids=str)
def test_relax_broadcasts_and_permutes_as_numpy_does(a_shape, b_shape, axes, target):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape) for shape in (a_shape, b_shape))
    executable = fp8.compile(in_relax(a_shape, b_shape, axes), target)
    got = run_relax(executable, target, a.astype(E4M3), b.astype(E4M3))
    np.testing.assert_array_equal(got, np.maximum(a @ b.transpose(axes), 0))
    if target == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert any("wgmma" in choice.instruction for choice in fp8.explain(executable))
