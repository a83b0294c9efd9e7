"""`quantize` with a given scale, and with other roundings."""

import gfloat
import numpy as np
import pytest
import torch
from references import E5M6, NF4, POSIT8, name_of, rounded
from support import HOPPER, assert_same_floats, encoding, kernels_of

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import rescale
from tvm_fp8.schedules.rules.apply import apply_rules

RANDOM = np.random.default_rng(0)
X = (RANDOM.standard_normal((37, 70)) * np.exp2(RANDOM.integers(-14, 12, (37, 70)))).astype(np.float32)
X[0, :4] = 0, -0.0, np.inf, -np.inf


def codes_of(q):
    return q.data.view(getattr(torch, q.format.storage)).cpu().numpy()


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e4m3fnuz", "e8m0fnu", E5M6, NF4, POSIT8], ids=name_of)
@pytest.mark.parametrize(
    ("rounding", "seed"), [("nearest_even", None), ("toward_zero", None), ("stochastic", 7)]
)
def test_the_codes_are_those_of_encode(fmt, rounding, seed, device):
    scale = RANDOM.uniform(0.5, 2, (37, 1)).astype(np.float32)
    x, given = (torch.from_numpy(each).to(device) for each in (X, scale))
    got = fp8.quantize(x, fmt, scale=given, rounding=rounding, seed=seed)
    np.testing.assert_array_equal(codes_of(got), fp8.encode(X / scale, fmt, rounding=rounding, seed=seed))
    assert torch.equal(got.scale, given)


def test_toward_zero_is_that_of_gfloat_and_a_nan_stays():
    x, fmt = np.append(X, np.float32(np.nan))[None], fp8.get_format("e4m3")
    got = fp8.quantize(x, scaling="tensor", scale=1, rounding="toward_zero").dequantize()
    assert_same_floats(got, rounded(x, fmt, gfloat.RoundMode.TowardZero))


@pytest.mark.parametrize("scaling", ["mx-up", "nvfp4"])
def test_stochastic_rounding_has_no_bias_with_scales_that_it_finds(scaling, device):
    x = torch.linspace(-6, 6, 32, device=device).repeat(20_000, 1)
    got, nearest = (
        fp8.quantize(x, "e2m1fn", scaling, packed=True, **how)
        for how in ({"rounding": "stochastic", "seed": 1}, {})
    )
    assert torch.equal(got.scale.float(), nearest.scale.float())
    assert (got.dequantize().mean(0) - x[0]).abs().max() < 0.03 < (nearest.dequantize()[0] - x[0]).abs().max()


def test_it_passes_the_cuda_compiler(tmp_path):
    func, target = (
        rescale.quantize_by(64, "bfloat16", encoding("e2m1fn", "mx", True), "stochastic"),
        resolve_target(HOPPER),
    )
    assert len(kernels_of(build(apply_rules(func, target)[0], target), "sm_90a", tmp_path)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, "positive and finite"),
        ({"scale": 1e60}, "positive and finite"),
        ({"scale": -np.ones((37, 1), np.float32)}, "positive and finite"),
        ({"scale": np.ones((2, 1), np.float32)}, r"needs a scale of shape \(37, 1\)"),
        ({"scale": 1.0, "scaling": "mx"}, "does not take this scale"),
        ({"rounding": "stochastic"}, "needs a seed"),
        ({"seed": 1}, "take none"),
        ({"rounding": "up"}, "rounding must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fp8.quantize(X, **options)
