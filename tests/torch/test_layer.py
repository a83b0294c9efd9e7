"""Our layer is a torch.nn.Linear wherever a program can tell."""

import copy
import dataclasses
import io
import logging

import numpy as np
import pytest
import safetensors.torch
import torch
from emulation import emulated, rounded
from support import HOPPER, encoding, kernels_of
from tiny_models import tiny
from torch.nn import functional as F

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import CastRows, Linear, Quantize
from tvm_fp8.runtime.layers import layer_function, lone_row_function
from tvm_fp8.torch import calls, operators, quantize_

IDS = torch.randint(99, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def layer(device):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)).to(device)
    quantize_(model)
    return model[0]


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 256, device=device)


def bits(layer):
    return layer.weight_data.view(torch.uint8).cpu().clone(), layer.weight_scale.cpu().clone()


def test_it_has_the_class_and_the_attributes(layer):
    assert isinstance(layer, torch.nn.Linear) and (layer.in_features, layer.out_features) == (256, 256)
    assert not list(layer.parameters()) and not layer.weight.requires_grad


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_weight_reads_as_its_values(layer, mode):
    expected = layer.weight_data.float() * layer.weight_scale
    with mode():
        for read in (
            lambda w: w.clone(),
            lambda w: w.T[3:9, ::2].reshape(-1) + 0,
            lambda w: w.detach().cpu().numpy(),
            lambda w: np.array(w[5].tolist()),
            lambda w: w.half().float(),
            lambda w: torch.cat([w, w]).norm(dim=1),
            lambda w: F.embedding(torch.tensor([3], device=w.device), w),
            lambda w: copy.deepcopy(w),
            lambda w: safetensors.torch.load(safetensors.torch.save({"w": w}))["w"],
            lambda w: [fp8.quantize(each).dequantize() for each in (expected, w)][1],
        ):
            torch.testing.assert_close(read(layer.weight), read(expected), rtol=0, atol=0)


def add_to_data(layer):
    layer.weight.data += 0.25


def set_data(layer):
    layer.weight.data = layer.weight.flip(0)


def set_parameter(layer):
    layer.weight = torch.nn.Parameter(layer.weight.detach()[:128] * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        add_to_data,
        set_data,
        set_parameter,
        lambda layer: layer.weight.mul_(3),
        lambda layer: layer.weight.T[:, 7].zero_(),
        lambda layer: layer.weight.__setitem__((slice(4), 2), 0.5),
        lambda layer: torch.nn.init.eye_(layer.weight),
        lambda layer: torch.neg(layer.weight.clone(), out=layer.weight.data),
    ],
)
def test_a_write_to_the_weight_is_quantized_into_the_layer(layer, write, mode):
    wide = torch.nn.Linear(256, 256, bias=False, device=layer.weight.device).requires_grad_(False)
    wide.weight.copy_(layer.weight)
    with mode():
        write(layer), write(wide)
    torch.testing.assert_close(layer.weight.cpu(), rounded(wide.weight.detach().cpu(), (1, None)))
    assert layer.out_features == len(wide.weight)


