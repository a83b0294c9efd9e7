"""`tvm-fp8 bench --decoder`: Llama-3-8B's decoder layers by `quantize_` and in Relax, beside bfloat16."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..model.compile import compile_model
from ..support.timing import median_seconds
from ..torch import quantize_
from .gpu import race
from .networks import LLAMA_3_8B

# The weights of two layers overflow L2 many times.
_CONFIG = LLAMA_3_8B | {"num_hidden_layers": 2, "vocab_size": 1024}


@functools.cache
def _models() -> tuple[Any, Any, Callable[[torch.Tensor], torch.Tensor]]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        wide = transformers.AutoModel.from_config(
            transformers.LlamaConfig(**_CONFIG), dtype=torch.bfloat16
        ).eval()
    wide.embed_tokens.weight.data.normal_()  # of the size that a layer's input has further on
    quantize_(narrow := copy.deepcopy(wide))
    return wide, narrow, compile_model(wide, target="cuda", progress=False)


def _one_layer(layer: torch.nn.Module, x: torch.Tensor, rotation: Any) -> torch.Tensor:
    return layer(x, position_embeddings=rotation)


def _check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.cosine_similarity(got.float(), expected.float(), dim=-1).min() > 0.98:
        raise RuntimeError(f"{name} gives a wrong result for M={got.shape[1]}")


def _waiting(call: Callable[[], object]) -> float:
    return 1e6 * median_seconds(lambda: (call(), torch.cuda.synchronize()))


@torch.no_grad()
def time_decoder(m: int) -> dict[str, float | None]:
    wide, narrow, in_relax = _models()
    ids = torch.randint(wide.config.vocab_size, (1, m), device="cuda")
    x = wide.embed_tokens(ids)
    rotation = wide.rotary_emb(x, torch.arange(m, device="cuda")[None])
    torch.compiler.reset()

    def layers(model: Any, run: Callable[..., torch.Tensor], _: int) -> torch.Tensor:
        return functools.reduce(lambda value, layer: run(layer, value, rotation), model.layers, x)

    ways = {"": _one_layer, "_compiled": torch.compile(_one_layer, dynamic=False, fullgraph=True)}
    calls = {
        name + suffix: functools.partial(layers, model, run)
        for suffix, run in ways.items()
        for name, model in (("bf16", wide), ("fp8", narrow))
    }
    for name, call in calls.items():
        _check(name, call(0), calls["bf16"](0))
    _check("Relax", in_relax(ids), wide(ids)[0])
    whole = {"torch_model": _waiting(lambda: wide(ids)), "relax_model": _waiting(lambda: in_relax(ids))}
    return {**race(calls, 1), **whole}
