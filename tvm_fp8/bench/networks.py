"""The whole models that are timed, as transformers builds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Network(NamedTuple):
    architecture: str
    config: Mapping[str, Any]  # where it differs from the architecture's default
    shapes: Mapping[str, list[Shape]]  # of the main input, for each kind of device
    channels_last: bool = False  # whether torch's side runs so


LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "use_cache": False,
}
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "use_cache": False,
}
NETWORKS = {
    "bert-base": Network("BertModel", {}, {"cuda": [(32, 512), (1, 128)], "cpu": [(8, 128)]}),
    "vit-base": Network("ViTForImageClassification", {"num_labels": 1000}, {"cuda": [(64, 3, 224, 224)]}),
    "resnet-50": Network(
        "ResNetForImageClassification",
        {"num_labels": 1000, "image_size": 224},
        {"cuda": [(64, 3, 224, 224)], "cpu": [(1, 3, 224, 224)]},
        channels_last=True,
    ),
    "llama-3-8b": Network("LlamaForCausalLM", LLAMA_3_8B, {"cuda": [(1, 2048)]}),
    "distilgpt2": Network("GPT2LMHeadModel", {"n_layer": 6, "use_cache": False}, {"cpu": [(8, 128)]}),
}
_SMOLLM2_360M = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "num_hidden_layers": 32,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
_ENDLESS = {"eos_token_id": None, "max_position_embeddings": 32768, "use_cache": True}
# What generates on each kind of device.
GENERATORS = {
    "cuda": Network("LlamaForCausalLM", LLAMA_3_8B | _ENDLESS, {}),
    "cpu": Network("LlamaForCausalLM", _SMOLLM2_360M | _ENDLESS, {}),
}
