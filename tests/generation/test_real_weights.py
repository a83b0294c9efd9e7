"""SmolLM2-135M-Instruct, with its cache in FP8."""

import numpy as np
import pytest
import torch
import transformers
from emulation import kl_divergence

import tvm_fp8 as fp8
from tvm_fp8.torch.samples import default_text

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.hub, pytest.mark.slow]


@torch.no_grad()
def test_it_answers_and_stays_near_the_original(target, monkeypatch):
    model = fp8.compile_model(NAME, fp8.Recipe(attention=True), target, progress=False, check=False)
    questions = {"What is the capital of France?": "Paris", "What color is the sky on a clear day?": "blue"}
    replies = model.generate([[{"role": "user", "content": each}] for each in questions], 200)
    print([each.text for each in replies])
    assert all(word in reply.text for word, reply in zip(questions.values(), replies, strict=True))
    assert replies[0].finish == "stop"

    # The steps are made to follow a text, by writing its tokens over their choices.
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(default_text(), verbose=False).input_ids
    ids, start, rows = np.array(ids[:2048], np.int32).reshape(4, 512), 64, []
    runner = model._generator().engine()._runner
    sample, runner._decode = runner._sample, lambda *step: runner._launcher(*step)()

    def follow(logits, settings, chosen):
        sample(logits, settings, chosen)
        rows.append(logits.numpy())
        chosen.copyfrom(np.stack([ids[:, start + len(rows) - 1], [0] * 4], 1).astype(np.int32))

    monkeypatch.setattr(runner, "_sample", follow)
    model.generate(ids[:, :start], 512 - start)
    original = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    exact = original(torch.tensor(ids)).logits[:, start - 1 : -1]
    print(divergence := kl_divergence(exact, torch.tensor(np.stack(rows, 1))))
    assert divergence <= 0.032
