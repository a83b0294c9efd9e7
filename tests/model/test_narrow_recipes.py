"""The recipes mxfp8, mxfp4 and nvfp4, in PyTorch, in compiled models and in `generate`."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from decoders import compiled, decoder, errors, prompts_of
from emulation import NARROW, assert_same_but_for_ties, emulated_narrow, kl_divergence
from references import NF4
from safetensors.torch import load_file

import tvm_fp8 as fp8
from tvm_fp8.torch import quantize_
from tvm_fp8.torch.samples import default_text

IDS = torch.randint(99, (2, 12), generator=torch.Generator().manual_seed(0))
# One seeded layer with a byte for each e2m1 code, from the release dd230d0. Never regenerate it.
RELEASED = Path(__file__).with_name("four_bits_version_2")


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", "mxfp8"),
        ("llama", "nvfp4"),
        ("mixtral", "mxfp4"),
        pytest.param("llama", "mxfp4", marks=pytest.mark.slow),
        pytest.param("mixtral", "nvfp4", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_each_entry_point_gives_the_emulation(kind, recipe, device, target, tmp_path):
    original = decoder(kind)
    emulation = emulated_narrow(original, recipe)
    expected, swapped = emulation(IDS).logits, copy.deepcopy(original).to(device)
    quantize_(swapped, recipe)
    assert_same_but_for_ties(swapped(IDS.to(device)).logits, expected)
    compiled(original, target, recipe, dtype="float32").save(tmp_path)
    model = fp8.load_model(tmp_path, target)
    assert_same_but_for_ties(model(IDS), expected)
    prompts = prompts_of(5, 19)
    assert errors(emulation, prompts, model.generate(prompts, 4)).abs().median() < 0.02
    if recipe == "nvfp4":
        assert_same_but_for_ties(compiled(swapped, target, None, dtype="float32")(IDS).cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("recipe", NARROW)
@torch.no_grad()
def test_with_16_bit_activations(recipe, dtype):
    original, ids = (
        decoder("llama", hidden_size=128, intermediate_size=320, initializer_range=0.05),
        IDS.repeat(70, 1),
    )
    exact, expected = original.to(dtype).float()(ids).logits, emulated_narrow(original, recipe)(ids).logits
    got = compiled(original.to(dtype), "cuda", recipe)(ids).cpu()
    assert kl_divergence(exact, got) < 1.15 * kl_divergence(exact, expected)


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4", fp8.Recipe(format=NF4, weights=(1, 64))], ids=str)
def test_a_layer_keeps_no_more_than_its_packed_weight(recipe, device):
    model = torch.nn.Sequential(torch.nn.Linear(256, 48, bias=False), torch.nn.Linear(47, 8)).to(device)
    report, layer = quantize_(model, recipe), model[0]
    x = torch.randn(3, 256, device=device, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.clone().sum(0))
    assert sum(each.nbytes for each in layer.buffers()) == report.layers[0].bytes_after <= 0.29 * 2 * 256 * 48
    assert layer.weight.shape == (48, 256) and layer.in_features == 256 and not list(layer.parameters())
    assert model[1].weight_data.shape == (8, 47) and ["packed" in x.note for x in report.layers] == [
        True,
        False,
    ]
    with torch.no_grad():
        before = layer(x)
        layer.weight *= 4
        traced = (
            torch.compile(layer, fullgraph=True, backend="aot_eager"),
            torch.export.export(layer, (x,)).module(),
        )
        for run in (layer, *traced):
            torch.testing.assert_close(run(x), 4 * before)


def test_what_the_release_stored_with_a_byte_for_each_code_opens(device, target):
    expected, x = np.load(RELEASED.with_suffix(".npy")), torch.eye(64)
    np.testing.assert_allclose(fp8.load_model(RELEASED, target)(x.numpy()), expected, atol=1e-6)
    model = torch.nn.Sequential(torch.nn.Linear(64, 8)).to(device)
    quantize_(model, fp8.Recipe(format="e2m1fn", weights="mx", activations=None))
    model.load_state_dict(load_file(f"{RELEASED}_state.safetensors"))
    np.testing.assert_allclose(model(x.to(device)).detach().cpu(), expected, atol=1e-6)


def test_nvfp4_is_weight_only():
    with pytest.raises(ValueError, match="pass activations=None"):
        fp8.Recipe(format="e2m1fn", weights="nvfp4")


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("recipe", NARROW)
@torch.no_grad()
def test_a_real_model_loses_no_more_than_the_recipe_does(recipe, target):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(default_text(), verbose=False).input_ids
    ids = torch.tensor(ids[:2048]).reshape(4, 512)
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact, model = original(ids).logits, fp8.compile_model(name, recipe, target, progress=False, check=False)
    allowed = kl_divergence(exact, emulated_narrow(original, recipe)(ids).logits)
    print(f"{recipe}: {(ratio := kl_divergence(exact, model(ids).cpu()) / allowed):.3f} times {allowed:.4f}")
    assert ratio <= 1.15
