"""Views and non-finite values in every operand, for each kind of kernel."""

import math

import pytest
import torch
from support import as_float64, assert_linear

import tvm_fp8 as fp8

N, K = 128, 256
# The scalings of x and w, and a GPU's path.
KERNELS = [
    ("row", "row", None),
    (None, "row", None),
    ((1, 128), (128, 128), None),
    pytest.param("row", "row", "register", id="register"),
    pytest.param("mx", "mx", "shared", id="shared"),
]


@pytest.fixture
def layer(device):
    def layer(x, w, bias, residual, cast):
        return fp8.linear(x, w, bias, residual=residual, cast=cast if device == "cuda" else None)

    return layer


def quantized(x, scaling):
    return fp8.quantize(x, scaling=scaling) if scaling else x


def views_of(tensor):
    """The same values: one element past an aligned address, every other element, and column by column."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    shifted = bits.new_empty(bits.numel() + 1)[1:].view(bits.shape)
    spaced = bits.new_empty(*bits.shape, 2)[..., 0]
    by_column = bits.new_empty(bits.shape[::-1]).permute(*reversed(range(bits.ndim)))
    return [view.copy_(bits).view(tensor.dtype) for view in (shifted, spaced, by_column)]


def variants_of(operand):
    if not isinstance(operand, fp8.QuantizedTensor):
        return views_of(operand)
    parts = [(data, operand.scale) for data in views_of(operand.data)]
    parts += [(operand.data, scale) for scale in views_of(operand.scale)]
    return [fp8.QuantizedTensor(*each, scaling=operand.scaling) for each in parts]


def operands(m, device):
    return [torch.randn(shape, device=device) for shape in ((m, K), (N, K), (N,), (m, N))]


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize(("x_scaling", "w_scaling", "cast"), KERNELS)
def test_a_view_of_any_operand_changes_no_bit(x_scaling, w_scaling, cast, m, layer, device):
    x, w, bias, residual = operands(m, device)
    dense = [quantized(x, x_scaling), quantized(w, w_scaling), bias, residual]
    expected = layer(*dense, cast)
    assert_linear(expected, *dense[:3], residual=residual)
    for index, operand in enumerate(dense):
        for view in variants_of(operand):
            assert torch.equal(layer(*dense[:index], view, *dense[index + 1 :], cast), expected)
    for view in views_of(x):
        assert torch.equal(layer(quantized(view, x_scaling), *dense[1:], cast), expected)
    repeated = layer(*dense[:3], bias.expand(m, N), cast)
    assert torch.equal(repeated, layer(*dense[:3], bias.repeat(m, 1), cast))


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize(("x_scaling", "w_scaling", "cast"), KERNELS)
def test_nan_and_infinity_reach_what_they_do_in_float64(x_scaling, w_scaling, cast, m, layer, device):
    def results(x, w, bias, residual):
        x, w = quantized(x, x_scaling), quantized(w, w_scaling)
        return layer(x, w, bias, residual, cast), as_float64(x) @ as_float64(w).T + bias + residual

    clean = operands(m, device)
    expected, _ = results(*clean)
    for index in range(len(clean)):
        for value in (math.nan, math.inf, -math.inf):
            spoiled = [each.clone() for each in clean]
            spoiled[index].view(-1)[-2] = value
            got, reference = results(*spoiled)
            is_finite = reference.isfinite()
            assert not is_finite.all() and torch.equal(got.isfinite(), is_finite)
            assert torch.equal(got[is_finite], expected[is_finite])


@pytest.mark.parametrize(("x_size", "w_size"), [(1e36, 1e-30), (1e-33, 1e30)])
@pytest.mark.parametrize("m", [1, 200])
@pytest.mark.parametrize(
    ("fmt", "scaling", "k"),
    [
        ("e4m3", "row", 16),
        ("e4m3", "row", 15),
        ("e5m2", (128, 128), 128),
        ("e2m1fn", "nvfp4", 64),
        ("e3m4", "row", 16),
    ],
)
def test_a_weight_only_layer_keeps_the_range_of_float32(fmt, scaling, k, m, x_size, w_size, device):
    x = torch.full((m, k), x_size, device=device).bfloat16()
    w = fp8.quantize(torch.full((16, k), w_size, device=device), fmt, scaling, packed=scaling == "nvfp4")
    expected = torch.full((m, 16), k * float(x[0, 0]) * w_size, device=device)
    torch.testing.assert_close(fp8.linear(x, w), expected, rtol=1e-5, atol=0)
