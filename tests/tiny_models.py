"""Real architectures, small, with seeded weights."""

import copy

import torch
import transformers
from support import fake_quantize
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.pytorch_utils import Conv1D

WORDS = ["[PAD]", "[UNK]", "the", "a", "of", "is", "to", "and", "in", "that", "for", "object", "value"]


def tiny(architecture, vocab_size=99, depth=2):
    torch.manual_seed(0)
    shared = {"vocab_size": vocab_size, "initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0}
    layers = {
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": depth,
        "num_attention_heads": 4,
    }
    layers |= shared | {"max_position_embeddings": 48}
    if architecture == "gpt2":
        config = transformers.GPT2Config(n_embd=64, n_layer=depth, n_head=4, n_positions=48, **shared)
        return transformers.GPT2LMHeadModel(config).eval()
    if architecture == "bert":
        return transformers.BertModel(transformers.BertConfig(**layers)).eval()
    if architecture == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **layers)
        return transformers.ViTForImageClassification(config).eval()
    if architecture == "qwen":
        config = transformers.Qwen2Config(num_key_value_heads=2, tie_word_embeddings=True, **layers)
        return transformers.Qwen2ForCausalLM(config).half().eval()
    if architecture == "square":  # a Llama whose layers all share one kernel, with 2 x 2 blocks of 128
        layers |= {
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 1,
            "initializer_range": 0.05,
        }
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**layers)).eval()
    config = transformers.LlamaConfig(num_key_value_heads=2, **layers)
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()


def saved_with_tokenizer(architecture, folder, **sizes):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", chat_template=template
    ).save_pretrained(folder)
    tiny(architecture, **sizes).save_pretrained(folder)
    return folder


def with_fake_quantized_weights(model):
    """The same model in plain PyTorch, with the values that FP8 weights hold."""
    model = copy.deepcopy(model).float()
    for name, layer in model.named_modules():
        if isinstance(layer, Conv1D):
            layer.weight.data = fake_quantize(layer.weight.T).T
        elif isinstance(layer, torch.nn.Linear) and name not in ("lm_head", "classifier"):
            layer.weight.data = fake_quantize(layer.weight)
    return model
