"""Convolutions in Relax: channels last, folded batch norm, the plan, and the kernels that they get."""

import copy

import numpy as np
import pytest
import torch
import tvm
from emulation import with_rounded_convolutions
from support import HOPPER, relax_module, run_relax, variable
from torch import nn
from tvm import relax
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.relax import graph
from tvm_fp8.relax.channels_last import channels_last


def operators(mod):
    return [name for value in graph.bindings_of(mod["main"]).values() if (name := graph.op_name(value))]


def normed(inputs, outputs, size, **options):
    norm = nn.BatchNorm2d(outputs)
    for each in (norm.weight, norm.bias, norm.running_mean):
        each.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2, **options), norm, nn.ReLU())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.reduce, self.wide = (
            normed(3, 64, 5, stride=2),
            normed(64, 128, 1),
            normed(128, 128, 3),
        )
        self.last, self.depthwise = normed(128, 128, 3, bias=False), normed(128, 128, 3, groups=128)
        self.eval()

    def forward(self, x):
        x = self.reduce(torch.max_pool2d(self.stem(x), 3, 2, 1))
        return self.depthwise(self.last(self.wide(x)) + x).mean((2, 3))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network().requires_grad_(False), torch.randn(2, 3, 20, 24)


@pytest.fixture(scope="module")
def compiled(network, target):
    return fp8.compile_model(network[0], target=target, example_inputs=network[1], progress=False)


def test_the_report_says_which_stay_wide_and_why(compiled):
    notes = {layer.name: (layer.quantized, layer.note) for layer in compiled.report.layers}
    assert [name for name, (is_quantized, _) in notes.items() if is_quantized] == ["wide.0", "last.0"]
    assert "first layer" in notes["stem.0"][1] and "depthwise" in notes["depthwise.0"][1]
    assert "for FP8 to pay" in notes["reduce.0"][1]
    assert compiled.report.dtype == "float16"
    assert compiled.report.bytes_saved == 2 * (3 * 128 * 9 * 128 - 4 * 128)


def test_batch_norm_is_gone_and_only_the_picture_is_transposed(compiled):
    found = operators(compiled._program.graph)
    assert found.count("permute_dims") == 1 and not {"multiply", "subtract", "sqrt"} & set(found)
    assert len(compiled._program.weights) == 2 * 5 + 2


def assert_as_emulated(got, original, x, emulation):
    exact = original(x)
    assert (torch.as_tensor(got).cpu() - exact).norm() < 1.3 * (emulation(x) - exact).norm()


def test_its_error_is_the_recipes_at_any_batch_and_after_saving(network, compiled, target, tmp_path):
    compiled.save(tmp_path / "model")
    loaded = fp8.load_model(tmp_path / "model", target)
    for batch in (1, 70):
        x = torch.randn(batch, 3, 20, 24)
        assert_as_emulated(
            got := compiled(x), network[0], x, with_rounded_convolutions(network[0], ["wide.0", "last.0"])
        )
        assert torch.equal(torch.as_tensor(got), torch.as_tensor(loaded(x)))


def test_a_static_scale_is_applied_in_the_epilogue_before(network, target):
    original, x = network
    model = fp8.compile_model(original, "static", target, example_inputs=x, calibration=[x], progress=False)
    assert [layer.name for layer in model.report.layers if layer.quantized] == [
        "wide.0",
        "last.0",
    ]
    assert any("relu, divide, quantized to" in choice.kernel for choice in fp8.explain(model))
    assert 0 < (torch.as_tensor(model(x)).cpu() - original(x)).norm() < 0.03 * original(x).norm()


def test_a_budget_leaves_convolutions_wide(network):
    original, x = network
    model = fp8.compile_model(
        original, target="llvm", example_inputs=x, calibration=[x], budget=0.1, progress=False
    )
    assert "could not be measured" in {layer.name: layer.note for layer in model.report.layers}["wide.0"]
    torch.testing.assert_close(model(x), original(x), rtol=1e-4, atol=1e-4)


def test_float32_activations_are_kept_when_asked_for(network, target):
    (original, x), recipe = network, fp8.Recipe(exclude=["*"])
    model = fp8.compile_model(original, recipe, target, example_inputs=x, progress=False)
    torch.testing.assert_close(model(x).cpu(), original(x), rtol=1e-4, atol=1e-4)


def batch_normed(layer, dtype="float32", weights=None):
    """A module with the same constants, or with parameters if `weights` is a list for their values."""
    params = [variable("x", (2, 128, 6, 7), dtype)]

    def weight(tensor):
        array = tensor.detach().numpy().astype(dtype)
        if weights is None:
            return relax.const(array)
        weights.append(tvm.runtime.tensor(array))
        params.append(variable(f"w{len(params)}", array.shape, dtype))
        return params[-1]

    w, *statistics = map(
        weight, (layer[0].weight, layer[1].weight, layer[1].bias, layer[1].running_mean, layer[1].running_var)
    )
    mod = relax_module(
        params,
        lambda x, *_: R.nn.relu(
            R.nn.batch_norm(R.nn.conv2d(x, w, padding=1), *statistics, 1, training=False)[0]
        ),
    )
    mod["main"] = mod["main"].with_attr("params", weights) if weights else mod["main"]
    return mod


