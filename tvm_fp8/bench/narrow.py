"""`tvm-fp8 bench narrow`: weight-only layers in microscaled, four-bit and users' formats."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..numerics.formats import E2M1, E4M3, Format
from ..numerics.scaling import Encoding
from ..quantization.recipe import NAMED
from ..runtime.linear import linear
from ..runtime.quantize import quantize_to
from ..schedules.core.records import UNTUNED
from . import cpu

_FOUR_BITS = {"mxfp4": Encoding(E2M1, "mx", packed=True), "nvfp4": Encoding(E2M1, "nvfp4", packed=True)}
ENCODINGS = {
    "fp8": Encoding(E4M3, "row"),
    "mxfp8": Encoding(E4M3, "mx-up"),
    # A user's own format, as a bit layout and as a table.
    "e2m5": Encoding(Format("e2m5", exponent_bits=2, mantissa_bits=5, bias=1, special="fn"), "row"),
    "int8_table": Encoding(Format("int8_table", values=[*range(128), *range(-128, 0)]), "row"),
    **_FOUR_BITS,
}
GPU_RATIOS = [("cublas_bf16", name) for name in ENCODINGS]
CPU_RATIOS = [("fp8", name) for name in _FOUR_BITS]


def time_gpu(m: int, n: int, k: int) -> dict[str, float | None]:
    import torch

    from . import gpu

    torch.manual_seed(0)
    sets = gpu.operand_sets(m, n // 2, k)
    x, wide = gpu.draw(m, k, sets), gpu.draw(n, k, sets)
    calls: dict[str, Any] = {"cublas_bf16": lambda i: x[i] @ wide[i].T}
    for name, encoding in ENCODINGS.items():
        w = [quantize_to(each, encoding) for each in wide]
        calls[name] = lambda i, w=w: linear(x[i], w[i], out_dtype=torch.bfloat16, records=UNTUNED)
        gpu.check(calls[name](0), x[0], w[0].dequantize())
    return dict(gpu.race(calls, sets))


def time_cpu(m: int, n: int, k: int) -> dict[str, float | None]:
    random, calls = np.random.default_rng(0), {}
    x, wide = (random.standard_normal((rows, k), np.float32) for rows in (m, n))
    for name in ("fp8", *_FOUR_BITS):
        w = quantize_to(wide, ENCODINGS[name])
        calls[name] = functools.partial(linear, x, w, records=UNTUNED)
        cpu.check(calls[name](), x, w.dequantize())
    return cpu.race(calls, turns=7)


def time_decoding() -> dict[str, float]:
    """The milliseconds of a step of Llama-3-8B with NVFP4 weights, by the method of `bench generate`."""
    from . import generation, generation_sides
    from .networks import GENERATORS

    recipe = dataclasses.replace(NAMED["nvfp4"], attention=True)
    generation_sides.prepare_ours(GENERATORS["cuda"], recipe, "cuda")
    cases = (case for case in generation.CASES["cuda"] if case.new == 1)
    return {f"{case[0]} x {case[2]}": generation_sides.milliseconds(case, 5) for case in cases}
