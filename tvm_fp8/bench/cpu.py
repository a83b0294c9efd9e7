"""Times CPU calls in turns."""

import statistics
from collections.abc import Callable, Mapping

import numpy as np

from ..runtime.linear import linear
from ..runtime.quantize import quantize
from ..support.timing import median_seconds


def race(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float | None]:
    """The median microseconds of each call."""
    times = [{name: median_seconds(call) for name, call in calls.items()} for _ in range(turns)]
    return {name: 1e6 * statistics.median(turn[name] for turn in times) for name in calls}


def check(got: np.ndarray, x: np.ndarray, w: np.ndarray) -> None:
    m, (n, k) = len(x), w.shape
    if not np.allclose(got, x @ w.T, rtol=1e-4, atol=1e-4 * k**0.5):
        raise RuntimeError(f"linear gives a wrong result for {m},{n},{k}")


def time_cpu(m: int, n: int, k: int) -> dict[str, float | None]:
    random = np.random.default_rng(0)
    x, w = random.standard_normal((m, k), np.float32), quantize(random.standard_normal((n, k), np.float32))
    x_fp8, w_float32 = quantize(x), w.dequantize()
    check(linear(x, w), x, w_float32)
    check(linear(x_fp8, w), x_fp8.dequantize(), w_float32)
    calls = {
        "weight_only": lambda: linear(x, w),
        "rowwise": lambda: linear(x_fp8, w),
        "numpy_float32": lambda: x @ w_float32.T,
    }
    return race(calls, turns=3)
