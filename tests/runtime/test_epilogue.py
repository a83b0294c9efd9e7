import numpy as np
import pytest
import torch
from support import ACTIVATIONS, assert_linear, assert_same_floats, unscaled

import tvm_fp8 as fp8

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("activation", "residual_dtype", "n", "k", "out_dtype"),
    [(None, BF16, 264, 272, BF16), ("silu", F32, 101, 272, F32), ("gelu", F16, 72, 75, F16)],
)
def test_against_float64(activation, residual_dtype, n, k, out_dtype, device):
    w, bias = fp8.quantize(torch.randn(n, k, device=device) / 8), torch.randn(n, device=device)
    for leading in [(), (3, 11), (700,)]:
        x = fp8.quantize(torch.randn(*leading, k, device=device))
        after = {"activation": activation, "residual": torch.randn(*leading, n).to(device, residual_dtype)}
        assert_linear(fp8.linear(x, w, bias, out_dtype, **after), x, w, bias, **after)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_over_the_whole_range(name, device):
    extremes = torch.tensor([0, 1e-30, 1e-5, 100, 1e4, 1e20, 3e38])
    values = torch.cat([torch.linspace(-30, 30, 2001), extremes, -extremes, torch.tensor([torch.nan])])
    zeros = unscaled(torch.zeros(len(values), 16), device)
    got = fp8.linear(torch.zeros(16, device=device), zeros, values.to(device), activation=name).cpu()
    expected = ACTIVATIONS[name](values.double())
    assert_same_floats(got.isnan(), expected.isnan())
    assert ((got - expected).abs() <= 2**-21 * values.abs())[:-1].all()


X = np.ones((2, 4), np.float32)
W = fp8.QuantizedTensor(np.ones((3, 4), np.uint8), np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "swish"}, ValueError, "one of relu, gelu, gelu_tanh, silu, not 'swish'"),
        ({"activation": torch.relu}, ValueError, "activation must be"),
        ({"residual": X}, ValueError, r"result's shape \(2, 3\), not \(2, 4\)"),
        ({"residual": np.ones((2, 3))}, TypeError, "residual is float64"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fp8.linear(X, W, **options)
