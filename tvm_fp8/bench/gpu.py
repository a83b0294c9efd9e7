"""Times GPU calls in turns, as CUDA graph replays over operands that together overflow L2."""

import functools
import statistics
import sys
from collections.abc import Callable, Mapping

import torch

from ..runtime.linear import linear
from ..runtime.quantize import quantize
from ..schedules.core.records import UNTUNED

_OPERAND_BYTES, _ROUNDS = 200_000_000, 9


def operand_sets(m: int, n: int, k: int) -> int:
    return max(2, min(64, -(-_OPERAND_BYTES // (m * k + n * k))))


def draw(rows: int, columns: int, sets: int) -> list[torch.Tensor]:
    return [torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) for _ in range(sets)]


def race(calls: Mapping[str, Callable[[int], object]], sets: int) -> dict[str, float]:
    """The median microseconds of each `call(i)`, where i picks one of the sets of operands."""
    length, graphs = max(sets, 8), {}
    for name, call in calls.items():
        call(0)
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for index in range(length):
                call(index % sets)
    names = list(graphs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(_ROUNDS + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graphs[name].replay()
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end) / length)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def _is_close(got: torch.Tensor, x: torch.Tensor, w: torch.Tensor, truncation: float) -> bool:
    expected = x.float() @ w.T
    # One bfloat16 rounding of each element, and the tensor core's truncation of its sum.
    allowed = expected.abs() * 2**-8 + expected.abs().mean() * truncation
    return bool(((got.float() - expected).abs() <= allowed).all())


def check(got: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> None:
    if not _is_close(got, x, w, truncation=2**-8):
        raise RuntimeError(f"linear gives a wrong result for x {tuple(x.shape)} and w {tuple(w.shape)}")


def time_gpu(m: int, n: int, k: int) -> dict[str, float | None]:
    sets, bf16 = operand_sets(m, n, k), torch.bfloat16
    torch.manual_seed(0)
    x_wide, w_wide = draw(m, k, sets), draw(n, k, sets)
    x, w = ([quantize(matrix) for matrix in matrices] for matrices in (x_wide, w_wide))
    x_blocks = [quantize(matrix, scaling=(1, 128)) for matrix in x_wide]
    w_blocks = [quantize(matrix, scaling=(128, 128)) for matrix in w_wide]
    by_column = [each.scale.T.contiguous().T for each in x_blocks]  # as torch wants them
    one = torch.ones((), device="cuda")

    ours = functools.partial(linear, out_dtype=bf16, records=UNTUNED)
    calls: dict[str, Callable[[int], torch.Tensor]] = {
        "rowwise": lambda i: ours(x[i], w[i]),
        "rowwise_fast": lambda i: ours(x[i], w[i], accumulate="fast"),
        "block": lambda i: ours(x_blocks[i], w_blocks[i]),
        "weight_only": lambda i: ours(x_wide[i], w[i]),
    }
    check(calls["rowwise"](0), x[0].dequantize(), w[0].dequantize())
    check(calls["block"](0), x_blocks[0].dequantize(), w_blocks[0].dequantize())
    check(calls["weight_only"](0), x_wide[0], w[0].dequantize())

    def scaled_mm(i: int, by_row: bool, fast: bool) -> torch.Tensor:
        scales = (x[i].scale, w[i].scale.T) if by_row else (one, one)
        return torch._scaled_mm(x[i].data, w[i].data.T, *scales, out_dtype=bf16, use_fast_accum=fast)

    peers: dict[str, Callable[[int], torch.Tensor]] = {
        "torch_rowwise": lambda i: scaled_mm(i, by_row=True, fast=False),
        "cublaslt_tensor": lambda i: scaled_mm(i, by_row=False, fast=False),
        "torch_rowwise_fast": lambda i: scaled_mm(i, by_row=True, fast=True),
        "cublaslt_tensor_fast": lambda i: scaled_mm(i, by_row=False, fast=True),
        "torch_block": lambda i: torch._scaled_mm(
            x_blocks[i].data, w_blocks[i].data.T, by_column[i], w_blocks[i].scale.T, out_dtype=bf16
        ),
        "cublas_bf16": lambda i: x_wide[i] @ w_wide[i].T,
    }
    names = [*calls, *peers]
    if not _is_close(calls["rowwise_fast"](0), x[0].dequantize(), w[0].dequantize(), truncation=2**-4):
        # The tensor cores' own error grows with K.
        print(f"Fast accumulation is too inexact at {m} x {n} x {k}, and is not timed.", file=sys.stderr)
        del calls["rowwise_fast"]
    for name, peer in peers.items():
        try:
            peer(0)
        except (RuntimeError, ValueError):  # it refuses this shape or this card
            continue
        calls[name] = peer
    times = race(calls, sets)
    fast = [times[name] for name in peers if name.endswith("_fast") and name in times]
    return {name: times.get(name) for name in names} | {"best_fast": min(fast, default=None)}


def time_rowwise(m: int, n: int, k: int) -> dict[str, float | None]:
    """Two of the columns of `time_gpu`."""
    sets, bf16, one = operand_sets(m, n, k), torch.bfloat16, torch.ones((), device="cuda")
    torch.manual_seed(0)
    x, w = ([quantize(matrix) for matrix in draw(rows, k, sets)] for rows in (m, n))
    calls: dict[str, Callable[[int], torch.Tensor]] = {
        "rowwise": lambda i: linear(x[i], w[i], out_dtype=bf16, records=UNTUNED),
        "cublaslt_tensor": lambda i: torch._scaled_mm(x[i].data, w[i].data.T, one, one, out_dtype=bf16),
    }
    check(calls["rowwise"](0), x[0].dequantize(), w[0].dequantize())
    return dict(race(calls, sets))
