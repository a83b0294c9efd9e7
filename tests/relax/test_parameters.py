"""Models written with relax.frontend.nn, whose functions share their weights."""

import numpy as np
import pytest
import torch
import tvm
from support import HOPPER, fake_quantize
from tvm import relax
from tvm.relax.frontend import nn

import tvm_fp8 as fp8

IDS = np.array([3, 49, 0, 7, 7], np.int32)


class Decoder(nn.Module):
    def __init__(self):
        self.table = nn.Embedding("vocabulary", 64)
        self.q, self.k, self.unused = nn.Linear(64, 48), nn.Linear(64, 32, bias=False), nn.Linear(8, 8)

    def embed(self, ids):
        return self.table(ids)

    def logits(self, x):
        return nn.op.matmul(x, nn.op.permute_dims(self.table.weight))

    def main(self, ids):
        x = self.table(ids)
        return nn.op.concat([self.q(x), self.k(x)], 1)

    decode = main

    def queries(self, x):
        return self.q(x)


def exported(mode, names, debug=False):
    inputs = {"ids": nn.spec.Tensor(["n"], "int32")}, {"x": nn.spec.Tensor(["n", 64], "float32")}
    options = {"$": {"param_mode": mode, "effect_mode": "plain" if debug else "none"}}
    spec = {name: inputs[name in ("logits", "queries")] | options for name in names}
    return Decoder().export_tvm(spec, debug=debug)[0]


