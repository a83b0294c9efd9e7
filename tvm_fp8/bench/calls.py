"""`tvm-fp8 bench --calls`: what a call to `linear` costs the host."""

import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
import tvm

from ..runtime.linear import linear
from ..runtime.quantize import quantize
from ..runtime.quantized import QuantizedTensor

M, N, K = 16, 4096, 4096
_CALLS, _ROUNDS = 200, 15


def _first_call(cache: str) -> float:
    os.environ["TVM_FP8_CACHE_DIR"] = cache
    x, w = (
        QuantizedTensor(
            tvm.runtime.tensor(np.zeros((rows, K), np.uint8), tvm.cuda()),
            tvm.runtime.tensor(np.ones(rows, np.float32), tvm.cuda()),
        )
        for rows in (M, N)
    )
    start = time.perf_counter()
    linear(x, w, out_dtype="bfloat16")
    tvm.cuda().sync()
    return time.perf_counter() - start


def _eager_call() -> float:
    import torch

    x, w = (quantize(torch.randn(rows, K, device="cuda")) for rows in (M, N))
    rounds = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            linear(x, w, out_dtype=torch.bfloat16)
        rounds.append((time.perf_counter() - start) / _CALLS)
    return statistics.median(rounds)


def time_calls() -> dict[str, float]:
    """Gives seconds.

    The first two calls are each in a new process, with an empty cache and then a full one.
    """
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        first, cached = (pool.submit(_first_call, cache).result() for _ in range(2))
    return {"first_call": first, "first_call_cached": cached, "eager_call": _eager_call()}
