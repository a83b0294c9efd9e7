"""What runs in each process of `tvm-fp8 bench models`: one model, either compiled by us or run by torch."""

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from transformers.pytorch_utils import Conv1D

from ..intrinsics.mma import DEPTH
from ..model.compile import compile_model
from ..numerics.formats import E4M3
from ..numerics.scaling import Encoding
from ..quantization.plan import LEAST_REUSE
from ..runtime.quantize import quantize_to
from ..support.timing import median_seconds
from .networks import Network, Shape

_SAMPLED_ROWS, _WARMING_CALLS = 64, 8
_calls: dict[tuple[str, tuple[int, ...]], Callable[[], torch.Tensor]] = {}


def seeded(network: Network, device: str, dtype: torch.dtype | None = None) -> Any:
    torch.manual_seed(0)
    kind = getattr(transformers, network.architecture)
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    with torch.device(device):
        return (
            kind._from_config(kind.config_class(**network.config), dtype=dtype).eval().requires_grad_(False)
        )


def _inputs(model: Any, shape: Shape) -> dict[str, torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(shape, generator=random).to(model.device, model.dtype)}
    ids = torch.randint(model.config.vocab_size, shape, generator=random).to(model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _sample(output: torch.Tensor) -> np.ndarray:
    rows = output.flatten(0, -2)
    return rows[torch.linspace(0, len(rows) - 1, _SAMPLED_ROWS).long()].cpu().numpy()


def _register(name: str, shape: Shape, call: Callable[[], torch.Tensor]) -> np.ndarray:
    """Gives a sample of the rows of a call like those that are timed."""
    _calls[name, shape] = call
    for _ in range(_WARMING_CALLS if call().is_cuda else 0):
        call()
    return _sample(call())


def _rounded(x: torch.Tensor, axis: int = -1) -> torch.Tensor:
    scale = (x.float().abs().amax(axis, keepdim=True) / E4M3.max).clamp(min=2**-126)
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def _repays_quantizing(x: torch.Tensor, weight: torch.Tensor, _: Any, stride: Shape, *rest: Any) -> bool:
    reuse = weight[:, 0].numel() / math.prod(stride)
    return x.shape[1] == weight.shape[1] and x.shape[1] % DEPTH == 0 and reuse >= LEAST_REUSE


class Emulation(TorchFunctionMode):
    """The default recipe in plain PyTorch, which shows how much error FP8 itself makes."""

    def __init__(self, model: Any, head: bool = False, weights: Encoding | None = None) -> None:
        """With `weights`, it is that weight-only recipe instead, on the values that `quantize` gives."""
        self._encoding = weights
        modules = (model if head else model.base_model).modules()
        layers = (each for each in modules if isinstance(each, torch.nn.Linear | Conv1D))
        self._weights = {id(layer.weight) for layer in layers}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and id(args[1]) in self._weights:
            x, weight, bias = args
            if self._encoding:
                return func(x, quantize_to(weight, self._encoding).dequantize().to(x.dtype), bias)
            return (_rounded(x) @ _rounded(weight).T + (0 if bias is None else bias)).to(x.dtype)
        if func is torch.addmm and id(args[2]) in self._weights:
            bias, x, weight = args
            return (_rounded(x) @ _rounded(weight, 0) + bias).to(x.dtype)
        if func is torch.conv2d and _repays_quantizing(*args):
            x, weight, *rest = args
            filters = _rounded(weight.flatten(1)).view(weight.shape)
            return func(_rounded(x, 1).to(x.dtype), filters.to(x.dtype), *rest)
        return func(*args, **(kwargs or {}))


def prepare_ours(network: Network, shapes: list[Shape], device: str) -> dict[Shape, np.ndarray]:
    original = seeded(network, device)
    model = compile_model(original, target=device, progress=False, check=False)
    return {
        shape: _register("tvm_fp8", shape, functools.partial(model, **_inputs(original, shape)))
        for shape in shapes
    }


def prepare_peers(network: Network, shape: Shape, device: str) -> dict[str, np.ndarray]:
    model = seeded(network, device)
    inputs = _inputs(model, shape)
    if network.channels_last:
        torch.backends.cudnn.benchmark = True
        model.to(memory_format=torch.channels_last)
        inputs = {name: each.to(memory_format=torch.channels_last) for name, each in inputs.items()}

    @torch.no_grad()
    def main_output(**inputs: torch.Tensor) -> torch.Tensor:
        return model(**inputs)[0].float()

    peers = {"eager": main_output}
    if device == "cuda":
        peers["torch.compile"] = torch.compile(main_output, mode="reduce-overhead", dynamic=False)
    with Emulation(model):
        samples = {"emulation": _sample(main_output(**inputs))}
    return samples | {
        name: _register(name, shape, functools.partial(peer, **inputs)) for name, peer in peers.items()
    }


def seconds(name: str, shape: Shape, device: str) -> float:
    """The median of a turn's calls, each until its result is there."""
    call = _calls[name, shape]
    if device == "cpu":
        return median_seconds(call, repeats=3)
    times: list[float] = []
    while len(times) < 4 or sum(times) < 0.1:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def kernels(name: str, shape: Shape) -> list[dict[str, Any]]:
    return profile_of(_calls[name, shape])


def profile_of(call: Callable[[], object]) -> list[dict[str, Any]]:
    """Kernels start before the one ahead has ended, so each gets the time from that end to its own."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(2):  # the first call under the profiler is slow
            time.sleep(0.02)
            call()
            torch.cuda.synchronize()
    on_gpu = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events = sorted(on_gpu, key=lambda event: event.time_range.end)[len(on_gpu) // 2 :]
    times, last = collections.defaultdict(list), events[0].time_range.start
    for event in events:
        times[event.name].append(event.time_range.end - last)
        last = event.time_range.end
    rows = ({"kernel": name, "count": len(each), "microseconds": sum(each)} for name, each in times.items())
    return sorted(rows, key=lambda row: -row["microseconds"])
