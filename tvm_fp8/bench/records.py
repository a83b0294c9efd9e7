"""`tvm-fp8 bench --records`: rowwise `linear` with tuning records and without, measured afresh."""

import functools
from pathlib import Path

import numpy as np

from ..runtime.linear import linear
from ..runtime.quantize import quantize
from ..schedules.core.records import UNTUNED
from . import cpu


def time_cpu(records: Path, m: int, n: int, k: int) -> dict[str, float | None]:
    random = np.random.default_rng(0)
    x, w = (quantize(random.standard_normal((rows, k), np.float32)) for rows in (m, n))
    calls = {
        "default": functools.partial(linear, x, w),
        "tuned": functools.partial(linear, x, w, records=records),
    }
    cpu.check(calls["tuned"](), x.dequantize(), w.dequantize())
    return cpu.race(calls, turns=5)


def time_gpu(records: Path, m: int, n: int, k: int) -> dict[str, float | None]:
    from .gpu import check, draw, operand_sets, race  # which imports torch

    sets = operand_sets(m, n, k)
    x, w = ([quantize(matrix) for matrix in draw(rows, k, sets)] for rows in (m, n))
    calls = {
        "default": lambda i: linear(x[i], w[i], out_dtype="bfloat16", records=UNTUNED),
        "tuned": lambda i: linear(x[i], w[i], out_dtype="bfloat16", records=records),
    }
    check(calls["tuned"](0), x[0].dequantize(), w[0].dequantize())
    return {**race(calls, sets)}
