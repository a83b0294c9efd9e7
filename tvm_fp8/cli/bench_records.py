"""`tvm-fp8 bench --records`: rowwise `linear` with tuning records and without, measured afresh."""

import functools
import statistics
from pathlib import Path

import numpy as np

from ..frontends.timing import median_seconds
from ..runtime.linear import linear
from ..runtime.quantized import quantize

_CPU_TURNS = 5


def time_cpu(records: Path, m: int, n: int, k: int) -> dict[str, float | None]:
    random = np.random.default_rng(0)
    x, w = (quantize(random.standard_normal((rows, k), np.float32)) for rows in (m, n))
    calls = {
        "default": functools.partial(linear, x, w),
        "tuned": functools.partial(linear, x, w, records=records),
    }
    if not np.allclose(calls["tuned"](), x.dequantize() @ w.dequantize().T, rtol=1e-4, atol=1e-4 * k**0.5):
        raise RuntimeError(f"linear gives a wrong result for {m},{n},{k}")
    turns = [{name: median_seconds(call) for name, call in calls.items()} for _ in range(_CPU_TURNS)]
    return {name: 1e6 * statistics.median(turn[name] for turn in turns) for name in calls}


def time_gpu(records: Path, m: int, n: int, k: int) -> dict[str, float | None]:
    from .bench_gpu import check, draw, operand_sets, race  # which imports torch

    sets = operand_sets(m, n, k)
    x, w = ([quantize(matrix) for matrix in draw(rows, k, sets)] for rows in (m, n))
    calls = {
        "default": lambda i: linear(x[i], w[i], out_dtype="bfloat16"),
        "tuned": lambda i: linear(x[i], w[i], out_dtype="bfloat16", records=records),
    }
    check(calls["tuned"](0), x[0].dequantize(), w[0].dequantize())
    return {**race(calls, sets)}
