import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from references import E5M6, NF4, UE5M3, name_of
from support import fake_quantize, relax_module, run_relax, variable
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8

RANDOM = np.random.default_rng(0)
W, BIAS = RANDOM.standard_normal((48, 64), np.float32), RANDOM.standard_normal(48, np.float32)


def sequence(dtype="float32"):
    return variable("x", (tirx.Var("batch", "int64"), tirx.Var("length", "int64"), 64), dtype)


def layer(layout="NK", dtype="float32"):
    def body(x):
        weight = (
            R.permute_dims(relax.const(W.astype(dtype))) if layout == "NK" else relax.const(W.T.astype(dtype))
        )
        return R.add(relax.const(BIAS.astype(dtype)), R.matmul(x, weight))

    return relax_module([sequence(dtype)], body)


def emulated(x, recipe):
    name = fp8.get_format(recipe.format).name
    x, w, bias = (torch.from_numpy(array.astype(x.dtype).astype(np.float32)) for array in (x, W, BIAS))
    x = fake_quantize(x, name, recipe.activations) if recipe.activations else x
    return (x.double() @ fake_quantize(w, name, recipe.weights).double().T + bias).numpy()


@pytest.mark.parametrize(
    ("layout", "dtype", "recipe"),
    [
        ("NK", "float32", fp8.Recipe()),
        ("KN", "float32", fp8.Recipe(weights="tensor", activations="tensor")),
        ("KN", "float32", fp8.Recipe(activations=None)),
        ("NK", "float16", fp8.Recipe(format="e5m2")),
        ("NK", "bfloat16", fp8.Recipe(activations=None)),
    ],
)
def test_a_layer_agrees_with_a_torch_emulation_and_runs_in_our_kernels_alone(layout, dtype, recipe, target):
    executable = fp8.compile(fp8.quantize_module(layer(layout, dtype), recipe)[0], target)
    assert {choice.kernel.split()[0] for choice in fp8.explain(executable)} <= {"linear", "quantize"}
    for shape in [(1, 1, 64), (3, 50, 64)]:
        x = RANDOM.standard_normal(shape).astype(dtype)
        got = run_relax(executable, target, x)
        assert got.dtype.name == dtype
        rounding = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
        summing = 1e-2 if target == "cuda" and recipe.activations else 1e-4
        np.testing.assert_allclose(got.astype(np.float32), emulated(x, recipe), rtol=rounding, atol=summing)


@pytest.mark.parametrize(
    ("fmt", "weights", "activations"),
    [("e4m3", (32, 48), (1, 16)), ("e2m1fn", "mx", "mx"), (NF4, (1, 64), None), (E5M6, "row", (7, 64))],
    ids=name_of,
)
def test_any_format_and_scaling_gives_what_quantize_does(fmt, weights, activations, target):
    mod, report = fp8.quantize_module(
        layer(), fp8.Recipe(format=fmt, weights=weights, activations=activations)
    )
    x, w = RANDOM.standard_normal((3, 11, 64), np.float32), fp8.quantize(W, fmt, weights)
    values = fp8.quantize(x, fmt, activations).dequantize() if activations else x
    expected = values.astype(np.float64) @ w.dequantize().T + BIAS
    np.testing.assert_allclose(run_relax(fp8.compile(mod, target), target, x), expected, atol=1e-4)
    assert report.layers[0].bytes_after == w.data.nbytes // (1 + (w.format.bits == 4)) + w.scale.nbytes


def test_tvms_own_pipeline_refuses_a_quantized_module():
    with pytest.raises(ValueError, match=r"use tvm_fp8\.compile"):
        tvm.compile(fp8.quantize_module(layer())[0], "llvm")


def test_the_report_gives_sizes_and_the_error_and_the_module_is_not_changed():
    mod = layer()
    before = tvm_ffi.structural_hash(mod)
    report = fp8.quantize_module(mod)[1]
    (entry,) = report.layers
    assert (entry.quantized, entry.shape, entry.bytes_before, entry.bytes_after) == (
        True,
        (48, 64),
        12288,
        3264,
    )
    exact = torch.from_numpy(W)
    assert entry.error == pytest.approx(float((fake_quantize(exact) - exact).norm() / exact.norm()), rel=1e-4)
    assert report.bytes_saved == 9024 and "1 of 1 matmuls quantized" in str(report)
    assert tvm_ffi.structural_hash(mod) == before


def named_weights(body, **weights):
    params = [variable(name, value.shape, value.dtype.name) for name, value in weights.items()]
    mod = relax_module([variable("x", (4, 64)), *params], body)
    values = [tvm.runtime.tensor(value) for value in weights.values()]
    mod["main"] = mod["main"].with_attr({"num_input": 1, "params": values})
    return mod


