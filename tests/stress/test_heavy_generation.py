"""Generation past its usual sizes, from many threads, and when the memory runs out."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from decoders import compiled, decoder, errors, prompts_of

import tvm_fp8 as fp8
from tvm_fp8.runtime import memory

CONTEXT = 20_000


@pytest.fixture(scope="module")
def original():
    model = decoder("qwen2", max_position_embeddings=CONTEXT, use_sliding_window=False)
    model.set_attn_implementation("sdpa")  # which needs no matrix of scores
    return model


@pytest.fixture(scope="module")
def saved(original, target, tmp_path_factory):
    compiled(original, target).save(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture
def model(saved, target):
    return fp8.load_model(saved, target)


def test_a_prompt_that_nearly_fills_a_long_context(model, original):
    prompts = prompts_of(CONTEXT - 5, 3)
    replies = model.generate(prompts, 8)
    assert [len(each.tokens) for each in replies] == [5, 8]
    assert errors(original, prompts, replies).abs().max() < 1e-3
    with pytest.raises(ValueError, match=f"context of {CONTEXT}"):
        model.generate(prompts_of(10 * CONTEXT))


def test_ten_thousand_prompts_from_eight_threads(model, original):
    prompts = prompts_of(*range(1, 41))
    alone = model.generate(prompts, 3)
    assert errors(original, prompts, alone).abs().max() < 1e-4
    with ThreadPoolExecutor(8) as threads:
        for replies in threads.map(lambda _: model.generate(prompts * 32, 3), range(8)):
            assert [each.tokens for each in replies] == [each.tokens for each in alone] * 32


@pytest.mark.parametrize("successes", range(5))
def test_a_model_works_on_after_its_memory_ran_out(model, original, device, successes, monkeypatch):
    """One allocation asks for more than any device has. The cache's pools come first, then the arena."""
    short, many = prompts_of(9), prompts_of(*[150] * 30)
    expected, empty, count = model.generate(short, 20), memory.empty, itertools.count()

    def too_much(shape, *rest):
        return empty((2**44,) if next(count) == successes else shape, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(memory, "empty", too_much)
        with pytest.raises(MemoryError, match=r"(the host|GPU 0) has no room for a (cache|call)"):
            model.generate(many, 3)
    assert torch.ones(4, device=device).sum() == 4  # CUDA's error is not left for torch to find
    assert model.generate(short, 20)[0].tokens == expected[0].tokens
    assert errors(original, many, model.generate(many, 3)).abs().max() < 1e-4


def test_a_call_whose_activations_do_not_fit(target, device):
    class Distances(torch.nn.Module):
        def forward(self, x):
            return (x[:, None] - x[None]).cumsum(0).amax(1)

    x = torch.randn(5, 4096)
    model = fp8.compile_model(Distances(), None, target, example_inputs=x, progress=False, dtype="float32")
    with pytest.raises(MemoryError, match="has no room for"):
        model(torch.zeros(20_000, 4096))
    assert torch.ones(4, device=device).sum() == 4
    torch.testing.assert_close(model(x), Distances()(x), atol=1e-4, rtol=0)
