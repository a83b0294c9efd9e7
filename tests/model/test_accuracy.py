"""Real models on a GPU lose no more than the recipe itself does, in padded batches too."""

import pytest
import torch
import transformers
from emulation import emulated, kl_divergence

import tvm_fp8 as fp8
from tvm_fp8.torch.samples import default_text

pytestmark = [pytest.mark.gpu, pytest.mark.hub]
MOST = 1.15


def batches(name):
    """32 passages with no padding, and 32 each with padding at the right and at the left."""
    tokenizer, passages = transformers.AutoTokenizer.from_pretrained(name), default_text().split("\n")
    longest = sorted(passages[64:], key=len)[-32:]
    options = {"return_tensors": "pt", "truncation": True, "padding": True}
    found = {
        "full": tokenizer(longest, max_length=96, **options),
        "right": tokenizer(passages[:32], max_length=256, padding_side="right", **options),
        "left": tokenizer(passages[32:64], max_length=256, padding_side="left", **options),
    }
    assert [bool(each.attention_mask.all()) for each in found.values()] == [True, False, False]
    return {padding: batch.to("cuda") for padding, batch in found.items()}


def divergence(expected, got, mask):
    return kl_divergence(expected[mask == 1], got[mask == 1])


def cosine_distance(expected, got, mask):
    """Of the sentences' embeddings, which are the means of their tokens'."""
    before, after = ((each.double() * mask[..., None]).sum(1) for each in (expected, got))
    return float(1 - torch.cosine_similarity(before, after).mean())


@pytest.mark.parametrize(
    ("name", "kind", "error"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, divergence),
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, cosine_distance),
    ],
    ids=["smollm2", "minilm"],
)
@torch.no_grad()
def test_the_error_is_that_of_the_recipe(name, kind, error):
    model = fp8.compile_model(name, "rowwise", "cuda", progress=False, check=False)
    original = kind.from_pretrained(name, dtype=torch.float32).cuda()
    emulation, ratios = emulated(original, "rowwise"), {}
    for padding, batch in batches(name).items():
        exact, mask, (got, *replayed) = original(**batch)[0], batch.attention_mask, map(model, [batch] * 3)
        assert all(torch.equal(each, got) for each in replayed)
        allowed = error(exact, emulation(**batch)[0], mask)
        ratios[padding] = error(exact, got, mask) / allowed
        print(f"{name}, {model.report.dtype}, {padding}: {ratios[padding]:.3f} times {allowed:.5f}")
    assert all(ratio <= MOST for ratio in ratios.values()), ratios