def test_what_cannot_take_effect_is_an_error(layer, x):
    before, weight = bits(layer), layer.weight
    for attempt, message in (
        (weight.requires_grad_, "frozen"),
        (lambda: setattr(weight, "requires_grad", True), "frozen"),
        (lambda: setattr(layer, "weight", x[0].requires_grad_() * 2), "frozen"),
        (lambda: weight.fill_(torch.nan), "NaN or infinity"),
        (weight.t_, "cannot change the shape"),
        (lambda: weight.cpu().clone().numpy().fill(0) or weight.numpy(force=True).fill(0), "read-only"),
        (lambda: torch.func.jvp(layer, (x,), (x,)), "no forward-mode derivative"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=message):
            attempt()
    torch.testing.assert_close(bits(layer), before, rtol=0, atol=0)
    layer.weight_scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient for its codes or scales"):
        layer(x).sum().backward()


def test_a_product_with_the_weight_runs_in_fp8_or_says_that_it_does_not(layer, x):
    def products(x):
        bias = x[0, 0]
        return F.linear(x, layer.weight), x @ layer.weight.T, torch.addmm(bias, x[0], layer.weight.t()) - bias

    for run in (products, torch.compile(products, backend="eager", fullgraph=True)):
        torch.testing.assert_close(run(x), (layer(x), layer(x), layer(x[0])))
    with pytest.warns(UserWarning, match="runs in wide precision"):
        torch.testing.assert_close(x @ layer.weight, x @ layer.weight.clone())


def test_torchs_transformer_encoder_calls_our_layers(monkeypatch):
    block = torch.nn.TransformerEncoderLayer(256, 4, 256, batch_first=True)
    model, x = torch.nn.TransformerEncoder(block, 1).eval(), torch.randn(2, 5, 256)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    reference = emulated(model, "rowwise", only=["layers.0.linear1", "layers.0.linear2"])
    quantize_(model)
    with torch.no_grad():
        got = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(got, reference(x, src_key_padding_mask=padding), rtol=0, atol=2e-3)


def test_conversions_and_copies_keep_the_bits(layer, x):
    before, expected, file = bits(layer), layer(x), io.BytesIO()
    torch.save(layer, file)
    empty = copy.deepcopy(layer).to("meta")
    assert empty(x.to("meta")).shape == x.shape and empty.weight.is_meta
    assigned, filled = copy.deepcopy(empty), empty.to_empty(device=x.device)
    assigned.load_state_dict(layer.state_dict(), assign=True), filled.load_state_dict(layer.state_dict())
    for each in (assigned, filled, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(each(x), expected)
    assert layer.type(torch.float16).weight.dtype == torch.float16
    torch.testing.assert_close(bits(layer), before, rtol=0, atol=0)


def test_autocast_and_every_mode_of_gradients(x, device):
    with torch.inference_mode():
        quantize_(model := torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)).to(device))
    with torch.autocast(device, torch.bfloat16):
        y = model(x.requires_grad_())
    assert torch.equal(y, model(x.bfloat16())) and y.dtype == torch.bfloat16
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    weight = model[0].weight.clone()
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0][0, 0], 2 * (weight.T @ weight).sum(0))


@pytest.mark.filterwarnings("ignore:.*(batching rule|deprecated|torch.jit)")
@torch.no_grad()
def test_hooks_and_whatever_traces_see_the_call(layer, x):
    other, exported = x * 2, torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    traces = exported.module(), torch.fx.experimental.proxy_tensor.make_fx(layer)(x), torch.vmap(layer)
    assert all(torch.equal(each(other), layer(other)) for each in traces)
    expected = layer(other) + 1
    layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
    layer.register_forward_hook(lambda *args: args[-1] + 1)
    assert torch.equal(layer(x), expected)


@pytest.fixture
def launches(monkeypatch):
    """For each call of a layer's kernels, whether it quantized."""
    seen, compiled = [], calls.compiled_layer

    def watched(*ops):
        return lambda quantizes, *args: (seen.append(quantizes), compiled(*ops)(quantizes, *args))

    monkeypatch.setattr(calls, "compiled_layer", watched)
    monkeypatch.setattr(calls, "_known", {})
    return seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_is_one_call_and_a_shared_input_is_quantized_once(mode, launches, device):
    model, ids = tiny("square").to(device), IDS.to(device)
    quantize_(model)
    expected = model(ids).logits  # with gradients, each layer quantizes for itself
    assert launches == [1] * 7
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for run in (model, copy.deepcopy(model), compiled, compiled):
        launches.clear()
        with mode():
            torch.testing.assert_close(run(ids, use_cache=False).logits, expected)
        assert launches == [1, 0, 0, 1, 1, 0, 1]


@torch.no_grad()
def test_static_scales_share_an_input_only_while_they_are_equal(launches, device):
    model, ids = tiny("square").to(device), IDS.to(device)
    quantize_(model, "static", calibration=[ids])
    for order in ([1, 0, 0, 1, 1, 0, 1], [1, 0, 1, 1, 1, 0, 1]):
        with torch.enable_grad():
            expected = model(ids).logits
        launches.clear()
        assert torch.equal(model(ids).logits, expected) and launches == order
        model.model.layers[0].self_attn.v_proj.input_scale.mul_(0.3)


