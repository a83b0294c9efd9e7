"""`tvm-fp8 bench --paths`: each path to the tensor cores, beside the default and cuBLAS."""

import functools
from typing import Any, get_args

import torch

from ..lowering.paths import FP8_CAPABILITY, Path
from ..lowering.targets import compute_capability, cuda_target
from ..runtime.linear import linear
from ..runtime.quantize import quantize
from .gpu import check, draw, operand_sets, race


def time_paths(size: tuple[int, int, int], weight_only: bool) -> dict[str, float]:
    """Activations are e4m3, or float16 if `weight_only`."""
    m, n, k = size
    sets, bf16 = operand_sets(m, n, k), torch.bfloat16
    torch.manual_seed(0)
    x_wide, w_wide = draw(m, k, sets), draw(n, k, sets)
    x: list[Any] = [each.half() if weight_only else quantize(each) for each in x_wide]
    w = [quantize(each) for each in w_wide]

    def ours(cast: Path | None, i: int) -> torch.Tensor:
        return linear(x[i], w[i], out_dtype=bf16, cast=cast)

    has_native = not weight_only and compute_capability(cuda_target()) >= FP8_CAPABILITY
    casts = [*(cast for cast in get_args(Path) if cast != "native" or has_native), None]
    calls = {cast or "default": functools.partial(ours, cast) for cast in casts}
    for call in calls.values():
        check(call(0), x[0] if weight_only else x[0].dequantize(), w[0].dequantize())
    return race({**calls, "cublas_bf16": lambda i: x_wide[i] @ w_wide[i].T}, sets)