def test_weights_given_as_parameters_are_replaced_and_a_shared_one_is_stored_once():
    mod = named_weights(lambda x, w: R.add(R.linear(x, w), R.linear(R.negative(x), w)), w=W)
    quantized, report = fp8.quantize_module(mod)
    quantized, values = relax.frontend.detach_params(quantized)
    assert [str(value.dtype) for value in values["main"]] == ["float8_e4m3fn", "float32"]
    assert [(entry.name, entry.bytes_before) for entry in report.layers] == [("w", 12288), ("w", 0)]
    inputs = [np.ones((4, 64), np.float32), *(value.numpy() for value in values["main"])]
    assert not run_relax(fp8.compile(quantized, "llvm"), "llvm", *inputs).any()


@pytest.mark.parametrize(
    ("mod", "reason"),
    [
        (named_weights(lambda x, w: R.linear(x, R.exp(w)), w=W), "computed at run time"),
        (named_weights(lambda x, w: R.matmul(x, w), w=W.T[None].copy()), "not a matrix"),
        (named_weights(lambda x, w: R.add(R.linear(x, w), R.sum(w)), w=W), "shares the weight"),
        (named_weights(lambda x, w: R.linear(R.astype(x, "int8"), w), w=W.astype(np.int8)), "only float32"),
        (relax_module([variable("x", (4, 64)), variable("w", (64, 8))], R.matmul), "BindParams"),
        (relax_module([variable("x", (4, 64))], lambda x: R.einsum([x, x], "ik,jk->ij")), "einsum"),
        (fp8.quantize_module(layer())[0], "quantized already"),
    ],
)
def test_each_matmul_that_is_left_alone_says_why(mod, reason):
    (entry,) = fp8.quantize_module(mod)[1].layers
    assert not entry.quantized and reason in entry.note


def test_layers_are_excluded_by_pattern():
    mod = named_weights(lambda x, up, down: R.matmul(R.linear(x, up), down), up=W, down=W)
    report = fp8.quantize_module(mod, fp8.Recipe(exclude="d*"))[1]
    assert [(entry.name, entry.quantized) for entry in report.layers] == [("up", True), ("down", False)]
    with pytest.raises(ValueError, match=r"'head' matches no layer.*'up'"):
        fp8.quantize_module(mod, fp8.Recipe(exclude=["head"]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: fp8.quantize_module(named_weights(R.linear, w=W * np.nan)),
            ValueError,
            "weight of w holds NaN",
        ),
        (lambda: fp8.quantize_module(layer(), fp8.Recipe(format=UE5M3)), ValueError, "a negative value"),
        (
            lambda: fp8.quantize_module(named_weights(R.linear, w=W * np.inf), fp8.Recipe(weights="mx")),
            ValueError,
            "NaN or infinity",
        ),
        (lambda: fp8.quantize_module(layer()["main"]), TypeError, "takes an IRModule"),
        (lambda: fp8.quantize_module(tvm.IRModule()), ValueError, "no Relax function"),
        (lambda: fp8.quantize_module(layer(), "by row"), TypeError, "must be a Recipe"),
        (lambda: fp8.Recipe(activations="token"), ValueError, "scaling must be"),
        (lambda: fp8.Recipe(exclude=[3]), TypeError, "name patterns"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("recipe", "calibration", "error", "message"),
    [
        ("static", None, ValueError, "need calibration data, for the inputs of "),
        ("static", [], ValueError, "is empty"),
        ("static", "text", TypeError, "list of batches"),
        ("static", [{"y": W}], TypeError, r"has the inputs \['y'\], but the module takes \['x'\]"),
        ("static", [W[None], np.full((1, 1, 64), np.nan, np.float32)], ValueError, "held NaN or infinity"),
        ("rowwise", W[None], ValueError, "serves only static scales"),
    ],
)
def test_calibration_that_cannot_serve_is_named(recipe, calibration, error, message):
    with pytest.raises(error, match=message):
        fp8.quantize_module(layer(), recipe, calibration=calibration)


def with_a_branch():
    x, w = variable("x", (4, 64)), relax.const(W)
    flag, builder = variable("flag", (), "bool"), relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        y = builder.emit(R.linear(x, w))
        branches = [builder.normalize(relax.SeqExpr([], R.linear(each, w))) for each in (x * x, -x)]
        builder.emit_func_output(R.add(y, builder.emit(relax.If(flag, *branches))))
    return builder.get()


def test_matmuls_in_branches_are_planned_and_stay_wide_under_static_scales():
    x = RANDOM.standard_normal((4, 64), np.float32)
    mod, report = fp8.quantize_module(with_a_branch(), "weight-only")
    assert [entry.quantized for entry in report.layers] == [True] * 3
    executable, rounded = fp8.compile(mod, "llvm"), fake_quantize(torch.from_numpy(W)).numpy()
    for flag, inner in ((True, x * x), (False, -x)):
        got = run_relax(executable, "llvm", x, np.array(flag))
        np.testing.assert_allclose(got, (x + inner) @ rounded.T, atol=1e-4)
    report = fp8.quantize_module(with_a_branch(), "static", calibration=[(x, np.array(True))])[1]
    assert ["not calibrated" in entry.note for entry in report.layers] == [False, True, True]
