"""Mixtures of experts through `compile_model`."""

import pytest
import torch
import transformers
from decoders import UNQUANTIZED, decoder, prompts_of
from emulation import emulated, kl_divergence
from support import HOPPER

import tvm_fp8 as fp8
from tvm_fp8.generation.step_graph import step_graph
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.model.importing import Data, import_program
from tvm_fp8.relax.capture import obstacles
from tvm_fp8.relax.lower import lower
from tvm_fp8.torch import quantize_, quantize_checkpoint
from tvm_fp8.torch.samples import default_text

IDS = torch.tensor(prompts_of(*[40] * 8))


@torch.no_grad()
def test_from_a_folder_with_no_expert_in_memory_and_back_from_a_saved_model(target, tmp_path):
    (original := decoder("qwen3_moe")).save_pretrained(tmp_path / "wide")
    model = fp8.compile_model(tmp_path / "wide", target=target, progress=False, calibration=[IDS[:2]])
    exact, got = original(IDS).logits, model(IDS)
    assert kl_divergence(exact, got) < 1.3 * kl_divergence(exact, emulated(original, "rowwise")(IDS).logits)
    layers = {layer.name.partition("layers.1.mlp.")[2]: layer for layer in model.report.layers}
    assert layers["experts.gate_up_proj"].quantized and layers["experts.down_proj"].sensitivity > 0
    assert "a router stays wide" in layers["gate"].note and "model.embed_tokens" in model.report.other_weights
    model.save(tmp_path / "saved")
    loaded = fp8.load_model(tmp_path / "saved", target)
    assert torch.equal(loaded(IDS), got) and loaded.report == model.report


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["per-tensor", "static", "block", "mx", "weight-only"])
@torch.no_grad()
def test_the_other_recipes(recipe, target):
    original, data = decoder("mixtral"), [IDS] if recipe == "static" else None
    got, exact = (
        fp8.compile_model(original, recipe, target, progress=False, calibration=data)(IDS),
        original(IDS).logits,
    )
    assert kl_divergence(exact, got) < 1.3 * kl_divergence(
        exact, emulated(original, recipe, [IDS])(IDS).logits
    )


@pytest.mark.gpu
@torch.no_grad()
def test_wide_experts_in_16_bits():
    original = decoder("mixtral").bfloat16()
    got = fp8.compile_model(original, UNQUANTIZED, "cuda", progress=False)(IDS)
    theirs, exact = original(IDS).logits, original.float()(IDS).logits
    assert kl_divergence(exact, got) < 1.5 * kl_divergence(exact, theirs)


@pytest.mark.parametrize(
    ("recipe", "quantizers"), [(None, ["quantize"]), pytest.param("weight-only", [], marks=pytest.mark.slow)]
)
def test_a_step_on_hopper_is_one_graph_with_few_kernels_for_the_experts(recipe, quantizers):
    original, target = decoder("qwen3_moe", num_hidden_layers=1).bfloat16(), resolve_target(HOPPER)
    recipe = fp8.Recipe(activations=None) if recipe else None
    program = import_program(original, recipe, Data(check=False), progress=False).program
    step = step_graph(program.for_target(target)[0], program.signature, program.report, program.decoder)
    lowered, choices = lower(step.packed.graph, target)
    kernels = list(dict.fromkeys(each.kernel for each in choices if not each.kernel.startswith("fused")))
    names = [each.split()[0] for each in kernels]
    first, last = names.index("sort"), names.index("weighted")
    assert not obstacles(lowered) and names[first:last] == ["sort", "take", "grouped", *quantizers, "grouped"]
    assert "of its halves" in kernels[first + 2]


def test_experts_that_our_kernels_cannot_compute_are_refused():
    model = decoder("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16, num_key_value_heads=2)
    with pytest.raises(
        ValueError, match="GptOssExperts cannot be compiled, since its experts are stored transposed"
    ):
        fp8.compile_model(model, target="llvm", progress=False)


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_granite_with_real_weights(target, tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)(default_text(), verbose=False).input_ids
    ids, original = (
        torch.tensor(ids[:2048]).view(4, 512),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )
    size = original.get_memory_footprint()
    exact = original.float()(ids).logits
    floor = kl_divergence(exact, emulated(original, "rowwise")(ids).logits)
    quantize_(original)
    ratios = [kl_divergence(exact, original(ids).logits) / floor]
    del original
    with pytest.warns(UserWarning, match="does not read these FP8 experts"):
        quantize_checkpoint(name, tmp_path)
    share = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors")) / size
    model = fp8.compile_model(tmp_path, target=target, progress=False)
    ratios.append(kl_divergence(exact, model(ids)) / floor)
    (reply,) = model.generate([[{"role": "user", "content": "What is the capital of France?"}]], 60)
    print(share, floor, ratios, reply.text)
    assert share <= 0.56 and max(ratios) <= 1.15 and "Paris" in reply.text
