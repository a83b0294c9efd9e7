"""`tvm-fp8 bench transformers`: a model after `quantize_`, beside the same call on the wide model."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from ..torch import quantize_
from .model_sides import Emulation, seeded
from .networks import Network

OURS = "tvm_fp8"
_PROMPT, _PREFILL, _SHORT_REPLY, _LONG_REPLY, _TURNS = 64, 512, 4, 36, 3
_MOST_ERROR = 1.3  # as a multiple of the emulation's


def _quantized(wide: Any, ids: torch.Tensor) -> Any:
    quantize_(model := copy.deepcopy(wide))
    exact, got = (each(ids).logits.float() for each in (wide, model))
    with Emulation(wide):
        ratio = float((got - exact).norm() / (wide(ids).logits.float() - exact).norm())
    if not ratio <= _MOST_ERROR:
        raise RuntimeError(
            f"quantize_ gives a wrong result: its error is {ratio:.2f} times that of FP8 itself"
        )
    return model


def _seconds(call: Callable[..., torch.Tensor], **options: Any) -> float:
    start = time.perf_counter()
    call(**options).cpu()
    return time.perf_counter() - start


def _in_turns(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Median milliseconds. The first turn compiles, and is not counted."""
    _, *turns = ({name: timer() for name, timer in timers.items()} for _ in range(1 + _TURNS))
    return {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in timers}


def _one_token(model: Any, ids: torch.Tensor, options: Mapping[str, Any]) -> float:
    generate = functools.partial(model.generate, ids, do_sample=False, pad_token_id=0, **options)
    long, short = (_seconds(generate, max_new_tokens=count) for count in (_LONG_REPLY, _SHORT_REPLY))
    return (long - short) / (_LONG_REPLY - _SHORT_REPLY)


@torch.no_grad()
def time_generate(network: Network, compiles: bool = True) -> dict[str, dict[str, float]]:
    """Times a token at batch 1 on a GPU. A graph break is an error."""
    wide = seeded(network, "cuda")
    ids = torch.randint(wide.config.vocab_size, (1, _PROMPT), device="cuda")
    models, ways = {OURS: _quantized(wide, ids), "bfloat16": wide}, {"generate, eager": dict[str, Any]()}
    if compiles:
        ways["generate, static cache and torch.compile"] = {
            "cache_implementation": "static",
            "max_cache_len": _PROMPT + _LONG_REPLY,
            "compile_config": transformers.CompileConfig(fullgraph=True),
        }
    return {
        way: _in_turns(
            {name: functools.partial(_one_token, each, ids, options) for name, each in models.items()}
        )
        for way, options in ways.items()
    }


@torch.no_grad()
def time_prefill(network: Network) -> dict[str, dict[str, float]]:
    """Times a prefill on a CPU."""
    wide = seeded(network, "cpu")
    ids = torch.randint(wide.config.vocab_size, (1, _PREFILL))
    models = {
        OURS: _quantized(wide, ids[:, :_PROMPT]),
        "float32": wide,
        "bfloat16": copy.deepcopy(wide).bfloat16(),
    }

    def timer(model: Any) -> float:
        return _seconds(lambda: model(ids, logits_to_keep=1).logits)

    return {
        f"prefill of {_PREFILL}": _in_turns({name: functools.partial(timer, x) for name, x in models.items()})
    }
