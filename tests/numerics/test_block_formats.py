"""Block formats as data, and the reference that quantizes by any of them."""

import gfloat.block
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from references import NF4, name_of

import tvm_fp8 as fp8
from tvm_fp8.numerics import reference
from tvm_fp8.numerics.formats import E4M3, E8M0
from tvm_fp8.numerics.scaling import BLOCK_FORMATS, Encoding
from tvm_fp8.ops import Quantize
from tvm_fp8.runtime.kernels import run
from tvm_fp8.runtime.tensors import wrap

E2M1 = fp8.get_format("e2m1fn")


def uneven(rows, columns, spread=1.0):
    """Magnitudes differ along both axes, so that a misplaced scale shows."""
    random = np.random.default_rng(rows * columns)
    sizes = np.exp(spread * (random.standard_normal((rows, 1)) + random.standard_normal(columns)))
    return (random.standard_normal((rows, columns)) * sizes).astype(np.float32)


def extreme(columns):
    return uneven(7, columns) * np.float32([0, 1e-42, 1e-36, 1e-9, 1, 3, 1e35])[:, None]


def round_trip(x, fmt, name):
    return reference.dequantize(reference.quantize(x, fmt, BLOCK_FORMATS[name]), fmt, BLOCK_FORMATS[name])


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("e4m3", gfloat.formats.format_info_mxfp8_e4m3),
        ("e5m2", gfloat.formats.format_info_mxfp8_e5m2),
        ("e2m3fn", gfloat.formats.format_info_mxfp6_e2m3),
        ("e3m2fn", gfloat.formats.format_info_mxfp6_e3m2),
        ("e2m1fn", gfloat.formats.format_info_mxfp4_e2m1),
    ],
    ids=name_of,
)
def test_mx_is_gfloats(name, info):
    x = extreme(96)
    blocks = x.astype(np.float64).reshape(-1, info.k)
    expected = [gfloat.block.quantize_block(info, block, gfloat.block.compute_scale_amax) for block in blocks]
    np.testing.assert_array_equal(
        round_trip(x, fp8.get_format(name), "mx"), np.float32(expected).reshape(x.shape)
    )


@pytest.mark.parametrize(
    "info", [gfloat.formats.format_info_mxfp8_e4m3, gfloat.formats.format_info_mxfp4_e2m1]
)
def test_a_scale_that_rounds_up_is_the_least_that_saturates_nothing(info):
    fmt = E4M3 if info.element_bits == 8 else E2M1
    x = extreme(96)
    x[4, :32], x[4, 32:64] = fmt.max / 4, np.nextafter(np.float32(fmt.max / 4), np.inf)

    def least_scale(_, block):
        return next(2.0**e for e in range(-127, 128) if np.abs(block).max() <= fmt.max * 2.0**e)

    blocks = x.astype(np.float64).reshape(-1, info.k)
    expected = [gfloat.block.quantize_block(info, block, least_scale) for block in blocks]
    np.testing.assert_array_equal(round_trip(x, fmt, "mx-up"), np.float32(expected).reshape(x.shape))


