"""The KL divergence that FP8 attention adds to a language model, on this machine's GPU or CPU.

python scripts/attention_accuracy.py MODEL
"""

import sys

import torch
import transformers

import tvm_fp8 as fp8
from tvm_fp8.checkpoints.hub import Checkpoint
from tvm_fp8.numerics.scaling import Encoding
from tvm_fp8.runtime.paged_cache import store_heads
from tvm_fp8.torch.samples import default_text

TOKENS, BY_ROW = 1024, Encoding(fp8.get_format("e4m3"), "row")
# The operands that are quantized, whether q and k are rotated, and whether k and v share a scale.
FORMS = (
    ("kv", False, False),
    ("kv", True, False),
    ("qkv", False, False),
    ("qkv", True, False),
    ("qkv", True, True),
)


def in_form(quantized, rotates, shares):
    def attend(module, q, k, v, mask, scaling=None, **_):
        operands = (
            store_heads(
                x.transpose(1, 2),
                BY_ROW if name in quantized else "float32",
                rotates and name != "v",
                shares and name != "q",
            )
            for name, x in zip("qkv", (q, k, v), strict=True)
        )
        return fp8.attention(*operands, causal=True, scale=scaling), None

    return attend


torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = fp8.torch.load_checkpoint(sys.argv[1]).to(device, torch.float32)
ids = (
    Checkpoint(sys.argv[1]).tokenizer()(default_text(), return_tensors="pt").input_ids[:, :TOKENS].to(device)
)
exact = model(ids).logits.log_softmax(-1)
for quantized, rotates, shares in FORMS:
    transformers.AttentionInterface.register("tvm_fp8", in_form(quantized, rotates, shares))
    model.set_attn_implementation("tvm_fp8")
    divergence = (exact.exp() * (exact - model(ids).logits.log_softmax(-1))).sum(-1).mean()
    form = f"{', '.join(quantized)} by row" + ", rotated" * rotates + ", sharing scales (the recipe)" * shares
    print(f"{form}: {divergence:.4f} on {ids.numel()} tokens", flush=True)
