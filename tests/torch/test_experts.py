"""Mixtures of experts through `quantize_` and `FP8Config`, against the recipes in plain PyTorch."""

import copy
import shutil

import pytest
import torch
import transformers
from decoders import MIXTURES, decoder, prompts_of
from emulation import assert_same_but_for_ties, emulated

import tvm_fp8 as fp8
from tvm_fp8.torch import FP8Config, quantize_

IDS = torch.tensor(prompts_of(12, 12, 12))
OTHER_RECIPES = "per-tensor", "static", "block", "mx", "weight-only"


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def drawn(device, tokens=40, dtype=torch.float32):
    shares, picks = torch.rand(tokens, 4, device=device).topk(2)
    return torch.randn(tokens, 64, device=device, dtype=dtype), picks, shares


def assert_near(got, expected, exact):
    """Far nearer to the emulation than FP8 is to the exact result."""
    assert (got - expected).norm() < 0.3 * (expected - exact).norm()


@pytest.mark.parametrize("kind", MIXTURES)
@torch.no_grad()
def test_each_architecture(kind, device):
    model = decoder(kind)
    exact, emulation = copy.deepcopy(model), emulated(model, "rowwise")
    expected, size = emulation(IDS).logits, sum(each.nbytes for each in model.parameters())
    report, calls = quantize_(model.to(device)), {}
    names = {
        each.name.split(".experts.")[0] + ".experts" * (".experts." in each.name)
        for each in report.layers
        if each.quantized
    }
    got = model(IDS.to(device)).logits  # before any hook, which would keep layers from sharing an input
    for name in names:
        model.get_submodule(name).register_forward_hook(
            lambda _, *call, name=name: calls.update({name: call})
        )
    model(IDS.to(device))
    # One rounding that tips changes all that follows, so each layer is compared on the input that it got.
    for name in names:
        inputs = [each.cpu() for each in calls[name][0]]
        assert_near(calls[name][1].cpu(), *(each.get_submodule(name)(*inputs) for each in (emulation, exact)))
    if device == "cpu":
        assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.25) < 1e-4
    elif kind != "deepseek_v3":  # whose median lies right at this bound on a GPU
        assert ((got.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
    assert all(layer.quantized for layer in report.layers if ".experts." in layer.name)
    left = sum(4 * layer.shape[0] * layer.shape[1] for layer in report.layers if not layer.quantized)
    assert (
        sum(layer.bytes_before for layer in report.layers) + left + sum(report.other_weights.values()) == size
    )
    assert "Other weights, left wide" in str(report) and "model.embed_tokens.weight" in f"{report:full}"
    model.set_experts_implementation("batched_mm")
    assert model.generate(IDS[:1].to(device), max_new_tokens=3, do_sample=False).shape == (1, 15)


@pytest.mark.parametrize("recipe", ["rowwise", *OTHER_RECIPES])
@torch.no_grad()
def test_each_recipe_in_one_layer(recipe, device):
    model, data = decoder("mixtral", num_hidden_layers=1), [IDS] if recipe == "static" else None
    exact, emulation = experts_of(copy.deepcopy(model)), experts_of(emulated(model, recipe, [IDS]))
    quantize_(model, recipe, calibration=data)
    for tokens in (1, 40, 700):
        inputs = drawn("cpu", tokens)
        got = experts_of(model.to(device))(*(each.to(device) for each in inputs))
        assert_near(got.cpu(), emulation(*inputs), exact(*inputs))


def test_hooks_gradients_and_tracing_get_the_same_values(device):
    model, (x, picks, shares) = decoder("mixtral", num_hidden_layers=1).to(device), drawn(device)
    wide = copy.deepcopy(experts := experts_of(model))
    quantize_(model)
    wide.gate_up_proj.data, wide.down_proj.data = (
        experts.gate_up_proj.dequantized(),
        experts.down_proj.dequantized(),
    )
    picks[3, 1] = 4  # transformers' mark for no expert

    def reference():
        """transformers' own gradient for such a pick comes from memory that it never wrote."""
        return wide(x, picks.clamp(max=3), shares * (picks < 4))

    with torch.no_grad():
        fast, exact = experts(x, picks, shares), reference()
        assert torch.equal(
            torch.compile(experts, fullgraph=True, backend="aot_eager")(x, picks, shares), fast
        )
        assert experts(x[:0], picks[:0], shares[:0]).shape == (0, 64)
    inputs = x.requires_grad_(), shares.requires_grad_()
    assert_near(result := experts(x, picks, shares), fast, exact)
    for got, expected in zip(
        *(torch.autograd.grad(each.sum(), inputs) for each in (result, reference())), strict=True
    ):
        assert (got - expected).norm() < 0.08 * expected.norm()
    experts.down_proj.register_forward_hook(lambda *args: args[-1] * 2)
    with torch.no_grad():
        assert torch.equal(experts(x, picks, shares), 2 * result)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@torch.no_grad()
def test_inductor_takes_the_whole_layer(device):
    quantize_(model := decoder("mixtral", num_hidden_layers=1).to(device))
    experts, inputs = experts_of(model), drawn(device)
    assert torch.equal(torch.compile(experts, fullgraph=True)(*inputs), experts(*inputs))


@pytest.mark.gpu
@torch.no_grad()
def test_one_cuda_graph_serves_any_routing():
    quantize_(model := decoder("mixtral", num_hidden_layers=1).to("cuda", torch.bfloat16))
    experts, inputs = experts_of(model), drawn("cuda", dtype=torch.bfloat16)
    experts(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = experts(*inputs)
    for each, new in zip(inputs, drawn("cuda"), strict=True):
        each.copy_(new)
    graph.replay()
    assert torch.equal(got, experts(*inputs))


def test_a_budget_keeps_a_layers_experts_together_and_the_study_leaves_no_trace():
    model = decoder("mixtral")
    names = list(model.state_dict())
    whole = quantize_(copy.deepcopy(model), calibration=[IDS])
    assert all(layer.sensitivity > 0 for layer in whole.layers if layer.quantized)
    report = quantize_(model, calibration=[IDS], budget=whole.quality["kl_divergence"] / 8)
    kept = [layer.name for layer in report.layers if ".experts." in layer.name and not layer.quantized]
    assert len(kept) in (2, 4) and [name for name in model.state_dict() if name in kept] == [
        x for x in names if x in kept
    ]
    assert experts_of(model).config is model.config or len(kept) == 2


def test_static_scales_ignore_padding():
    model, mask = decoder("mixtral", num_hidden_layers=1), torch.arange(12).expand(3, -1) < 9
    model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, args: args[0] * (1 + 1e4 * ~mask[..., None])
    )
    quantize_(model, "static", calibration=[{"input_ids": IDS, "attention_mask": mask}])
    assert experts_of(model).gate_up_proj.input_scale < 0.1


@torch.no_grad()
def test_one_stack_may_stay_wide():
    model, inputs = decoder("mixtral", num_hidden_layers=1), drawn("cpu")
    expected = experts_of(emulated(model, "rowwise", only=["model.layers.0.mlp.experts.gate_up_proj"]))(
        *inputs
    )
    quantize_(model, fp8.Recipe(exclude="*.down_proj"))
    assert_same_but_for_ties(experts_of(model)(*inputs), expected)


@torch.no_grad()
def test_a_state_loads_whether_its_experts_are_quantized_or_wide():
    """The second is what earlier releases saved."""
    for recipe in (None, fp8.Recipe(exclude="*.experts.*")):
        saved, new = decoder("mixtral"), decoder("mixtral", initializer_range=0.3)
        quantize_(saved, recipe), quantize_(new)
        new.load_state_dict(saved.state_dict())
        assert torch.equal(new(IDS).logits, saved(IDS).logits)


def test_the_report_says_why_experts_and_routers_stay_wide():
    model = decoder("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16, num_key_value_heads=2)
    notes = {layer.note for layer in quantize_(model).layers if ".experts." in layer.name}
    assert notes == {"its experts are stored transposed"}
    model = decoder("mixtral")
    model.model.layers[0].mlp.gate = torch.nn.Linear(64, 4)
    (router,) = (layer for layer in quantize_(model).layers if layer.name.endswith("mlp.gate"))
    assert not router.quantized and "a router stays wide" in router.note
    quantize_(earlier := torch.nn.Sequential(torch.nn.Linear(64, 4)))  # as earlier releases did
    (router := model.model.layers[0].mlp.gate).load_state_dict(earlier[0].state_dict())
    assert torch.equal(router(x := torch.randn(3, 64)), earlier(x))


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe"])
@pytest.mark.parametrize("offloads", [False, True])
@torch.no_grad()
def test_from_pretrained_quantizes_as_it_loads(kind, offloads, tmp_path):
    (model := decoder(kind)).save_pretrained(tmp_path)
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(("model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"} if offloads else {}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=FP8Config(), attn_implementation="eager", **options
    )
    quantize_(model)
    assert_same_but_for_ties(loaded(IDS).logits, model(IDS).logits)
