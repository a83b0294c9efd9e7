"""What we write, other programs open, and what they write opens here as it does in transformers."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from emulation import assert_same_but_for_ties
from safetensors.torch import save_file
from support import tensors_in
from tiny_models import saved_with_tokenizer, tiny

import tvm_fp8 as fp8
from tvm_fp8.checkpoints.layouts import _PRESETS, _scaling_of
from tvm_fp8.torch import load_checkpoint, quantize_, quantize_checkpoint
from tvm_fp8.torch.stack import Stack

IDS = torch.randint(2, 90, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
pytestmark = pytest.mark.usefixtures("no_gradients")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, change):
    change(config := config_in(folder))
    (folder / "config.json").write_text(json.dumps(config))


def llava(folder):
    saved_with_tokenizer("square", folder)
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(vocab_size=99, **SIZES),
        image_token_index=98,
    )
    images, tokenizer = transformers.CLIPImageProcessor(), transformers.AutoTokenizer.from_pretrained(folder)
    transformers.LlavaProcessor(images, tokenizer, patch_size=8).save_pretrained(folder)
    return transformers.LlavaForConditionalGeneration(config).eval()


def experts(_):
    sizes = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 32,
        "num_key_value_heads": 2,
    }
    return transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(vocab_size=99, **sizes, **SIZES)
    ).eval()


def with_wide_experts(model):
    """transformers widens the experts' weights as it loads them, and does not round their inputs."""
    state, model = model.state_dict(), copy.deepcopy(model)
    stacks = {name: each.dequantized() for name, each in model.named_modules() if isinstance(each, Stack)}
    model.load_state_dict({k: v for k, v in state.items() if k.rpartition(".")[0] not in stacks} | stacks)
    return model


def falcon(_):
    return transformers.FalconForCausalLM(transformers.FalconConfig(vocab_size=99, **SIZES)).eval()


@pytest.mark.parametrize("make", [llava, experts, falcon])
def test_ignore_has_every_wide_matrix_under_both_of_its_names(make, tmp_path):
    (model := make(tmp_path / "wide")).save_pretrained(tmp_path / "wide")
    recipe = fp8.Recipe(exclude="*vision_tower*" if make is llava else ())
    quantize_checkpoint(tmp_path / "wide", tmp_path / "written", recipe)
    report = quantize_(model, recipe)
    model.save_pretrained(tmp_path / "saved")
    for folder in (tmp_path / "written", tmp_path / "saved"):
        ignored = set(config_in(folder)["quantization_config"]["ignore"])
        for key, each in tensors_in(folder).items():
            if each.ndim == 2 and key.endswith(".weight") and "embed" not in key:
                assert (key.removesuffix(".weight") in ignored) == (each.itemsize > 1), key
        assert all((layer.name in ignored) != layer.quantized for layer in report.layers)
        assert torch.equal(load_checkpoint(folder)(IDS).logits, model(IDS).logits)
        if make is not falcon:  # compressed-tensors passes over a subclass's own forward
            expected = with_wide_experts(model)(IDS).logits
            assert_same_but_for_ties(type(model).from_pretrained(folder)(IDS).logits, expected)
    if make is llava:
        assert transformers.AutoProcessor.from_pretrained(tmp_path / "written").patch_size == 8
        edit_config(
            folder, lambda x: x["text_config"].update(quantization_config=x.pop("quantization_config"))
        )
        assert torch.equal(load_checkpoint(folder)(IDS).logits, model(IDS).logits)


@pytest.mark.hub
def test_sentence_transformers_opens_the_result(tmp_path):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    quantize_checkpoint(name, tmp_path)
    assert (tmp_path / "1_Pooling/config.json").is_file()
    before, after = (
        library.SentenceTransformer(str(each), device="cpu").encode("A sentence.")
        for each in (name, tmp_path)
    )
    assert 0.99 < before @ after < 0.99999


