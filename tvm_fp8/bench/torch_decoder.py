"""The peer of `tvm-fp8 bench generate`: a Llama as fast as plain PyTorch makes it.

Its projections are merged, `torch.compile` fuses what lies around attention, its bfloat16 cache has the exact
length, and a whole step is one CUDA graph. Its head is bfloat16. In FP8, all its scales are static.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..numerics.formats import E4M3

_BF16, _FP8, _INPUT_SCALE = torch.bfloat16, torch.float8_e4m3fn, 0.05
Weight = Sequence[Tensor]  # the matrix, and in FP8 its scale and that of its input


class Case(NamedTuple):
    batch: int
    new: int  # tokens of each sequence
    length: int  # with those


def _weight(n: int, k: int, in_fp8: bool) -> Weight:
    matrix = torch.randn(n, k, device="cuda", dtype=_BF16) * k**-0.5
    if not in_fp8:
        return (matrix,)
    scale = matrix.abs().amax().float() / E4M3.max
    return (matrix / scale).to(_FP8), scale, torch.tensor(_INPUT_SCALE, device="cuda")


def _linear(x: Tensor, weight: Weight) -> Tensor:
    if len(weight) == 1:
        return x @ weight[0].T
    matrix, own_scale, scale = weight
    codes = (x.float() / scale).clamp(-E4M3.max, E4M3.max).to(_FP8)
    return torch._scaled_mm(codes, matrix.T, scale, own_scale, out_dtype=_BF16)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(_BF16)


@torch.compile(dynamic=False, fullgraph=True)
def _queries(x: Tensor, gain: Tensor, qkv: Weight, angles: Sequence[Tensor], k: Tensor, v: Tensor) -> Tensor:
    """Also appends to the cache."""
    (batch, _, kv_heads, width), new = k.shape, len(x) // len(k)
    heads = _linear(F.rms_norm(x, gain.shape, gain), qkv).view(batch, new, -1, width)
    q, new_k, v[:, -new:] = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    k[:, -new:] = _turned(new_k, *angles)
    return _turned(q, *angles)


@torch.compile(dynamic=False, fullgraph=True)
def _rest_of_layer(
    x: Tensor, attended: Tensor, gain: Tensor, out: Weight, up: Weight, down: Weight
) -> Tensor:
    x = x + _linear(attended, out)
    gate, value = _linear(F.rms_norm(x, gain.shape, gain), up).chunk(2, -1)
    return x + _linear(F.silu(gate) * value, down)


class TorchDecoder:
    """A decoder with seeded weights, of the sizes in a `LlamaConfig`."""

    def __init__(self, config: Mapping[str, Any], in_fp8: bool) -> None:
        torch.manual_seed(0)
        self.size, self.kv_heads = config["hidden_size"], config["num_key_value_heads"]
        size, inner, self.width = (
            self.size,
            config["intermediate_size"],
            self.size // config["num_attention_heads"],
        )
        shapes = (size + 2 * self.kv_heads * self.width, size), (size, size), (2 * inner, size), (size, inner)
        self.layers = [
            [_weight(*each, in_fp8) for each in shapes] for _ in range(config["num_hidden_layers"])
        ]
        (self.head,) = _weight(config["vocab_size"], size, in_fp8=False)

    def _step(self, case: Case, x: Tensor, gain: Tensor, angles: list, caches: list) -> Tensor:
        for (qkv, *others), (k, v) in zip(self.layers, caches, strict=True):
            q, k, v = (each.transpose(1, 2) for each in (_queries(x, gain, qkv, angles, k, v), k, v))
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=case.new > 1, enable_gqa=True)
            x = _rest_of_layer(x, attended.transpose(1, 2).reshape(-1, self.size), gain, *others)
        last = x.view(case.batch, case.new, self.size)[:, -1]
        return (F.rms_norm(last, gain.shape, gain) @ self.head.T).argmax(-1)

    @torch.no_grad()
    def milliseconds(self, case: Case, replays: int) -> float:
        """The median on the GPU's clock, with the faster of torch's two attentions."""
        options: dict[str, Any] = {"device": "cuda", "dtype": _BF16}
        shape = case.batch, case.length, self.kv_heads, self.width
        caches = [[torch.randn(shape, **options) for _ in "kv"] for _ in self.layers]
        x, gain = torch.randn(case.batch * case.new, self.size, **options), torch.ones(self.size, **options)
        angle = torch.rand(case.new, 1, self.width // 2, device="cuda")
        arguments, medians = (case, x, gain, [angle.cos(), angle.sin()], caches), []
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with sdpa_kernel(backend), torch._dynamo.config.patch(recompile_limit=64):
                self._step(*arguments)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    self._step(*arguments)
            medians.append(statistics.median(_replayed(graph) for _ in range(replays)))
        return min(medians)


def _replayed(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
