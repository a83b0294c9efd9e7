"""What runs in each process of `tvm-fp8 bench generate`."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..model.compile import compile_model
from ..quantization.recipe import Recipe, scheme_of
from .model_sides import Emulation, profile_of, seeded
from .networks import Network
from .torch_decoder import Case, TorchDecoder

# A decoding step's time is the difference between two replies, over the difference of their lengths.
_SHORT_REPLY, _LONG_REPLY = 4, 36
_MOST_ERROR = 2.0  # of the log-probabilities, as a multiple of what FP8's linear layers cost in plain PyTorch
_held: dict[str, Any] = {}
_random = np.random.default_rng(0)


def _prompts(count: int, length: int) -> list[list[int]]:
    return _random.integers(_held["vocabulary"], size=(count, length)).tolist()


@torch.no_grad()
def _error(model: Any, original: Any, recipe: Recipe) -> float:
    prompts = _prompts(4, 40)
    replies = model.generate(prompts, 32, temperature=1.0, seed=0)
    ids = torch.tensor([a + b.tokens for a, b in zip(prompts, replies, strict=True)], device=original.device)

    def logprobs() -> torch.Tensor:
        rows = original(ids[:, :-1]).logits[:, -32:].float().log_softmax(-1)
        return rows.gather(-1, ids[:, -32:, None])[..., 0].cpu()

    exact, ours = logprobs(), torch.tensor([each.logprobs for each in replies])
    with Emulation(original, recipe.head, None if recipe.activations else scheme_of(recipe).weights):
        ratio = float((ours - exact).norm() / (logprobs() - exact).norm())
    if not ratio <= _MOST_ERROR:
        raise RuntimeError(
            f"generate gives a wrong result: its error is {ratio:.2f} times that of FP8 itself"
        )
    return ratio


def prepare_ours(network: Network, recipe: Recipe, device: str) -> float:
    """Gives its error, as a multiple of the emulation's."""
    original = seeded(network, device, torch.bfloat16)  # as both models are published
    model = compile_model(original, recipe, device, progress=False, check=False)
    _held.update(vocabulary=original.config.vocab_size, generate=model.generate)
    error = _error(model, original.float() if device == "cpu" else original, recipe)
    del original
    gc.collect()
    torch.cuda.empty_cache()
    return error


def prepare_transformers(network: Network, dtype: str) -> None:
    model = seeded(network, "cpu").to(getattr(torch, dtype))

    def generate(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor(prompts)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)

    _held.update(vocabulary=model.config.vocab_size, generate=generate)


def _seconds(prompts: list[list[int]], count: int) -> float:
    start = time.perf_counter()
    _held["generate"](prompts, count)
    return time.perf_counter() - start


def _decoded_prompts(case: Case) -> list[list[int]]:
    """They repeat, so that our cache holds them. The timed steps average the case's length."""
    if (key := f"prompts of {case}") not in _held:
        _held[key] = _prompts(case.batch, case.length - (_SHORT_REPLY + _LONG_REPLY) // 2)
    return _held[key]


def _timer(case: Case) -> Callable[[], float]:
    if case.new > 1:
        return lambda: _seconds(_prompts(case.batch, case.length), 1)
    prompts = _decoded_prompts(case)
    return lambda: (
        (_seconds(prompts, _LONG_REPLY) - _seconds(prompts, _SHORT_REPLY)) / (_LONG_REPLY - _SHORT_REPLY)
    )


def milliseconds(case: Case, repeats: int) -> float:
    """Times a step through `generate`, by the host's clock. Each prefill has a new prompt."""
    seconds = _timer(case)
    seconds()
    return 1e3 * statistics.median(seconds() for _ in range(repeats))


def kernels(case: Case) -> list[dict[str, Any]]:
    """The profile of a prefill, or of a whole reply to prompts that are in the cache."""
    if case.new > 1:
        return profile_of(lambda: _seconds(_prompts(case.batch, case.length), 1))
    return profile_of(lambda: _seconds(_decoded_prompts(case), _LONG_REPLY))


def tokens_a_second(count: int, length: int, new: int) -> float:
    return count * new / _seconds(_prompts(count, length), new)


def compile_torch(config: Mapping[str, Any], cases: list[Case]) -> None:
    """Compiles the peers on one layer, since our side still needs the GPU's memory."""
    for in_fp8 in (False, True):
        peer = TorchDecoder({**config, "num_hidden_layers": 1}, in_fp8)
        for case in cases:
            peer.milliseconds(case, 1)
    torch.cuda.empty_cache()


def torch_milliseconds(config: Mapping[str, Any], in_fp8: bool, case: Case, repeats: int) -> float:
    if (key := f"peer {in_fp8}") not in _held:
        _held[key] = TorchDecoder(config, in_fp8)
    found = _held[key].milliseconds(case, repeats)
    torch.cuda.empty_cache()
    return found