@pytest.fixture
def weights():
    shapes = {"table.weight": (50, 64), "q.weight": (48, 64), "q.bias": (48,), "k.weight": (32, 64)}
    shapes |= {"unused.weight": (8, 8), "unused.bias": (8,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def emulated(weights, name, scaling="row"):
    x = fake_quantize(weights["table.weight"][IDS], "float8_e4m3fn", scaling)
    w = fake_quantize(weights[f"{name}.weight"], "float8_e4m3fn", scaling)
    return (x.double() @ w.double().T + weights.get(f"{name}.bias", 0)).numpy()


def runner(mod, params, mode):
    assert relax.analysis.check_well_formed(mod)
    machine = relax.VirtualMachine(fp8.compile(mod, "llvm"), tvm.cpu())
    rest = [list(params.values())] if mode == "packed" else params.values()
    return lambda name, x: machine[name](tvm.runtime.tensor(np.asarray(x)), *rest).numpy()


@pytest.mark.parametrize(("mode", "scaling"), [("plain", "row"), ("packed", "row"), ("packed", "tensor")])
def test_functions_that_merge_alike_share_one_copy(weights, mode, scaling):
    recipe = fp8.Recipe(weights=scaling, activations=scaling)
    mod, report, params = fp8.quantize_module(exported(mode, ["main", "decode"]), recipe, params=weights)
    assert list(params) == ["table.weight", "q.weight_fp8_merged", "q.weight_scale_merged", "q.bias_merged"]
    assert report.bytes_saved == 80 * 64 * 3 - 4 * {"row": 80, "tensor": 2}[scaling]
    run, expected = runner(mod, params, mode), np.hstack([emulated(weights, x, scaling) for x in "qk"])
    for name in ("main", "decode"):
        np.testing.assert_allclose(run(name, IDS), expected, atol=1e-4)


@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_a_weight_that_functions_use_differently_is_stored_once(weights, mode):
    mod = exported(mode, ["main", "queries", "embed", "logits"])
    mod, report, params = fp8.quantize_module(mod, params={key: x.numpy() for key, x in weights.items()})
    assert sorted(params) == [
        *("k.weight_fp8", "k.weight_scale", "q.bias", "q.weight_fp8", "q.weight_scale", "table.weight")
    ]
    (head,) = [layer for layer in report.layers if not layer.quantized]
    assert head.name == "table.weight" and "shares the weight" in head.note
    run, table = runner(mod, params, mode), weights["table.weight"].numpy()
    np.testing.assert_array_equal(x := run("embed", IDS), table[IDS])
    np.testing.assert_allclose(run("queries", x), emulated(weights, "q"), atol=1e-4)
    np.testing.assert_allclose(run("main", IDS)[:, 48:], emulated(weights, "k"), atol=1e-4)
    np.testing.assert_allclose(run("logits", x), x @ table.T, atol=1e-4)


def test_a_weight_that_stays_wide_elsewhere_saves_nothing(weights):
    recipe = fp8.Recipe(weights="tensor", activations="tensor", static=True)
    mod = exported("packed", ["main", "queries"])
    mod, report, params = fp8.quantize_module(mod, recipe, calibration=[IDS], params=weights)
    before = sum(x.nbytes for name, x in weights.items() if not name.startswith("unused"))
    assert report.bytes_saved == before - sum(x.numpy().nbytes for x in params.values())
    got = runner(mod, params, "packed")("main", IDS)
    np.testing.assert_allclose(got[:, :48], emulated(weights, "q", "tensor"), atol=1e-4)


def test_packed_weights_reach_hoppers_kernels(weights):
    mod = fp8.quantize_module(exported("packed", ["queries"]), params=weights)[0]
    assert any(each.schedule.startswith("hopper") for each in fp8.explain(fp8.compile(mod, HOPPER)))


def test_effects_stay_among_the_inputs(weights):
    mod, _, params = fp8.quantize_module(exported("plain", ["queries"], debug=True), params=weights)
    machine = relax.VirtualMachine(fp8.compile(mod, "llvm"), tvm.cpu())
    x = tvm.runtime.tensor(weights["table.weight"][IDS].numpy())
    got, _ = machine["queries"](x, *machine["_initialize_effect"](), *params.values())
    np.testing.assert_allclose(got.numpy(), emulated(weights, "q"), atol=1e-4)


def test_a_tensor_in_the_attributes_of_two_functions_is_quantized_once():
    spec = {"x": nn.spec.Tensor(["n", 64], "float32")}
    mod, weight = nn.Linear(64, 32, bias=False).export_tvm({"forward": spec})[0], torch.randn(32, 64)
    mod["forward"] = mod["forward"].with_attr("params", [tvm.runtime.tensor(weight.numpy())])
    mod["other"] = relax.utils.copy_with_new_vars(mod["forward"]).with_attr("global_symbol", "other")
    mod, report = fp8.quantize_module(mod)
    first, second = relax.frontend.detach_params(mod)[1].values()
    assert [a.same_as(b) for a, b in zip(first, second, strict=True)] == [True, True]
    assert report.bytes_saved == 32 * 64 * 3 - 32 * 4


@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_without_values_the_report_says_how_to_give_them(mode):
    (layer,) = fp8.quantize_module(exported(mode, ["queries"]))[1].layers
    assert "give its value in params" in layer.note


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: list(x.values()), TypeError, "must map the names"),
        (lambda x: {"q.weight": x["q.weight"]}, ValueError, "holds 6 weights, but params has 1"),
        (lambda x: dict(sorted(x.items())), ValueError, "has k.weight where packed_params has table_weight"),
        (lambda x: x | {"k.weight": torch.ones(64, 32)}, ValueError, r"k.weight must be .* \(32, 64\)"),
        (lambda x: x | {"q.bias": torch.ones(48, 1)}, ValueError, r"q.bias must be .* \(48,\)"),
        (lambda x: x | {"q.bias": torch.ones(48).half()}, ValueError, "not float16"),
        (lambda x: x | {"q.bias": [0.0] * 48}, TypeError, "q.bias must be a NumPy"),
        (lambda x: x | {"k.weight": torch.ones(32, 64) / 0}, ValueError, "k.weight"),
    ],
)
def test_values_that_do_not_fit_are_refused(weights, change, error, message):
    with pytest.raises(error, match=message):
        fp8.quantize_module(exported("packed", ["main"]), params=change(weights))


def test_plain_parameters_are_found_by_name(weights):
    mod = exported("plain", ["queries"])
    assert (
        len(fp8.quantize_module(mod, params={name: weights[name] for name in ("q.bias", "q.weight")})[2]) == 3
    )
    with pytest.raises(ValueError, match=r"no value for q\.bias"):
        fp8.quantize_module(mod, params={"q.weight": weights["q.weight"]})


def test_a_module_that_takes_no_weights_is_refused(weights):
    mod = exported("plain", ["queries"])
    mod["queries"] = mod["queries"].without_attr("num_input")
    with pytest.raises(ValueError, match="num_input"):
        fp8.quantize_module(mod, params=weights)
