"""Loading, adapting and saving through transformers and peft."""

import copy
import json
import weakref

import pytest
import torch
import transformers
from emulation import BLOCKS, assert_same_but_for_ties
from tiny_models import saved_with_tokenizer, tiny
from transformers import AutoModelForCausalLM

import tvm_fp8 as fp8
from tvm_fp8.torch import FP8Config, load_checkpoint, quantize_, quantizer
from tvm_fp8.torch.layer import Quantized

IDS = torch.randint(99, (4, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved_with_tokenizer("square", tmp_path_factory.mktemp("original"))


def swapped(architecture="square", recipe=None, **options):
    quantize_(model := tiny(architecture), recipe, **options)
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.get_input_embeddings().weight.device)).logits.cpu()


def quantized_in(model):
    return [name for name, each in model.named_modules() if isinstance(each, Quantized)]


@pytest.mark.parametrize(("architecture", "recipe"), [("square", "block"), ("gpt2", None), ("qwen", None)])
def test_loading_gives_what_quantize_does(architecture, recipe, device, tmp_path):
    tiny(architecture).save_pretrained(tmp_path)
    quantize_(expected := AutoModelForCausalLM.from_pretrained(tmp_path).to(device), recipe)
    config = FP8Config(recipe)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=device)
    assert quantized_in(model) == quantized_in(expected) and model.dtype == expected.dtype
    assert torch.equal(logits(model), logits(expected))
    assert model.float().dtype == torch.float32 and "quantization_config" not in model.config.to_dict()


def test_loading_holds_one_wide_weight_at_a_time_in_the_dtype_asked_for(original, monkeypatch):
    held, alive, quantize = [], [], quantizer.quantize_weight

    def watched(name, matrix, encoding):
        alive.append(sum(each() is not None for each in held))
        held.append(weakref.ref(matrix))
        assert matrix.dtype == torch.bfloat16
        return quantize(name, matrix, encoding)

    monkeypatch.setattr(quantizer, "quantize_weight", watched)
    config = FP8Config(fp8.Recipe(exclude="*down_proj"))
    model = AutoModelForCausalLM.from_pretrained(original, quantization_config=config, dtype=torch.bfloat16)
    assert alive == [0] * 6 and logits(model).dtype == torch.bfloat16


def test_a_new_head_stays_wide_and_trains(original):
    kind, config = transformers.AutoModelForSequenceClassification, FP8Config(fp8.Recipe(head=True))
    model = kind.from_pretrained(original, quantization_config=config)
    assert len(quantized_in(model)) == 7 and model.score.weight.requires_grad


def test_offloaded_layers_run_and_are_saved(original, device, tmp_path):
    layer, near = "model.layers.0", 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), near)
    places |= {f"{layer}.{name}": "cpu" for name in ("self_attn", "input_layernorm")}
    places |= {f"{layer}.{name}": "disk" for name in ("mlp", "post_attention_layernorm")}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    model = AutoModelForCausalLM.from_pretrained(original, quantization_config=FP8Config(), **options)
    expected = logits(swapped().to(device))
    assert torch.equal(logits(model), expected) and model.model.layers[0].mlp.up_proj.weight_data.is_meta
    model(IDS).logits.sum().backward()
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "out")
    options["offload_folder"] = tmp_path / "again"
    again = load_checkpoint(tmp_path / "out", **options)
    assert torch.equal(logits(again), expected) and again.model.layers[0].mlp.up_proj.weight_data.is_meta


@pytest.mark.parametrize(
    ("architecture", "recipe", "message"),
    [
        ("square", "static", "load the model, and then call quantize_"),
        ("square", fp8.Recipe(exclude="typo"), "matches no layer"),
        ("square", fp8.Recipe(attention=True), "only compile_model quantizes attention"),
        ("qwen", fp8.Recipe(head=True), "lm_head is tied"),
    ],
)
def test_what_cannot_be_loaded_is_refused(architecture, recipe, message, tmp_path):
    tiny(architecture).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FP8Config(recipe))


def test_a_weight_with_nan_is_named(tmp_path):
    (model := tiny("square")).model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="up_proj holds NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FP8Config())


