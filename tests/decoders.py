"""Small decoders with seeded weights, and what transformers says of the tokens that we generate."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from tokenizers.decoders import ByteLevel

import tvm_fp8 as fp8

VOCABULARY, CONTEXT, WINDOW, SWITCH = 101, 200, 21, 40
UNQUANTIZED = fp8.Recipe(exclude=["*"])
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_WINDOWED = _GROUPED | {"sliding_window": WINDOW}
_GEMMA = _WINDOWED | {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}


def _rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **more}}


_SHORTER = {"original_max_position_embeddings": SWITCH}
DECODERS = {
    "llama": _GROUPED | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORTER),
    "mistral": _WINDOWED | _rope("dynamic", factor=2.0),
    "qwen2": _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 32} | _rope("yarn", factor=5.0, **_SHORTER),
    "gemma2": _GEMMA
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _GEMMA
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        }
    },
    "phi3": _WINDOWED
    | _SHORTER
    | _rope(
        "longrope", short_factor=[1.5] * 6, long_factor=[7.0] * 6, partial_rotary_factor=0.75, **_SHORTER
    ),
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
}
MIXTURES = {
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _GROUPED | {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 96},
    "granitemoe": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _SIZES
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 96}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    | {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
}


def decoder(kind, **changes):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "initializer_range": 0.15}
    shared |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, **shared | (DECODERS | MIXTURES).get(kind, _SIZES) | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def compiled(original, target, recipe=UNQUANTIZED, **options):
    return fp8.compile_model(original, recipe, target, progress=False, check=False, **options)


def prompts_of(*lengths, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCABULARY, (length,), generator=random).tolist() for length in lengths]


@torch.no_grad()
def logprobs_at(original, prompt, reply):
    """A row for each token of the reply. With LongRoPE, a forward pass depends on its length."""
    ids = torch.tensor([prompt + reply.tokens[:-1]])
    logits = original(ids).logits[0]
    if len(prompt) <= SWITCH < ids.shape[1]:
        logits[:SWITCH] = original(ids[:, :SWITCH]).logits[0]
    return logits[len(prompt) - 1 :].double().log_softmax(-1)


def errors(original, prompts, replies):
    """Of the log-probability of each generated token."""
    found = []
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = logprobs_at(original, prompt, reply)[range(len(reply.tokens)), reply.tokens]
        found.append(torch.tensor(reply.logprobs) - expected)
    return torch.cat(found)


TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}{{ each.role }}: {{ each.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer():
    """A token for each byte, and then the two special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: nth for nth, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
