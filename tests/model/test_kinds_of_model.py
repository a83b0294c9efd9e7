"""Models with several outputs, a decoder's input, or a processor: tiny ones, and real ones by name."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import tiny

import tvm_fp8 as fp8

WIDE = fp8.Recipe(exclude=("*",))


def quickly(model, target="llvm"):
    """These tests compare with the original themselves."""
    return fp8.compile_model(model, WIDE, target, progress=False, check=False)


def assert_same(model, original, inputs, **more):
    with torch.no_grad():
        expected = original(**inputs, **more)
    expected = {name: each for name, each in expected.items() if torch.is_tensor(each)}
    got = model.run(**inputs)
    assert list(got) == list(expected)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_both_outputs_of_question_answering_from_all_that_a_tokenizer_gives(target, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=99, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    original = transformers.DistilBertForQuestionAnswering(config).eval()
    quickly(original, target).save(tmp_path)
    model, ids = fp8.load_model(tmp_path, target), torch.randint(99, (2, 5))
    inputs = {"input_ids": ids, "attention_mask": (ids > 20).long(), "token_type_ids": ids % 2}
    assert_same(model, original, inputs)
    torch.testing.assert_close(model(transformers.BatchEncoding(inputs)), model.run(**inputs)["start_logits"])
    with pytest.raises(TypeError, match="takes input_ids, attention_mask, each once"):
        model(ids, head_mask=ids)


def test_a_decoder_takes_its_first_step_by_default():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=99, decoder_start_token_id=3, **sizes)
    original = transformers.T5ForConditionalGeneration(config).eval()
    model, ids = quickly(original), torch.randint(99, (2, 40))
    assert_same(model, original, {"input_ids": ids[:, :9], "decoder_input_ids": ids})
    assert_same(model, original, {"input_ids": ids}, decoder_input_ids=torch.full((2, 1), 3))


def test_an_image_has_the_processors_size(tmp_path):
    original = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    ).eval()
    original.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 20, "width": 12}}))
    assert_same(quickly(tmp_path), original, {"pixel_values": torch.randn(1, 3, 20, 12)})


def test_a_pooler_that_the_checkpoint_lacks_gives_no_output(tmp_path):
    tiny("bert", depth=0).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: each for name, each in weights.items() if "pooler" not in name}, tmp_path / "model.safetensors"
    )
    assert list(fp8.compile_model(tmp_path, None, "llvm", progress=False).run([[1, 2]])) == [
        "last_hidden_state"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["Qwen3", "Roberta", "MPNet", "Albert", "DebertaV2", "Bart", "Mistral", "Gemma2", "ModernBert"]
)
def test_other_architectures_pass_the_check_and_take_any_length(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {
        "Bart": {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2},
        "DebertaV2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
        "Mistral": {"sliding_window": 9},
        "ModernBert": {"pad_token_id": 0},
    }.get(kind, {})
    sizes |= {"num_key_value_heads": 1} if kind in ("Qwen3", "Mistral", "Gemma2") else {}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=99, max_position_embeddings=40, **sizes, **more
    )
    original = getattr(transformers, f"{kind}Model")(config).eval()
    model = fp8.compile_model(original, WIDE, "llvm", progress=False)
    for shape in [(1, 1), (1, 2), (2, 9), (4, 38)]:
        assert_same(model, original, {"input_ids": torch.randint(3, 99, shape)})


def picture(name):
    y, x = np.mgrid[:300, :400]
    pixels = np.stack([x * 255 // 400, y * 255 // 300, ((x - 200) ** 2 + (y - 150) ** 2 < 90**2) * 255], -1)
    processor = getattr(transformers, name[1]).from_pretrained(name[0])
    return processor(Image.fromarray(pixels.astype(np.uint8)), return_tensors="pt")


def sound(name):
    tone = np.sin(np.arange(32000) * 0.1) * np.hanning(32000)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name[0])
    inputs = extractor(tone, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    return {**inputs, "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])}


def text(name):
    passages = ["Paris is the capital of France, and lies on the Seine.", "Bees make honey."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[0])
    inputs = tokenizer(["What is the capital of France?"] * 2, passages, padding=True, return_tensors="pt")
    return {**inputs, "decoder_input_ids": torch.tensor([[0, 1919]] * 2)} if "t5" in name[0] else inputs


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prepare", "outputs"),
    [
        (("microsoft/resnet-50", "ConvNextImageProcessorPil"), picture, ["logits"]),
        (("facebook/dinov2-small", "BitImageProcessorPil"), picture, ["last_hidden_state", "pooler_output"]),
        (("openai/whisper-tiny",), sound, ["logits", "encoder_last_hidden_state"]),
        (("google-t5/t5-small",), text, ["logits", "encoder_last_hidden_state"]),
        (("distilbert/distilbert-base-cased-distilled-squad",), text, ["start_logits", "end_logits"]),
        (("cross-encoder/ms-marco-MiniLM-L6-v2",), text, ["logits"]),
    ],
    ids=["resnet", "dinov2", "whisper", "t5", "squad", "reranker"],
)
def test_real_models_by_name(name, prepare, outputs, target):
    """The import check has compared them tightly. What is left here is FP8's error."""
    model, inputs = fp8.compile_model(name[0], target=target, progress=False), prepare(name)
    architecture = transformers.AutoConfig.from_pretrained(name[0]).architectures[0]
    with torch.no_grad():
        expected = getattr(transformers, architecture).from_pretrained(name[0])(**inputs)
    got = model.run(**inputs)
    assert list(got) == outputs
    errors = {each: float((got[each] - expected[each]).norm() / expected[each].norm()) for each in outputs}
    print(name[0], errors)
    assert max(errors.values()) < 0.25
    if outputs[0].endswith("logits") and "resnet" not in name[0]:
        axis = 0 if "marco" in name[0] else -1
        assert got[outputs[0]].argmax(axis).flatten()[0] == expected[outputs[0]].argmax(axis).flatten()[0]