def test_side_files_are_kept_and_other_weights_are_not(tmp_path, monkeypatch):
    source = saved_with_tokenizer("square", tmp_path / "source")
    kept, others = ["2_Dense/model.safetensors", "README.md"], ["pytorch_model.bin", "onnx/a.json", "code.py"]
    for name in kept + others:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    monkeypatch.setenv("HOME", str(source))
    for _ in range(2):
        quantize_checkpoint(source, "~/out")
    assert [(source / "out" / name).read_text() for name in kept] == kept
    assert not any((source / "out" / name).exists() for name in [*others, "out", "model.safetensors"])
    (source / "out/2_Dense/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        quantize_checkpoint(source, "~/out")


def test_float16_t5_whose_wo_stays_float32(tmp_path):
    config = transformers.T5Config(vocab_size=99, d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1)
    transformers.T5ForConditionalGeneration(config).half().save_pretrained(tmp_path / "wide")
    report = quantize_checkpoint(tmp_path / "wide", tmp_path / "out")
    expected = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "wide")
    quantize_(expected)
    model = load_checkpoint(tmp_path / "out")
    assert all(layer.quantized for layer in report.layers if layer.name.endswith("wo"))
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    compiled = torch.compile(model.encoder, backend="eager", fullgraph=True)
    assert torch.equal(compiled(IDS)[0], expected.encoder(IDS)[0])
    assert torch.equal(model(IDS, decoder_input_ids=IDS).logits, expected(IDS, decoder_input_ids=IDS).logits)


def test_mx_of_a_float16_model_opens_in_transformers(tmp_path):
    tiny("square").half().save_pretrained(tmp_path / "wide")
    quantize_checkpoint(tmp_path / "wide", tmp_path / "out", "mx")
    quantize_(model := load_checkpoint(tmp_path / "wide"), "mx")
    assert torch.equal(load_checkpoint(tmp_path / "out")(IDS).logits, model(IDS).logits)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits
    assert torch.cosine_similarity(theirs.float(), model(IDS).logits.float(), dim=-1).min() > 0.99


def test_an_mx_checkpoint_of_version_1_keeps_the_ocps_rule(tmp_path):
    (model := tiny("square")).save_pretrained(tmp_path / "wide")
    quantize_checkpoint(tmp_path / "wide", out := tmp_path / "out", "mx")
    quantize_(model, "mx")
    groups = lambda config: config["quantization_config"]["config_groups"]  # noqa: E731
    edit_config(out, lambda config: groups(config)["group_0"]["input_activations"].pop("observer_kwargs"))
    assert torch.equal(load_checkpoint(out)(IDS).logits, model(IDS).logits)
    index = out / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {}}))
    theirs = load_checkpoint(out)
    assert not torch.equal(theirs(IDS).logits, model(IDS).logits)
    theirs.load_state_dict(model.state_dict())  # as a state that was saved under the OCP's rule


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"]])
def test_an_architecture_that_is_missing_or_misspelt_keeps_its_head(architectures, tmp_path):
    tiny("square").save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(architectures=architectures))
    assert torch.equal(load_checkpoint(tmp_path)(IDS).logits, tiny("square")(IDS).logits)
    tiny("square").model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.pop("architectures"))
    assert type(load_checkpoint(tmp_path)) is transformers.LlamaModel


def test_fp8_tensors_that_transformers_drops_and_a_dtype(tmp_path):
    quantize_(model := tiny("square"))
    model.save_pretrained(tmp_path / "out")
    tensors, folder = tensors_in(tmp_path / "out"), shutil.copytree(tmp_path / "out", tmp_path / "mtp")
    more = {key.replace("model.", "mtp."): each.clone() for key, each in tensors.items() if "up_proj" in key}
    save_file(tensors | more, folder / "model.safetensors")
    assert torch.equal(load_checkpoint(folder)(IDS).logits, model(IDS).logits)
    assert load_checkpoint(folder, dtype="bfloat16")(IDS).logits.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="dtype must be one of"):
        load_checkpoint(folder, dtype=torch.int8)


@pytest.mark.parametrize("name", _PRESETS)
def test_a_preset_is_what_compressed_tensors_makes_of_it(name):
    theirs = (
        pytest.importorskip("compressed_tensors").quantization.preset_name_to_scheme(name, []).model_dump()
    )
    for part, ours in _PRESETS[name].items():
        forms = [each and (_scaling_of(each), bool(each.get("dynamic"))) for each in (ours, theirs[part])]
        assert forms[0] == forms[1]