@pytest.mark.parametrize("weights", [None, []], ids=["constants", "parameters"])
def test_quantize_module(weights, target):
    layer, x = normed(128, 128, 3, bias=False).eval().requires_grad_(False), torch.randn(2, 128, 6, 7)
    mod, report = fp8.quantize_module(batch_normed(layer, weights=copy.copy(weights)))
    assert [(each.quantized, each.shape) for each in report.layers] == [(True, (128, 1152))]
    mod, values = relax.frontend.detach_params(mod)
    assert len(values.get("main", [])) == (0 if weights is None else 3)
    got = run_relax(
        fp8.compile(mod, target), target, x.numpy(), *(each.numpy() for each in values.get("main", []))
    )
    assert_as_emulated(got, layer, x, with_rounded_convolutions(layer, ["0"]))


def test_a_batch_norm_that_would_overflow_float16_filters_is_not_folded():
    layer, x = normed(128, 128, 3, bias=False).eval().requires_grad_(False), torch.randn(2, 128, 6, 7) / 1024
    layer[0].weight[0, 0, 0, 0], layer[1].weight[0], layer[1].running_mean[0] = 1000, 200, 0
    mod, _ = fp8.quantize_module(batch_normed(layer, "float16"), fp8.Recipe(exclude=["*"]))
    got = run_relax(fp8.compile(mod, "llvm"), "llvm", x.half().numpy())
    np.testing.assert_allclose(got, layer(x), rtol=2**-6, atol=2**-3)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_convolution_that_is_not_quantized_gets_our_kernel(dtype, target):
    x, w = (torch.randint(-2, 3, shape).float() for shape in ((2, 64, 30), (32, 64, 3)))
    mod = relax_module(
        [variable("x", x.shape, dtype), variable("w", w.shape, dtype)],
        lambda x, w: R.nn.conv1d(x, w, 2, (3, 3), 2, out_dtype="float32"),
    )
    assert any(choice.schedule.startswith("hopper") for choice in fp8.explain(fp8.compile(mod, HOPPER)))
    got = run_relax(fp8.compile(mod, target), target, x.numpy().astype(dtype), w.numpy().astype(dtype))
    np.testing.assert_array_equal(got, torch.conv1d(x, w, None, 2, 3, 2))


def constant(*shape):
    return relax.const(np.random.default_rng(0).standard_normal(shape).astype(np.float32))


FOLLOWERS = {
    "by row": lambda y: y * constant(5, 1) + constant(6),
    "by channel": lambda y: R.where(y > constant(4, 1, 1), y, constant(1, 4, 1, 1)),
    "a higher rank": lambda y: y + constant(3, 1, 1, 1, 1),
    "squeeze and excite": lambda y: y * R.sigmoid(R.mean(y, [2, 3], True)),
    "over channels": lambda y: R.sum(y, [1]) + R.squeeze(R.max(y, [-3], True), [1]),
    "over rows": lambda y: R.sum(y, [2]) * constant(4, 1),
    "concat": lambda y: R.concat([R.concat([y, constant(2, 3, 5, 6)], 1), constant(2, 7, 5, 1)], -1),
    "slice": lambda y: R.strided_slice(y, [1, -1], [1, 0], [3, 5], [1, 2]),
    "take": lambda y: R.take(R.take(y, relax.const([[0, 4], [2, 2]]), 2), relax.const([3, 0]), 1),
    "pools": lambda y: R.nn.adaptive_avg_pool2d(R.nn.avg_pool2d(R.nn.max_pool2d(y, (2, 3)), (2, 1)), (3, 2)),
    "pad": lambda y: R.nn.pad(y, [0, 0, 1, 0, 2, 0, 0, 3], pad_value=2.0),
    "tokens": lambda y: R.permute_dims(R.reshape(y, (2, 4, 30)), [0, 2, 1]),
    "flatten": lambda y: R.reshape(y, (2, 120)),
    "there and back": lambda y: R.nn.conv2d(
        R.permute_dims(R.nn.softmax(R.permute_dims(y, [0, 2, 3, 1])), [0, 3, 1, 2]),
        constant(6, 2, 1, 1),
        groups=2,
    ),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_moving_the_channels_changes_no_value(name):
    mod = relax_module(
        [variable("x", (2, 3, 5, 6))],
        lambda x: FOLLOWERS[name](R.nn.conv2d(x, constant(4, 3, 3, 3), padding=1)),
    )
    x = np.random.default_rng(1).standard_normal((2, 3, 5, 6)).astype(np.float32)
    got, expected = (run_relax(tvm.compile(each, "llvm"), "llvm", x) for each in (channels_last(mod), mod))
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)
    assert operators(channels_last(mod)).count("permute_dims") <= 5
