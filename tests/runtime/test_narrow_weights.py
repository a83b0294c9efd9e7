"""Packed four-bit weights, microscaling and users' formats, in `quantize`, `linear` and `grouped_linear`."""

import gfloat.block
import gfloat.formats
import numpy as np
import pytest
import torch
import tvm
from references import E2M5, NF4, POSIT8, UE5M3, decoded, name_of
from support import as_float64, assert_grouped, assert_linear

import tvm_fp8 as fp8
from tvm_fp8.numerics import reference

INT4 = fp8.Format("int4", values=[*range(8), *range(-8, 0)])
E3M0 = fp8.Format("e3m0", exponent_bits=3, bias=3, special="fn")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def uneven(*shape):
    return torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).mul(0.7).exp()


def narrow(x, fmt, scaling):
    return fp8.quantize(x, fmt, scaling, packed=fp8.get_format(fmt).bits == 4)


@pytest.mark.parametrize(
    ("fmt", "scaling", "k"),
    [
        ("e2m1fn", "nvfp4", 96),
        ("e2m1fn", "nvfp4", 22),
        ("e2m1fn", "mx-up", 72),
        ("e2m1fn", "tensor", 6),
        ("e4m3", "nvfp4", 40),
        (NF4, (2, 64), 200),
    ],
    ids=name_of,
)
def test_quantize_gives_the_bits_of_the_reference(fmt, scaling, k, device):
    x = uneven(9, k)
    x[3, :32] = 0
    got = narrow(x.to(device), fmt, scaling)
    encoding = got._encoding
    expected = reference.quantize(x.numpy(), encoding.format, encoding.block_format)
    codes = reference.pack(expected.codes) if got.packed else expected.codes
    np.testing.assert_array_equal(got.data.view(torch.uint8).cpu(), codes)
    np.testing.assert_array_equal(got.scale.view(getattr(torch, encoding.scale_dtype)).cpu(), expected.scales)
    assert got.shape == x.shape and (scaling != "nvfp4" or got.tensor_scale.item() == expected.tensor_scale)
    values = reference.dequantize(expected, encoding.format, encoding.block_format)
    np.testing.assert_array_equal(got.dequantize().cpu(), values)
    assert not values[3, :16].any()


def test_packed_mxfp4_is_that_of_the_specification(device):
    x, info = uneven(6, 96), gfloat.formats.format_info_mxfp4_e2m1
    blocks = x.double().numpy().reshape(-1, 32)
    expected = [gfloat.block.quantize_block(info, block, gfloat.block.compute_scale_amax) for block in blocks]
    got = narrow(x.to(device), "e2m1fn", "mx")
    np.testing.assert_array_equal(got.dequantize().cpu(), np.reshape(expected, x.shape))


CASES = [
    ("e2m1fn", "nvfp4", BF16, 1312),
    ("e2m1fn", "nvfp4", F16, 512),
    ("e2m1fn", "nvfp4", F32, 22),
    ("e2m1fn", "mx", BF16, 608),
    ("e2m1fn", "mx-up", F16, 96),
    ("e2m1fn", "row", F32, 352),
    ("e4m3", "mx-up", BF16, 1040),
    ("e5m2", "mx", F32, 160),
    ("e4m3fnuz", "row", BF16, 272),
    ("e3m4", (128, 128), F16, 400),
    ("e2m3fn", "mx", BF16, 160),
    (E2M5, "row", BF16, 528),
    (POSIT8, "row", F16, 272),
    (INT4, (1, 128), BF16, 416),
    (INT4, "mx", F32, 224),
    (E3M0, "mx", BF16, 96),
    (NF4, (1, 64), BF16, 352),
]


