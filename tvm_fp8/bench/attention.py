"""`tvm-fp8 bench attention`: beside cuDNN on a GPU, and beside torch on a CPU."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..numerics.formats import E4M3
from ..numerics.scaling import Encoding
from ..runtime.attention import attention
from ..runtime.paged_cache import Batch, PagedCache, store_heads
from ..runtime.quantize import quantize
from ..schedules.core.records import UNTUNED
from . import cpu, gpu

_BY_ROW, _PAGE_TOKENS = Encoding(E4M3, "row"), 16
_OPERAND_BYTES = 200_000_000


def _by_torch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    operands = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *operands, is_causal=causal, enable_gqa=True
    ).transpose(1, 2)


def _by_cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _by_torch(q, k, v, causal)


def _check(name: str, got: torch.Tensor, expected: torch.Tensor, allowed: float) -> None:
    """Checks each head of each query, since a whole tensor's norm would hide a few wrong rows."""
    errors = (got.float().view(expected.shape) - expected).norm(dim=-1) / expected.float().norm(dim=-1)
    if not errors.max() <= allowed:
        raise RuntimeError(f"{name} attention gives a wrong result for q {tuple(expected.shape)}")


def _draw(
    batch: int, queries: int, keys: int, heads: int, kv_heads: int, width: int
) -> list[list[torch.Tensor]]:
    torch.manual_seed(0)
    shapes = [(batch, queries, heads, width), *[(batch, keys, kv_heads, width)] * 2]
    sets = max(2, min(64, -(-_OPERAND_BYTES // (batch * width * (queries * heads + 2 * keys * kv_heads)))))
    return [[torch.randn(each, device="cuda", dtype=torch.bfloat16) for each in shapes] for _ in range(sets)]


def time_prefill(
    batch: int, tokens: int, heads: int, kv_heads: int, width: int, causal: int
) -> dict[str, float | None]:
    """FP8 operands are quantized already, for the peer too. Those by row have q and k rotated.

    In the recipe's form most heads of k and v share a scale, and in "fp8_by_row" each has its own.
    """
    wide, is_causal = _draw(batch, tokens, tokens, heads, kv_heads, width), bool(causal)
    forms = {
        "bf16": wide,
        "fp8_by_tensor": [[quantize(x, scaling="tensor") for x in each] for each in wide],
        "fp8_recipe": [
            [store_heads(x, _BY_ROW, nth < 2, shares_scale=nth > 0) for nth, x in enumerate(each)]
            for each in wide
        ],
        "fp8_by_row": [[store_heads(x, _BY_ROW, nth < 2) for nth, x in enumerate(each)] for each in wide],
    }

    def ours(name: str, index: int) -> torch.Tensor:
        q, k, v = forms[name][index]
        return attention(q, k, v, is_causal, out_dtype="bfloat16", records=UNTUNED)

    calls: dict[str, Callable[[int], Any]] = {name: functools.partial(ours, name) for name in forms}
    calls["cudnn_bf16"] = lambda index: _by_cudnn(*wide[index], is_causal)  # type: ignore[call-arg]
    for name in forms:
        _check(name, calls[name](0), calls["cudnn_bf16"](0), 0.01 if name == "bf16" else 0.2)
    if importlib.util.find_spec("cudnn"):
        from .cudnn_fp8 import cudnn_attention

        peers = [cudnn_attention(each, is_causal) for each in forms["fp8_by_tensor"]]
        calls["cudnn_fp8"] = lambda index: peers[index]()
    times = gpu.race(calls, len(wide))
    return {**times, "cudnn_fp8": times.get("cudnn_fp8")}


def time_decode(batch: int, keys: int, heads: int, kv_heads: int, width: int) -> dict[str, float | None]:
    """Our pages are e4m3 by row, and lie in a random order."""
    wide, columns = _draw(batch, 1, keys, heads, kv_heads, width), -(-keys // _PAGE_TOKENS)
    table = torch.randperm(batch * columns, device="cuda").int().view(batch, columns)
    ends, lengths = torch.arange(1, batch + 1).int().cuda(), torch.full((batch,), keys).int().cuda()
    caches = [PagedCache(k, batch * columns, _PAGE_TOKENS, _BY_ROW) for _, k, _ in wide]
    for cache, (_, k, v) in zip(caches, wide, strict=True):
        cache.append(k.flatten(0, 1), v.flatten(0, 1), Batch(ends * keys, lengths, table))
    calls: dict[str, Callable[[int], Any]] = {
        "fp8_pages": lambda i: caches[i].attend(wide[i][0][:, 0], Batch(ends, lengths, table), "bfloat16"),
        "bf16": lambda i: attention(*wide[i], out_dtype="bfloat16", records=UNTUNED),  # type: ignore[misc]
        "cudnn_bf16": lambda i: _by_cudnn(*wide[i], False),  # type: ignore[call-arg]
    }
    for name, allowed in (("fp8_pages", 0.2), ("bf16", 0.01)):
        _check(name, calls[name](0), calls["cudnn_bf16"](0), allowed)
    return {**gpu.race(calls, len(wide))}


def time_cpu(
    batch: int, queries: int, keys: int, heads: int, kv_heads: int, width: int
) -> dict[str, float | None]:
    """Times causal attention. torch gets its operands with the heads first, as it likes them."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(batch, *each, width) for each in ((queries, heads), *[(keys, kv_heads)] * 2))
    its_q, its_k, its_v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v))
    calls: dict[str, Callable[[], Any]] = {
        "float32": functools.partial(attention, q, k, v, True),
        "fp8_k_and_v": functools.partial(attention, q, quantize(k), quantize(v), True),
        "torch_float32": functools.partial(_by_torch, its_q, its_k, its_v, queries > 1),
    }
    for name, allowed in (("float32", 1e-5), ("fp8_k_and_v", 0.2)):
        _check(name, calls[name](), calls["torch_float32"](), allowed)
    return cpu.race(calls, turns=3)
