"""Many of transformers' architectures, tiny: what their attention becomes, and their results."""

import pytest
import torch
import transformers

import tvm_fp8 as fp8

PADDED, GENERAL = "padding as lengths", "a general mask or bias"
CAUSAL, WINDOW = f"causal, {PADDED}", f"causal, a window of 9, {PADDED}"
SIZES = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
IMAGES = {"image_size": 32, "patch_size": 8}
# The options of each, and what its attentions become.
ARCHITECTURES = {
    "albert": ({}, {PADDED}),
    "bart": (DECODER, {PADDED, "causal"}),
    "bloom": ({}, {f"causal, {GENERAL}"}),
    "deberta-v2": ({"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, {GENERAL}),
    "dinov2": (IMAGES, {"no mask"}),
    "distilbert": ({"hidden_dim": 64}, {PADDED}),
    "gemma2": (GROUPED | {"sliding_window": 9}, {f"{CAUSAL}, softcap", f"{WINDOW}, softcap"}),
    "gemma3_text": (GROUPED | {"sliding_window": 9}, {WINDOW}),
    "gpt_neox": ({}, {CAUSAL}),
    "modernbert": ({"local_attention": 8}, {PADDED, GENERAL}),
    "mpnet": ({}, {GENERAL}),
    "opt": ({"ffn_dim": 64, "word_embed_proj_dim": 128}, {CAUSAL}),
    "phi3": ({}, {CAUSAL}),
    "qwen3": (GROUPED, {CAUSAL}),
    "roberta": ({}, {PADDED}),
    "t5": (
        {"d_kv": 32, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 0},
        {PADDED, GENERAL, f"causal, {GENERAL}"},
    ),
}


def model_and_inputs(name):
    config = transformers.AutoConfig.for_model(name, **SIZES, **ARCHITECTURES[name][0])
    original = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    if original.main_input_name == "pixel_values":
        return original, {"pixel_values": torch.randn(5, 3, 32, 32)}, torch.ones(5, 17, dtype=torch.bool)
    ids, is_real = torch.randint(3, 99, (3, 140)), torch.arange(140) < torch.tensor([[140], [129], [3]])
    more = {"decoder_input_ids": ids} if name == "t5" else {}
    return original, {"input_ids": ids, "attention_mask": is_real.long(), **more}, is_real


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_with_no_layer_quantized(name, target):
    """A GPU runs in 16 bits, and is held to what torch's own bfloat16 gives."""
    original, inputs, is_real = model_and_inputs(name)
    model = fp8.compile_model(
        original, fp8.Recipe(exclude="*"), target, progress=False, check=False, dtype="bfloat16"
    )
    notes = {note.removeprefix("fused, unquantized, ") for note in model.report.attention.values()}
    assert notes == ARCHITECTURES[name][1]
    with torch.no_grad():
        got, expected = model(**inputs)[is_real], original(**inputs)[0][is_real]
        rounded = original.bfloat16()(
            **{key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
        )
    if target == "llvm":
        torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    else:
        errors = [(each - expected).norm(dim=-1) for each in (got, rounded[0][is_real])]
        assert errors[0].mean() <= errors[1].mean() and errors[0].max() <= 1.5 * errors[1].max()