@pytest.mark.parametrize(("fmt", "scaling", "dtype", "k"), CASES, ids=name_of)
def test_weight_only(fmt, scaling, dtype, k, device):
    w, bias = narrow(uneven(202, k).to(device), fmt, scaling), torch.randn(202, device=device)
    for m in (1, 3, 16, 29, 70, 300, *[2100] * (device == "cuda")):
        x = uneven(m, k).to(device, dtype)
        assert_linear(fp8.linear(x, w, bias), x, w, bias)
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert fp8.explain(fp8.linear, x, w)[0].instruction.startswith("wgmma") == (k % 16 == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("cast", ["shared", "direct"])
@pytest.mark.parametrize(
    ("fmt", "scaling", "dtype", "k"), [CASES[0], CASES[2], CASES[3], CASES[-1]], ids=name_of
)
def test_on_mma(fmt, scaling, dtype, k, cast):
    w, x = narrow(uneven(202, k).cuda(), fmt, scaling), uneven(70, k).to("cuda", dtype)
    assert_linear(fp8.linear(x, w, cast=cast), x, w)


@pytest.mark.parametrize(
    ("fmt", "scaling"), [("e4m3", "mx-up"), ("e2m1fn", "nvfp4"), (E2M5, "row"), (NF4, "row")], ids=name_of
)
def test_with_quantized_activations(fmt, scaling, device):
    w = narrow(uneven(202, 288).to(device), fmt, scaling)
    for m in (1, 29, 300, *[2100] * (device == "cuda")):
        x = narrow(uneven(m, 288).to(device), fmt, scaling)
        assert_linear(fp8.linear(x, w), as_float64(x), w)


@pytest.mark.parametrize(
    ("fmt", "scaling", "dtype", "k"), [CASES[0], CASES[3], CASES[5], CASES[6]], ids=name_of
)
def test_grouped(fmt, scaling, dtype, k, device):
    w, bias = narrow(uneven(4, 74, k).to(device), fmt, scaling), torch.randn(4, 74, device=device)
    for counts in ([1, 0, 2, 1], [20, 3, 0, 40], [0, 300, 1, 270]):
        ends = torch.tensor(counts).cumsum(0).to(device, torch.int32)
        x = uneven(sum(counts) + 2, k).to(device, dtype)
        assert_grouped(fp8.grouped_linear(x, w, ends, bias), x, w, ends, bias)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    "fmt",
    ["e4m3", "e5m2", "e3m4", "e5m2fnuz", "e8m0fnu", "e3m2fn", "e2m1fn", E2M5, UE5M3, POSIT8, E3M0, NF4],
    ids=name_of,
)
def test_every_code_has_its_value(fmt, dtype, device):
    """Each row of the weights has one code to test, in its own column."""
    fmt = fp8.get_format(fmt)
    every, is_packed = np.arange(256, dtype=np.uint8) % (1 << fmt.bits - 1) * np.uint8(2), fmt.bits == 4
    every = np.concatenate([every, every + 1])
    codes = np.full((len(every), 64), fp8.encode(1.0, fmt), np.uint8)
    codes[range(len(every)), (columns := np.arange(len(every)) * 7 % 64)] = every
    data, scale = torch.tensor(reference.pack(codes) if is_packed else codes), torch.ones(len(every), 1)
    w = fp8.QuantizedTensor(data.to(device), scale.to(device), fmt, packed=is_packed)
    got = fp8.linear(torch.eye(64, dtype=dtype, device=device), w).cpu()[columns, range(len(every))]
    expected = decoded(every, fmt)
    is_usual = np.isfinite(expected) & (expected != 2.0**-127)  # float32's subnormals may be flushed
    np.testing.assert_array_equal(got[is_usual], expected[is_usual])
    assert not got[~np.isfinite(expected)].isfinite().any()


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize(("scaling", "width"), [("mx", 32), ("nvfp4", 16)])
def test_every_scale_has_its_value_and_a_nan_spoils_only_its_row(scaling, width, m, device):
    scales = torch.arange(256).to(device, torch.uint8)[:, None].repeat(1, 64 // width)
    data, x = torch.zeros(256, 32, dtype=torch.uint8, device=device), torch.zeros(m, 64, device=device)
    data[:, 17], x[:, 35] = 0x20, 2.0**16 if scaling == "nvfp4" else 1
    second = torch.full((), 2.0**-16, device=device) if scaling == "nvfp4" else None
    w = fp8.QuantizedTensor(data, scales, "e2m1fn", scaling, packed=True, tensor_scale=second)
    got, expected = fp8.linear(x.bfloat16(), w), w.scale[:, 0].float().expand(m, -1)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_the_even_column_is_in_the_low_bits():
    data, scale = np.full((1, 16), 0x72, np.uint8), np.full((1, 1), 127, np.uint8)
    assert fp8.QuantizedTensor(data, scale, "e2m1fn", "mx", packed=True).dequantize().tolist() == [
        [1, 6] * 16
    ]
    pairs = torch.tensor(data).view(torch.float4_e2m1fn_x2)
    assert fp8.QuantizedTensor(pairs, torch.tensor(scale), "e2m1fn", "mx", packed=True).shape == (1, 32)


@pytest.mark.parametrize("kind", [np.asarray, tvm.runtime.tensor])
def test_other_libraries_tensors(kind):
    x, w = uneven(3, 96), uneven(5, 96)
    got = fp8.linear(kind(x.numpy()), narrow(kind(w.numpy()), "e2m1fn", "nvfp4"))
    np.testing.assert_array_equal(np.from_dlpack(got), fp8.linear(x, narrow(w, "e2m1fn", "nvfp4")))


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_tensors(shape, device):
    q = narrow(torch.empty(shape, device=device), "e2m1fn", "nvfp4")
    assert q.dequantize().shape == shape and not fp8.linear(q, q).any()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_is_not_hidden(value, device):
    x = uneven(4, 64).to(device)
    x[2, 20] = value
    assert not narrow(x, "e2m1fn", "nvfp4").dequantize()[2, 20].isfinite()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: narrow(torch.ones(2, 33), "e2m1fn", "mx"), "an even number of columns, not 33"),
        (lambda: narrow(torch.ones(2, 30), "e2m1fn", (1, 15)), "blocks of an even width"),
        (lambda: fp8.quantize(torch.ones(2, 32), packed=True), "only 4-bit codes"),
        (lambda: fp8.linear(torch.ones(1, 16), narrow(torch.ones(2, 32), "e2m1fn", "mx")), r"\(2, 32\)"),
        (
            lambda: fp8.QuantizedTensor(
                *narrow(torch.ones(2, 32), "e4m3", "nvfp4")._parts[:2], "e4m3", "nvfp4"
            ),
            "needs a tensor_scale",
        ),
        (lambda: fp8.attention(*[narrow(torch.ones(1, 2, 2, 64), "e2m1fn", "row")] * 3), "packed"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
