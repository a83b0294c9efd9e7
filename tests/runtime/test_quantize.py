import numpy as np
import pytest
import torch
import tvm
from hypothesis import given
from hypothesis import strategies as st
from support import FORMATS, torch_quantize

import tvm_fp8 as fp8


def assert_like_torch(x, name="float8_e4m3fn", scaling="row"):
    got, (data, scale) = fp8.quantize(x, name, scaling), torch_quantize(x, name, scaling)
    assert got.data.device == got.scale.device == x.device and got.data.dtype == data.dtype
    assert torch.equal(got.scale.cpu(), scale)
    assert torch.equal(got.data.cpu().view(torch.uint8), data.view(torch.uint8))


@pytest.mark.parametrize("scaling", ["row", "tensor"])
@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        (FORMATS[0], torch.float32, (33, 4096)),
        (FORMATS[0], torch.bfloat16, (2, 3, 14336)),
        (FORMATS[1], torch.float16, (5, 1001)),
        (FORMATS[1], torch.bfloat16, (3,)),
    ],
)
def test_codes_and_scales_are_those_of_torch(name, dtype, shape, scaling, device):
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()
    assert_like_torch(x.to(device, dtype), name, scaling)


@given(rows=st.integers(1, 70), exponent=st.integers(-148, 124), seed=st.integers(0, 1000))
def test_any_magnitude_and_number_of_rows(device, rows, exponent, seed):
    x = torch.randn(rows, 44, generator=torch.Generator().manual_seed(seed)).double() * 2.0**exponent
    assert_like_torch(x.float().to(device))


def test_a_zero_row_has_a_finite_scale_and_a_product_of_zero(device):
    q = fp8.quantize(torch.tensor([[0.0, 0, 0, 0], [1, 2, -4, 0]], device=device))
    assert q.data.view(torch.uint8).tolist() == [[0, 0, 0, 0], [0x6E, 0x76, 0xFE, 0]]
    assert 0 < q.scale[0, 0] < 1 and q.scale[1, 0] == np.float32(4) / np.float32(448)
    assert fp8.linear(q, q)[0].tolist() == [0, 0]


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("column", [0, 43])
def test_nan_or_infinity_shows_in_its_own_row_and_in_no_other(bad, column, device):
    x = torch.randn(3, 44, device=device)
    clean = fp8.quantize(x).dequantize()
    x[1, column] = bad
    spoiled = fp8.quantize(x).dequantize()
    assert spoiled[1].isnan().all() and torch.equal(spoiled[::2], clean[::2])
    assert fp8.quantize(x, scaling="tensor").dequantize().isnan().all()


@pytest.mark.parametrize("scaling", ["row", "tensor"])
@pytest.mark.parametrize("shape", [(0, 44), (3, 0)])
def test_empty_tensors(shape, scaling, device):
    q = fp8.quantize(torch.empty(shape, device=device), scaling=scaling)
    assert q.shape == q.dequantize().shape == shape and (q.scale == 2.0**-126).all()


@pytest.mark.parametrize("scaling", ["row", "tensor"])
def test_dequantize_is_data_times_scale(scaling, device):
    q = fp8.quantize(torch.randn(2, 5, 44, device=device), scaling=scaling)
    assert torch.equal(q.dequantize(), (q.data.float().reshape(10, 44) * q.scale).reshape(2, 5, 44))


def test_each_kind_of_tensor_comes_back_as_its_kind(device):
    x = np.random.default_rng(0).standard_normal((5, 44), np.float32)
    from_numpy = fp8.quantize(x)
    from_tvm = fp8.quantize(tvm.runtime.tensor(x, tvm.device(device)))
    assert isinstance(from_numpy.data, np.ndarray) and from_numpy.data.dtype.name == "float8_e4m3fn"
    assert isinstance(from_tvm.data, tvm.runtime.Tensor) and from_tvm.data.device.type == device
    np.testing.assert_array_equal(from_tvm.dequantize().numpy(), from_numpy.dequantize())


def test_codes_and_flat_scales_make_a_quantized_tensor():
    q = fp8.QuantizedTensor(np.array([[0x38, 0x40]] * 2, np.uint8), np.array([1, 3], np.float32), "e4m3")
    assert q.dequantize().tolist() == [[1, 2], [3, 6]] and q.scale.shape == (2, 1)
    assert fp8.QuantizedTensor(q.data, np.float32(2), "e4m3", "tensor").dequantize().tolist() == [[2, 4]] * 2


ONES, CODES = np.ones((2, 4), np.float32), np.ones((2, 4), "float8_e4m3fn")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8.quantize(np.ones(4)), TypeError, "x is float64: convert it to float32"),
        (lambda: fp8.quantize([1.0]), TypeError, "NumPy, PyTorch or TVM tensor, not list"),
        (lambda: fp8.quantize(np.float32(1)), ValueError, "at least one dimension"),
        (lambda: fp8.quantize(ONES, scaling="column"), ValueError, "scaling must be.*not 'column'"),
        (lambda: fp8.quantize(ONES, "int8"), ValueError, "unknown format"),
        (lambda: fp8.quantize(fp8.quantize(ONES)), TypeError, "already quantized"),
        (lambda: fp8.quantize(torch.ones(2, 4, device="meta")), ValueError, "device 'meta'"),
        (lambda: fp8.quantize(torch.ones(2, 4).to_sparse()), TypeError, "sparse"),
        (lambda: fp8.quantize(np.broadcast_to(ONES[:1], (2**31, 4))), ValueError, "the limit for each is"),
        (lambda: fp8.QuantizedTensor(CODES, ONES[:, :1], "e5m2"), TypeError, "data is float8_e4m3fn"),
        (
            lambda: fp8.QuantizedTensor(CODES, ONES[:1, :2]),
            ValueError,
            r"scale of shape \(2, 1\), not \(1, 2\)",
        ),
        (lambda: fp8.QuantizedTensor(CODES, np.ones((2, 1))), TypeError, "scale is float64"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
