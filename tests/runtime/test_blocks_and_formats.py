"""`quantize` and `linear` in every kind of format and scaling."""

import gfloat.block
import gfloat.formats
import numpy as np
import pytest
import torch
import tvm
from references import E2M5, E5M6, NF4, POSIT8, UE5M3, decoded, name_of, rounded
from support import assert_linear, assert_same_floats

import tvm_fp8 as fp8

RANDOM = np.random.default_rng(0)


def uneven(rows, columns):
    """Magnitudes differ along both axes, so that a misplaced scale shows."""
    sizes = np.exp(RANDOM.standard_normal((rows, 1))) * np.exp(RANDOM.standard_normal(columns))
    return torch.from_numpy((RANDOM.standard_normal((rows, columns)) * sizes).astype(np.float32))


def by_blocks(x, fmt, scaling):
    """The scales and the dequantized values that `quantize` must give."""
    height, width = {"row": (1, x.shape[1]), "tensor": x.shape}.get(scaling, scaling)
    largest = np.maximum.reduceat(np.abs(x), range(0, x.shape[0], height), 0)
    largest = np.maximum.reduceat(largest, range(0, x.shape[1], width), 1)
    scales = np.maximum(largest / np.float32(fmt.max), np.float32(2.0**-126))
    each = scales.repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
    return scales, rounded(x / each, fmt) * each


@pytest.mark.parametrize(
    ("fmt", "scaling", "dtype", "k"),
    [
        ("e4m3", (1, 128), torch.bfloat16, 520),
        ("e4m3", (128, 128), torch.float32, 320),
        ("e5m2", (3, 5), torch.float16, 67),
        ("e4m3fnuz", (1, 1), torch.float32, 9),
        ("e2m1fn", (1, 16), torch.float32, 80),
        ("e3m2fn", (1000, 1), torch.float32, 40),
        ("bfloat16", "row", torch.float32, 40),
        ("tf32", (1, 4096), torch.float16, 40),
        (E2M5, "row", torch.float32, 603),
        (E5M6, "tensor", torch.bfloat16, 48),
        (NF4, (1, 64), torch.float32, 200),
        (POSIT8, (2, 24), torch.float32, 72),
    ],
    ids=name_of,
)
def test_quantize_and_linear(fmt, scaling, dtype, k, device):
    w, bias = fp8.quantize(uneven(133, k).to(device, dtype), fmt, scaling), torch.randn(133, device=device)
    for m in (1, 5, 261):
        x = uneven(m, k).to(dtype)
        q = fp8.quantize(x.to(device), fmt, scaling)
        scales, values = by_blocks(x.float().numpy(), fp8.get_format(fmt), scaling)
        np.testing.assert_array_equal(q.scale.cpu(), scales)
        assert_same_floats(q.dequantize().cpu(), values)
        is_wgmma = fp8.explain(fp8.linear, q, w)[0].instruction.startswith("wgmma")
        assert_linear(fp8.linear(q, w, bias), q.dequantize(), w.dequantize(), bias, truncates=is_wgmma)


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("e4m3", gfloat.formats.format_info_mxfp8_e4m3),
        ("e5m2", gfloat.formats.format_info_mxfp8_e5m2),
        ("e2m3fn", gfloat.formats.format_info_mxfp6_e2m3),
        ("e2m1fn", gfloat.formats.format_info_mxfp4_e2m1),
    ],
    ids=name_of,
)
def test_mx_is_that_of_the_specification(name, info, device):
    x = uneven(6, 72) * torch.tensor([0, 1e-42, 1e-36, 1, 3, 1e35])[:, None]
    q = fp8.quantize(x.to(device), name, "mx")
    assert q.scale.dtype == torch.float8_e8m0fnu and q.scale.shape == (6, 3)
    blocks = np.pad(x.double().numpy(), [(0, 0), (0, 24)]).reshape(-1, 32)
    expected = [gfloat.block.quantize_block(info, block, gfloat.block.compute_scale_amax) for block in blocks]
    np.testing.assert_array_equal(
        q.dequantize().cpu(), np.reshape(expected, (6, 96))[:, :72].astype(np.float32)
    )
    w = fp8.quantize(uneven(50, 72).to(device), name, "mx")
    for activations in (uneven(m, 72).to(device) for m in (1, 40)):
        assert_linear(fp8.linear(activations, w), activations, w.dequantize())


def test_ragged_blocks_of_given_scales(device):
    scales = torch.tensor([[1.0, 2, 4], [8, 16, 32]], device=device)
    w = fp8.QuantizedTensor(torch.ones(192, 320).to(device, torch.float8_e4m3fn), scales, "e4m3", (128, 128))
    x = fp8.QuantizedTensor(w.data[:1], torch.ones(1, 1, device=device))
    assert fp8.linear(x, w).tolist() == [[640] * 128 + [5120] * 64]


@pytest.mark.parametrize(("fmt", "scaling"), [("e4m3", "mx"), ("e2m1fn", "mx"), (NF4, (1, 32))], ids=name_of)
def test_nan_or_infinity_shows_in_its_own_block_and_in_no_other(fmt, scaling, device):
    x = uneven(6, 72).to(device)
    clean, spoiled = fp8.quantize(x, fmt, scaling).dequantize(), torch.zeros_like(x, dtype=torch.bool)
    x[1, 40], x[4, 71] = float("nan"), float("inf")
    spoiled[1, 32:64] = spoiled[4, 64:] = True
    got = fp8.quantize(x, fmt, scaling).dequantize()
    assert torch.equal(~got.isfinite(), spoiled) and torch.equal(got[~spoiled], clean[~spoiled])


def test_a_format_with_no_sign_does_not_hide_a_negative_value():
    got = fp8.quantize(np.array([[1, 2], [1, -2]], np.float32), UE5M3).dequantize()
    assert np.allclose(got[0], [1, 2]) and np.isnan(got[1]).all()


@pytest.mark.parametrize("shape", [(0, 72), (3, 0)])
def test_empty_tensors(shape, device):
    q = fp8.quantize(torch.empty(shape, device=device), "e4m3", "mx")
    assert q.dequantize().shape == shape and not fp8.linear(q, q).any()


def test_a_look_alike_is_never_read_as_the_tensor_cores_format(device):
    x = torch.randint(-4, 5, (32, 128)).float().to(device)
    q = fp8.QuantizedTensor(x.to(torch.float8_e4m3fnuz), torch.ones(32, 1, device=device), "e4m3fnuz")
    assert torch.equal(fp8.linear(q, q), x @ x.T)
    with pytest.raises(TypeError, match="data is float8_e4m3fnuz"):
        fp8.QuantizedTensor(q.data, q.scale, "e4m3")


def test_data_has_the_librarys_dtype_or_else_is_codes():
    x = uneven(6, 72)
    kinds = [fp8.quantize(each, "e2m1fn", "mx") for each in (x.numpy(), x, tvm.runtime.tensor(x.numpy()))]
    assert [str(q.data.dtype) for q in kinds] == ["float4_e2m1fn", "torch.uint8", "uint8"]
    by_hand = (
        decoded(kinds[1].data.numpy(), kinds[0].format) * kinds[0].scale.astype("f4").repeat(32, 1)[:, :72]
    )
    assert_same_floats(kinds[2].dequantize().numpy(), by_hand)


@pytest.mark.parametrize("scaling", [(0, 128), (1, 2**20), (1.0, 128), (1, 2, 3), "1x128", None])
def test_a_bad_block_is_named(scaling):
    with pytest.raises(ValueError, match="scaling must be"):
        fp8.quantize(np.ones((2, 4), np.float32), scaling=scaling)
