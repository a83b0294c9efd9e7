"""`tvm-fp8 bench experts`: `grouped_linear` beside torch's grouped matmuls, and whole decoder layers."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..runtime.grouped_linear import grouped_linear
from ..runtime.quantize import quantize
from ..schedules.core.records import UNTUNED
from ..torch import quantize_
from .decoder import layer_calls, seeded_layers
from .gpu import check, race
from .grids import DEEPGEMM_SHARES
from .networks import QWEN3_30B_A3B

# transformers' batched form copies an expert for each pick, and is far behind with more tokens than this.
_MOST_BATCHED_TOKENS = 64
_MOST_ERROR = 0.1  # of the experts' result, which three roundings to e4m3 put at about 0.065


def grouped_calls(chosen: int, experts: int, n: int, k: int, tokens: int) -> dict[str, Callable[[int], Any]]:
    """Each token picks its experts at random. The weights that it reads overflow L2."""
    torch.manual_seed(0)
    picks, bf16 = torch.rand(tokens, experts, device="cuda").topk(chosen).indices.flatten(), torch.bfloat16
    ends = picks.bincount(minlength=experts).cumsum(0).int()
    x_wide, w_wide = (
        torch.randn(*shape, k, device="cuda", dtype=bf16) for shape in ([len(picks)], [experts, n])
    )
    x, w = quantize(x_wide), quantize(w_wide)
    operands = {
        "row": (x, w),
        "block": (quantize(x_wide, scaling=(1, 128)), quantize(w_wide, scaling=(128, 128))),
        "weight_only": (x_wide, w),
    }
    calls: dict[str, Callable[[int], Any]] = {}

    def ours(rows: Any, stack: Any, _: int) -> torch.Tensor:
        return grouped_linear(rows, stack, ends, out_dtype=bf16, records=UNTUNED)

    for name, pair in operands.items():
        calls[name] = functools.partial(ours, *pair)
        got, rows, stack = calls[name](0), *(each if each is x_wide else each.dequantize() for each in pair)
        for matrix, (start, end) in zip(stack, itertools.pairwise([0, *ends.tolist()]), strict=True):
            check(got[start:end], rows[start:end], matrix)
    scales = x.scale.flatten(), w.scale.view(experts, n)
    return calls | {
        "torch_bf16": lambda _: torch._grouped_mm(x_wide, w_wide.mT, ends),
        "torch_rowwise": lambda _: torch._scaled_grouped_mm(x.data, w.data.mT, *scales, ends, out_dtype=bf16),
    }


def time_grouped(*case: int) -> dict[str, float | None]:
    """DeepGEMM's time is its recorded share of the time of torch's bfloat16."""
    times = race(grouped_calls(*case), 1)
    return {**times, "deepgemm_recorded": times["torch_bf16"] * DEEPGEMM_SHARES[case]}


@functools.cache
def _models() -> dict[str, Any]:
    wide = seeded_layers(transformers.Qwen3MoeConfig(**QWEN3_30B_A3B))
    quantize_(narrow := copy.deepcopy(wide))
    x = torch.randn(64, wide.config.hidden_size, device="cuda", dtype=torch.bfloat16)
    got, expected = (each.layers[0].mlp(x[None]).float() for each in (narrow, wide))
    if not (got - expected).norm() <= _MOST_ERROR * expected.norm():
        raise RuntimeError("the FP8 experts give a wrong result")
    models = {"fp8": narrow, "grouped_mm": wide, "batched_mm": copy.deepcopy(wide)}
    for name in list(models)[1:]:
        models[name].set_experts_implementation(name)
    return models


@torch.no_grad()
def time_layers(tokens: int) -> dict[str, float | None]:
    models = {
        name: x for name, x in _models().items() if name != "batched_mm" or tokens <= _MOST_BATCHED_TOKENS
    }
    ids = torch.randint(models["fp8"].config.vocab_size, (1, tokens), device="cuda")
    times = race(layer_calls(models, ids, "grouped_mm"), 1)
    found: dict[str, float | None] = {}
    for suffix in ("", "_compiled"):
        found[f"fp8{suffix}"] = times[f"fp8{suffix}"]
        found[f"bf16{suffix}"] = min(times[name + suffix] for name in models if name != "fp8")
    return found
