"""The kernels that pick experts, sort the picks, and move rows there and back, against torch."""

import pytest
import torch
from support import HOPPER, kernels_of

from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import CombineRows, Route, TakeRows, TopK
from tvm_fp8.runtime.kernels import compiled
from tvm_fp8.runtime.tensors import Device


def call(op, sizes, *inputs):
    device, operands = inputs[0].device, list(op.operands(*sizes).values())[len(inputs) :]
    outputs = [torch.full(shape, 77, device=device).to(getattr(torch, dtype)) for shape, dtype in operands]
    compiled(op, Device(device.type))(*inputs, *outputs)
    return outputs


@pytest.mark.parametrize(("columns", "picks"), [(128, 8), (5, 5), (77, 1)])
def test_top_k_is_a_stable_sort(columns, picks, device):
    odd = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 1.0])
    x = torch.cat(
        [torch.randn(150, columns), odd[torch.randint(9, (150, columns))], odd[:, None].expand(9, columns)]
    )
    values, indices = call(TopK(columns, picks), [len(x)], x.to(device))
    expected = x.sort(dim=1, descending=True, stable=True)
    torch.testing.assert_close(values.cpu(), expected.values[:, :picks], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(indices.cpu(), expected.indices[:, :picks])


@pytest.mark.parametrize(("experts", "top", "dtype"), [(128, 8, "int64"), (3, 1, "int32")])
def test_routing_is_a_stable_sort_with_bad_picks_last(experts, top, dtype, device):
    for tokens in (0, 1, 33, 128, 129, 5000):
        picks = torch.randint(-1, experts + 2, (tokens * top,), dtype=getattr(torch, dtype), device=device)
        picks[-1:] += 2**32 * (dtype == "int64")
        ends, sources, places = call(Route(experts, top, dtype), [len(picks)], picks)
        groups = torch.where((picks < 0) | (picks >= experts), experts, picks)
        order = groups.argsort(stable=True)
        assert ends.tolist() == groups.bincount(minlength=experts + 1).cumsum(0)[:-1].tolist()
        assert sources.tolist() == (order // top).tolist() and places.tolist() == order.argsort().tolist()


@pytest.mark.parametrize(("width", "dtype"), [(4112, "float8_e4m3fn"), (37, "bfloat16"), (6, "float32")])
def test_rows_are_taken_with_their_scales(width, dtype, device):
    x, scales = (
        torch.randn(9, width, device=device).to(getattr(torch, dtype)),
        torch.randn(9, 3, device=device),
    )
    tokens = torch.randint(-2, 12, (50,), dtype=torch.int32, device=device)
    got = call(TakeRows(((width, dtype), (3, "float32"))), [50, 9], x, scales, tokens)
    assert all(
        torch.equal(a.float(), b.float()[tokens.clamp(0, 8)]) for a, b in zip(got, (x, scales), strict=True)
    )


@pytest.mark.parametrize(
    ("width", "top", "dtype"), [(2056, 8, "bfloat16"), (37, 11, "float32"), (6, 1, "float16")]
)
def test_the_weighted_sum(width, top, dtype, device):
    x, shares = (
        torch.randn(7 * top, width, device=device).to(getattr(torch, dtype)),
        torch.rand(7, top, device=device),
    )
    places = torch.randperm(len(x), device=device)
    (got,) = call(CombineRows(width, top, dtype, "float32"), [7, len(x)], x, shares, places.int())
    expected = (x[places].view(7, top, -1).double() * shares[..., None]).sum(1)
    torch.testing.assert_close(got.double(), expected, rtol=0.51 * torch.finfo(x.dtype).eps, atol=1e-6)


@pytest.mark.parametrize(
    "target", [HOPPER, pytest.param({"kind": "cuda", "arch": "sm_80"}, marks=pytest.mark.slow)], ids=str
)
def test_they_pass_the_cuda_compiler(target, tmp_path):
    resolved, matrices = resolve_target(target), ((2048, "float8_e4m3fn"), (3, "uint8"))
    for op in (
        TopK(128, 8),
        Route(128, 8, "int64"),
        TakeRows(matrices),
        CombineRows(2048, 8, "bfloat16", "bfloat16"),
    ):
        variants = op.variants(resolved)
        assert len(kernels_of(build(op.function(variants), resolved), target["arch"], tmp_path)) == len(
            variants
        )
