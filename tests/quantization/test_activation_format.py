import ml_dtypes
import numpy as np
import pytest
import torch
from support import HOPPER, relax_module, variable
from tiny_models import saved_with_tokenizer, tiny
from tvm import relax

import tvm_fp8 as fp8

TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1fn": ml_dtypes.float4_e2m1fn}
STATIC = {"activations": "tensor", "static": True}


def rounded(x, name, largest=None):
    values, most = x.detach().numpy(), np.float32(ml_dtypes.finfo(TYPES[name]).max)
    scale = (abs(values).max(1, keepdims=True) if largest is None else np.float32(largest)) / most
    return (values / scale).clip(-most, most).astype(TYPES[name]).astype(np.float64) * scale


@pytest.mark.parametrize(
    ("of_weights", "of_inputs", "options"),
    [("e4m3", "e5m2", {}), ("e4m3", "e5m2", STATIC), ("e2m1fn", "e4m3", STATIC)],
)
@torch.no_grad()
def test_weights_and_activations_are_each_rounded_to_their_own(of_weights, of_inputs, options, tmp_path):
    recipe = fp8.Recipe(format=of_weights, activation_format=of_inputs, **options)
    model, x, seen = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)), *torch.randn(2, 5, 64)
    largest, calibration = (seen.abs().max(), seen) if options else (None, None)
    expected = rounded(x, of_inputs, largest) @ rounded(model[0].weight, of_weights).T
    compiled = fp8.compile_model(model, recipe, "llvm", example_inputs=x, calibration=calibration)
    compiled.save(tmp_path)
    report = fp8.torch.quantize_(model, recipe, calibration=calibration)
    assert f"{fp8.get_format(of_inputs).name} activations" in report.layers[0].note
    for each in (model, compiled, fp8.load_model(tmp_path)):
        np.testing.assert_allclose(each(x), expected, atol=1e-5)


def test_e5m2_activations_reach_hoppers_kernels():
    weight = relax.const(np.ones((128, 128), np.float32))
    mod = relax_module([variable("x", (4, 128))], lambda x: relax.op.linear(x, weight))
    mod = fp8.quantize_module(mod, fp8.Recipe(activation_format="e5m2"))[0]
    (choice,) = [each for each in fp8.explain(fp8.compile(mod, HOPPER)) if each.kernel.startswith("linear")]
    assert choice.schedule.startswith("hopper") and "e5m2" in choice.kernel


def test_a_checkpoint_that_would_misname_it_is_refused(tmp_path):
    recipe, source = fp8.Recipe(activation_format="e5m2"), saved_with_tokenizer("square", tmp_path / "in")
    with pytest.raises(ValueError, match="NVFP4, not e5m2"):
        fp8.torch.quantize_checkpoint(source, tmp_path / "out", recipe)
    fp8.torch.quantize_(model := tiny("square"), recipe)
    with pytest.raises(ValueError, match="NVFP4, not e5m2"):
        model.save_pretrained(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation_format": "e9m9"}, "e9m9"),
        ({"activation_format": "e5m2", "activations": None}, "would do nothing"),
        ({"activation_format": "e2m1fn", **STATIC}, "static scales need"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fp8.Recipe(**options)
