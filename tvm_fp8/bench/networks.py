"""The whole models that are timed, as transformers builds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Network(NamedTuple):
    architecture: str
    config: Mapping[str, Any]  # where it differs from the architecture's default
    shapes: Mapping[str, list[Shape]]  # of the main input, for each kind of device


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
NETWORKS = {
    "bert-base": Network("BertModel", {}, {"cuda": [(32, 512), (1, 128)], "cpu": [(8, 128)]}),
    "vit-base": Network("ViTForImageClassification", {"num_labels": 1000}, {"cuda": [(64, 3, 224, 224)]}),
    "llama-3-8b": Network("LlamaForCausalLM", LLAMA_3_8B, {"cuda": [(1, 2048)]}),
    "distilgpt2": Network("GPT2LMHeadModel", {"n_layer": 6, "use_cache": False}, {"cpu": [(8, 128)]}),
}