@pytest.mark.parametrize("recipe", BLOCKS)
def test_a_saved_model_reopens_to_the_same_logits(recipe, tmp_path):
    model = swapped(recipe=recipe, calibration=[IDS] if recipe == "static" else None)
    model.save_pretrained(tmp_path / "once", max_shard_size="200KB")
    load_checkpoint(tmp_path / "once").save_pretrained(tmp_path / "twice")
    assert torch.equal(logits(load_checkpoint(tmp_path / "twice")), logits(model))
    dtype = torch.bfloat16 if recipe == "mx" else torch.float32
    theirs, loading = AutoModelForCausalLM.from_pretrained(
        tmp_path / "twice", dtype=dtype, output_loading_info=True
    )
    assert not any(loading.values())
    if recipe == "mx":
        assert torch.cosine_similarity(logits(theirs).float(), logits(model), dim=-1).min() > 0.99
    else:
        assert_same_but_for_ties(logits(theirs), logits(model))


def test_layers_of_several_recipes_and_a_wide_one_are_saved_together(tmp_path):
    model = swapped(recipe=fp8.Recipe(exclude="*mlp*"))
    quantize_(model, fp8.Recipe(weights="tensor", activations=None, exclude="*down_proj"))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (
        config["ignore"] == ["model.layers.0.mlp.down_proj", "lm_head"] and len(config["config_groups"]) == 2
    )
    assert torch.equal(logits(load_checkpoint(tmp_path)), logits(model))
    assert_same_but_for_ties(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("architecture", "recipe", "message"),
    [
        ("gpt2", None, "only a torch.nn.Linear"),
        ("qwen", fp8.Recipe(head=True), "weight of its own, unlike lm_head"),
        ("llama", "block", "multiple of a group of 128"),
        ("llama", fp8.Recipe(format="e5m2"), "holds e4m3"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_a_file_is_written(architecture, recipe, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        swapped(architecture, recipe).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_of_which_only_a_part_was_given_to_quantize_is_not_saved_wrongly(tmp_path):
    quantize_((model := tiny("square")).model.layers)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="part of a layer's state"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_quantized_head_follows_resized_embeddings(is_tied):
    config = copy.deepcopy(tiny("square").config)
    config.tie_word_embeddings = is_tied
    model = transformers.LlamaForCausalLM(config).eval()
    quantize_(model, fp8.Recipe(head=True, activations=None))
    before = logits(model)
    model.resize_token_embeddings(120, mean_resizing=False)
    assert logits(model).shape[-1] == model.get_output_embeddings().out_features == 120
    torch.testing.assert_close(logits(model)[..., :99], before, rtol=0, atol=0.2 if is_tied else 1e-4)


@pytest.mark.parametrize("is_quantized_first", [True, False])
@pytest.mark.parametrize("architecture", ["square", "gpt2"])
def test_lora_trains_saves_loads_and_merges(architecture, is_quantized_first, device, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=architecture == "gpt2")
    model = peft.get_peft_model((swapped if is_quantized_first else tiny)(architecture).to(device), lora)
    if not is_quantized_first:
        quantize_(model)
    names = quantized_in(model)
    assert len(names) == len(quantized_in(swapped(architecture))) and all(
        "base_layer" in each for each in names
    )
    before, ids = logits(model), IDS.to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    with model.disable_adapter():
        assert torch.equal(logits(model), before)
    trained = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(swapped(architecture).to(device), tmp_path / "adapter")
    assert torch.equal(logits(again), trained)
    for merged in (model.merge_and_unload(), again.merge_and_unload(safe_merge=True)):
        assert len(quantized_in(merged)) == len(names)
        assert (logits(merged) - trained).norm() < 0.2 * (before - trained).norm()
    if architecture == "square":
        merged.save_pretrained(tmp_path / "merged")
        assert torch.equal(logits(load_checkpoint(tmp_path / "merged", device)), logits(merged))


def test_static_scales_ignore_padding():
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(256, 256, bias=False)

        def forward(self, x, attention_mask):
            return self.layer(x) * attention_mask[..., None]

    x, mask = torch.randn(2, 5, 256), torch.arange(5) < torch.tensor([[5], [3]])
    batch = {"x": x.masked_fill(~mask[..., None], 1e6), "attention_mask": mask}
    quantize_(model := Masked(), "static", calibration=batch)
    assert float(model.layer.input_scale) == pytest.approx(float(x[mask].abs().max()) / 448)


def test_calibration_takes_chats(original):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    chat = [{"role": "user", "content": "the value of"}, {"role": "assistant", "content": "a object"}]
    one, two, ids = (
        quantize_(tiny("square"), calibration=data, tokenizer=tokenizer).quality
        for data in (chat, [chat, chat], torch.tensor([[2, 12, 4, 3, 11]]))
    )
    assert one == ids and two["tokens"] == 10
    with pytest.raises(ValueError, match="with a chat template"):
        quantize_(tiny("square"), calibration=chat)