@pytest.mark.parametrize("recipe", ["rowwise", "static", "block", fp8.Recipe(weights=(128, 128))], ids=str)
@torch.no_grad()
def test_for_one_token_the_layers_that_read_it_are_one_call(recipe, device, monkeypatch):
    model, token = tiny("square").to(device), IDS[:1, :1].to(device)
    attention, counts, run_several = model.model.layers[0].self_attn, [], calls.run_several
    attention.k_proj.bias = torch.nn.Parameter(torch.randn_like(attention.k_proj.weight[:, 0]))
    quantize_(model, recipe, calibration=[IDS.to(device)] if recipe == "static" else None)
    for owner in (calls, operators):
        monkeypatch.setattr(
            owner, "run_several", lambda *args: (counts.append(len(args[1]) // 4), run_several(*args))[1]
        )

    def outputs(run):
        result = run(token, use_cache=True)
        return result.logits, result.past_key_values.layers[0].keys

    with torch.enable_grad():
        expected = outputs(model)
    torch.compiler.reset()
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        counts.clear()
        torch.testing.assert_close(outputs(run), expected)
        assert counts == [3, 2]
    counts.clear()
    attention.k_proj.register_forward_pre_hook(lambda _, args: args[0] * 0)
    assert not torch.equal(outputs(model)[1], expected[1]) and counts == [2]


@torch.inference_mode()
def test_an_input_that_may_have_changed_is_quantized_again(launches):
    model, x = tiny("square"), torch.randn(3, 256)
    quantize_(model)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj(x)
    assert torch.equal(mlp.up_proj(x.neg_()), mlp.up_proj(x.clone()))
    expected = mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(-x))
    mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0].neg_())
    assert torch.equal(mlp(x), expected) and all(launches)


def test_a_first_call_that_compiles_says_so(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_FP8_CACHE_DIR", str(tmp_path))
    quantize_(model := torch.nn.Sequential(torch.nn.Linear(24, 40)))
    with caplog.at_level(logging.WARNING, "tvm_fp8"):
        model(torch.ones(1, 24)), model(torch.ones(5, 24))
    (message,) = caplog.messages
    assert "compiling a kernel for a layer of 40 x 24" in message


@pytest.mark.parametrize(("kind", "scaling"), [(Quantize, "row"), (CastRows, "tensor")])
def test_a_layers_call_passes_the_cuda_compiler(kind, scaling, tmp_path):
    held_as, target = encoding(scaling=scaling), resolve_target(HOPPER)
    ops = kind(128, "bfloat16", held_as), Linear(64, 128, held_as, held_as, "bfloat16", "bfloat16")
    func = layer_function(*ops, target)
    lone_row = lone_row_function(
        ops[0], [ops[1], dataclasses.replace(ops[1], n=24, bias_dtype=None)], 3, target
    )
    assert all("tirx.kernel_launch_params" in each.attrs for each in (func, lone_row()))
    assert len(kernels_of(build(func, target), "sm_90a", tmp_path)) > 2
    assert len(kernels_of(build(lone_row(), target), "sm_90a", tmp_path)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "dtype", "recipe"),
    [
        (4096, 14336, torch.bfloat16, fp8.Recipe()),
        (203, 2704, torch.float16, fp8.Recipe(activation_format="e5m2", weights=(128, 128))),
        (9000, 16, torch.float32, fp8.Recipe(weights="tensor", activations="tensor")),
        (1024, 4112, torch.bfloat16, fp8.Recipe(activations="tensor", static=True)),
    ],
)
@torch.no_grad()
def test_a_lone_token_gets_the_same_codes_within_the_product(n, k, dtype, recipe):
    """Twice the same row goes through the quantizer's own kernel."""
    model = torch.nn.Sequential(torch.nn.Linear(k, n)).to("cuda", dtype)
    quantize_(model, recipe, calibration=[torch.randn(9, k).to("cuda", dtype)] if recipe.static else None)
    rows = torch.randn(1, 7, k + 1, device="cuda", dtype=dtype) * 3
    rows[0, 1], rows[0, 2, -1], rows[0, 3, 5], rows[0, 4, -1] = 0, 900, torch.nan, torch.inf
    rows[0, 5] *= torch.finfo(dtype).smallest_normal
    for x in rows[..., 1:].split(1, 1):  # which are not aligned
        torch.testing.assert_close(model(x), model(x.repeat(2, 1, 1))[:1], rtol=0, atol=0, equal_nan=True)
    last = rows[..., 1:].contiguous()[:, -1:]  # whose first stride is unusual
    assert torch.equal(model(last), model(x)) and torch.equal(model(last.flatten()), model(x).flatten())


def test_encode_takes_torchs_bfloat16(device):
    x = torch.randn(100, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert fp8.encode(x, "e4m3").tolist() == x.to(torch.float8_e4m3fn).view(torch.uint8).tolist()
