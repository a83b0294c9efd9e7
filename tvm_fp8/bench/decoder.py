"""`tvm-fp8 bench --decoder`: Llama-3-8B's decoder layers by `quantize_` and in Relax, beside bfloat16."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from ..model.compile import compile_model
from ..support.timing import median_seconds
from ..torch import quantize_
from .gpu import race
from .networks import LLAMA_3_8B


def seeded_layers(config: Any) -> Any:
    """A model of two layers, whose weights overflow L2."""
    torch.manual_seed(0)
    config.update({"num_hidden_layers": 2, "vocab_size": 1024})
    with torch.device("cuda"):
        wide = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    wide.embed_tokens.weight.data.normal_()  # of the size that a layer's input has further on
    return wide


@functools.cache
def _models() -> tuple[Any, Any, Callable[[torch.Tensor], torch.Tensor]]:
    wide = seeded_layers(transformers.LlamaConfig(**LLAMA_3_8B))
    quantize_(narrow := copy.deepcopy(wide))
    return wide, narrow, compile_model(wide, target="cuda", progress=False)


def _one_layer(layer: torch.nn.Module, x: torch.Tensor, rotation: Any) -> torch.Tensor:
    return layer(x, position_embeddings=rotation)


def _check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.cosine_similarity(got.float(), expected.float(), dim=-1).min() > 0.98:
        raise RuntimeError(f"{name} gives a wrong result for M={got.shape[1]}")


def _waiting(call: Callable[[], object]) -> float:
    return 1e6 * median_seconds(lambda: (call(), torch.cuda.synchronize()))


def layer_calls(models: Mapping[str, Any], ids: torch.Tensor, wide: str) -> dict[str, Callable[[int], Any]]:
    """Each model's layers, as they are and under `torch.compile`. All are checked against the `wide` one."""
    x = models[wide].embed_tokens(ids)
    rotation = models[wide].rotary_emb(x, torch.arange(ids.shape[1], device="cuda")[None])
    torch.compiler.reset()

    def layers(model: Any, run: Callable[..., torch.Tensor], _: int) -> torch.Tensor:
        return functools.reduce(lambda value, layer: run(layer, value, rotation), model.layers, x)

    ways = {"": _one_layer, "_compiled": torch.compile(_one_layer, dynamic=False, fullgraph=True)}
    calls: dict[str, Callable[[int], Any]] = {
        name + suffix: functools.partial(layers, model, run)
        for suffix, run in ways.items()
        for name, model in models.items()
    }
    for name, call in calls.items():
        _check(name, call(0), calls[wide](0))
    return calls


@torch.no_grad()
def time_decoder(m: int) -> dict[str, float | None]:
    wide, narrow, in_relax = _models()
    ids = torch.randint(wide.config.vocab_size, (1, m), device="cuda")
    calls = layer_calls({"bf16": wide, "fp8": narrow}, ids, "bf16")
    _check("Relax", in_relax(ids), wide(ids)[0])
    whole = {"torch_model": _waiting(lambda: wide(ids)), "relax_model": _waiting(lambda: in_relax(ids))}
    return {**race(calls, 1), **whole}