def test_nvfp4_is_that_of_compressed_tensors():
    x = torch.from_numpy(uneven(24, 64, spread=0.7))
    args, groups = preset_name_to_scheme("NVFP4", ["Linear"]).weights, x.reshape(24, 4, 16)
    inverse = generate_gparam(x.min(), x.max())
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), args, global_scale=inverse)
    got = reference.quantize(x.numpy(), E2M1, BLOCK_FORMATS["nvfp4"])
    np.testing.assert_array_equal(fp8.decode(got.scales, E4M3), scales.float())
    # They store the inverse of the tensor's scale, which costs a few roundings in float32.
    np.testing.assert_allclose(got.tensor_scale, 1 / inverse.item(), rtol=2**-22)
    expected = fake_quantize(x, scales, zeros, args, global_scale=inverse)
    np.testing.assert_allclose(round_trip(x.numpy(), E2M1, "nvfp4"), expected, rtol=2**-21)
    values = torch.from_numpy(got.codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    np.testing.assert_array_equal(reference.pack(got.codes), pack_fp4_to_uint8(values))


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_zeros_stay_zeros(name):
    assert not round_trip(np.zeros((3, 40), np.float32), E2M1, name).any()


@pytest.mark.parametrize(
    ("fmt", "scaling"),
    [
        ("e4m3", "tensor"),
        ("e5m2", "row"),
        ("e4m3", "mx"),
        ("e2m1fn", "mx"),
        ("e4m3", (4, 16)),
        (NF4, (1, 32)),
    ],
    ids=name_of,
)
def test_quantize_gives_the_bits_of_the_reference(fmt, scaling, device):
    x, encoding = extreme(72), Encoding(fp8.get_format(fmt), scaling)
    got = fp8.quantize(torch.from_numpy(x).to(device), fmt, scaling)
    expected = reference.quantize(x, encoding.format, encoding.block_format)
    np.testing.assert_array_equal(got.scale.view(getattr(torch, encoding.scale_dtype)).cpu(), expected.scales)
    np.testing.assert_array_equal(got.data.view(torch.uint8).cpu(), expected.codes)
    np.testing.assert_array_equal(
        got.dequantize().cpu(), reference.dequantize(expected, encoding.format, encoding.block_format)
    )


def test_the_reference_refuses_nan():
    with pytest.raises(ValueError, match="takes finite values"):
        reference.quantize(np.float32([[1, np.nan]]), E4M3, BLOCK_FORMATS["row"])


def test_an_encoding_describes_its_storage():
    mx, nvfp4 = Encoding(E4M3, "mx"), Encoding(E2M1, "nvfp4", packed=True)
    assert (mx.scale_format, mx.scale_dtype, mx.data_shape(3, 65)) == (E8M0, "uint8", (3, 65))
    assert (nvfp4.scale_format, nvfp4.has_tensor_scale, nvfp4.grid(3, 65)) == (E4M3, True, (3, 5))
    assert nvfp4.data_shape(3, 66) == reference.pack(np.zeros((3, 66), np.uint8)).shape
    with pytest.raises(ValueError, match="only 4-bit codes can be packed"):
        Encoding(E4M3, "row", packed=True)


def test_stored_text_is_that_of_the_release():
    assert Encoding(E4M3, "mx").to_json() == '{"format": "float8_e4m3fn", "scaling": "mx"}'
    assert Encoding(E4M3, (1, 128)).to_json() == '{"format": "float8_e4m3fn", "scaling": [1, 128]}'
    assert [str(Encoding(E4M3, each)) for each in ("mx", (1, 128))] == ["e4m3 by mx", "e4m3 by 1x128"]
    packed = Encoding(E2M1, "mx", packed=True)
    assert Encoding.from_json(packed.to_json()) == packed != Encoding(E2M1, "mx")


@pytest.mark.parametrize("scaling", ["nvfp4-joined", "ue8m0"])
def test_an_internal_block_format_is_refused(scaling):
    with pytest.raises(ValueError, match="scaling must be"):
        fp8.quantize(uneven(2, 32), E2M1, scaling)


@pytest.mark.parametrize("scaling", ["mx-up", "mx-compressed", "ue8m0"])
def test_the_scales_of_other_programs_have_the_bits_of_the_reference(scaling, device):
    x, encoding = uneven(9, 256), Encoding(E4M3, scaling)
    for row, largest in enumerate([0, 1.75, np.nextafter(np.float32(1.75), 0), 448, 449, 2e-36, 3e38]):
        x[row] = np.linspace(-1, 1, 256).clip(-0.9, 0.9) / 0.9 * largest
    given, op = wrap(torch.tensor(x, device=device), "x"), Quantize(256, "float32", encoding)
    outputs = {name: given.new(*each) for name, each in op.operands(9).items() if name != "x"}
    run(op, [9], {"x": given} | outputs)
    expected = reference.quantize(x, E4M3, encoding.block_format)
    np.testing.assert_array_equal(outputs["data_scale"].numpy(), expected.scales)
    np.testing.assert_array_equal(outputs["data"].numpy().view(np.uint8), expected.codes)
