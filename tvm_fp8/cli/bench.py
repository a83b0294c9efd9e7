"""`tvm-fp8 bench`: our `linear` beside what users would otherwise call."""

import importlib.util
import itertools
import statistics
from typing import Annotated

import numpy as np
import psutil
import tvm
import typer
from tvm.target import Target

from ..frontends.compile_model import step
from ..frontends.model import runnable_target
from ..frontends.timing import median_seconds
from ..lowering.targets import describe, is_cuda
from ..runtime.linear import linear
from ..runtime.quantized import quantize
from ..runtime.threads import cpu_threads
from . import bench_casts
from .output import AsJson, TargetName, show, show_json, table

Shape = tuple[int, int, int]

_LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_GPU_GRID = [(m, n, k) for m in (1, 16, 128, 1024, 4096) for n, k in _LLAMA_3_8B]
_PATHS_GRID = [(m, 4096, 4096) for m in (1, 16, 32, 64, 128, 256, 512, 1024, 4096)]
_CPU_GRID = [(m, 4096, 4096) for m in (1, 16, 128, 512)]
# Each ratio is the peer's time over ours.
_GPU_RATIOS = [("torch_rowwise", "rowwise"), ("cublaslt_tensor", "rowwise"), ("cublas_bf16", "weight_only")]
_CPU_RATIOS = [("numpy_float32", "weight_only"), ("numpy_float32", "rowwise")]


def _parse_shape(text: str, memory: int) -> Shape:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 3 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--shape takes three positive numbers, as in 16,4096,4096, not {text!r}")
    m, n, k = map(int, parts)
    if 24 * (m * k + n * k + m * n) > memory:
        raise ValueError(f"--shape {text} and its references do not fit in {memory >> 30} GiB of memory")
    return m, n, k


def _time_cpu(m: int, n: int, k: int) -> dict[str, float | None]:
    random = np.random.default_rng(0)
    x, w = random.standard_normal((m, k), np.float32), quantize(random.standard_normal((n, k), np.float32))
    x_fp8, w_float32 = quantize(x), w.dequantize()
    for given, values in ((x, x), (x_fp8, x_fp8.dequantize())):
        if not np.allclose(linear(given, w), values @ w_float32.T, rtol=1e-4, atol=1e-4 * k**0.5):
            raise RuntimeError(f"linear gives a wrong result for {m},{n},{k}")
    calls = {
        "weight_only": lambda: linear(x, w),
        "rowwise": lambda: linear(x_fp8, w),
        "numpy_float32": lambda: x @ w_float32.T,
    }
    turns = [{name: median_seconds(call) for name, call in calls.items()} for _ in range(3)]
    return {name: 1e6 * statistics.median(turn[name] for turn in turns) for name in calls}


def _machine(target: Target) -> str:
    if not is_cuda(target):
        return f"{describe(target)}, {cpu_threads()} threads"
    if importlib.util.find_spec("torch") is None:
        raise ImportError("the GPU's peers are in torch: install the extra with pip install 'tvm-fp8[torch]'")
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this build of torch has no CUDA: install one that does")
    return str(tvm.cuda().device_name)


def _bench_casts(target: Target, machine: str, as_json: bool) -> None:
    measure, peer = (bench_casts.time_gpu, "copy") if is_cuda(target) else (bench_casts.time_cpu, "ml_dtypes")
    rows = []
    for source, result in bench_casts.PAIRS:
        with step(f"Timing {source} to {result}"):
            ours, theirs = measure(source, result, target)
        rows.append({"from": source, "to": result, "tvm_fp8": ours, peer: theirs, "ratio": theirs / ours})
    if as_json:
        show_json({"machine": machine, "results": rows})
        return
    cells = ([f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows)
    show(f"{machine}. Median microseconds for {bench_casts.COUNT:,} values.", table(list(rows[0]), cells))


def _bench_paths(shapes: list[Shape], machine: str, as_json: bool) -> None:
    from .bench_paths import time_paths

    results: dict[str, list[dict]] = {"e4m3": [], "float16": []}
    for (activations, rows), size in itertools.product(results.items(), shapes):
        with step(f"Timing {' x '.join(map(str, size))} with {activations} activations"):
            rows.append({"shape": size, "microseconds": time_paths(size, weight_only=activations != "e4m3")})
    if as_json:
        show_json({"machine": machine, "results": results})
        return
    show(f"{machine}. Median microseconds.")
    for activations, rows in results.items():
        cells = (
            [" x ".join(map(str, row["shape"])), *(f"{time:.1f}" for time in row["microseconds"].values())]
            for row in rows
        )
        show(
            "",
            f"{activations} activations by e4m3 weights",
            table(["M x N x K", *rows[0]["microseconds"]], cells),
        )


def bench(
    shape: Annotated[
        list[str] | None, typer.Option(help="M,N,K in place of the default grid. Repeatable.")
    ] = None,
    casts: Annotated[bool, typer.Option("--casts", help="Time e4m3 casts in place of linear.")] = False,
    paths: Annotated[
        bool, typer.Option("--paths", help="Compare the paths to a GPU's tensor cores.")
    ] = False,
    target: TargetName = None,
    as_json: AsJson = False,
) -> None:
    """Time linear beside PyTorch and cuBLASLt on a GPU, or beside NumPy on a CPU."""
    resolved = runnable_target(target)
    memory = tvm.cuda().total_global_memory if is_cuda(resolved) else psutil.virtual_memory().total
    shapes = [_parse_shape(text, memory) for text in shape or ()]
    if casts and (shapes or paths):
        raise ValueError("--shape and --paths are for linear, so they do not go with --casts")
    if paths and not is_cuda(resolved):
        raise ValueError("--paths compares the paths to a GPU's tensor cores, and the target is a CPU")
    machine = _machine(resolved)
    if paths:
        _bench_paths(shapes or _PATHS_GRID, machine, as_json)
        return
    if casts:
        _bench_casts(resolved, machine, as_json)
        return
    if is_cuda(resolved):
        from .bench_gpu import time_gpu

        measure, grid, ratios = time_gpu, _GPU_GRID, _GPU_RATIOS
    else:
        measure, grid, ratios = _time_cpu, _CPU_GRID, _CPU_RATIOS

    results = []
    for m, n, k in shapes or grid:
        with step(f"Timing {m} x {n} x {k}"):
            times = measure(m, n, k)
        pairs = {f"{peer}/{ours}": (times[peer], times[ours]) for peer, ours in ratios}
        speedups = {name: peer / ours if peer and ours else None for name, (peer, ours) in pairs.items()}
        results.append(((m, n, k), times, speedups))
    columns = {name: [row[name] for _, _, row in results] for name in results[0][2]}
    means = {
        name: statistics.geometric_mean(filter(None, column)) if all(column) else None
        for name, column in columns.items()
    }

    if as_json:
        rows = [
            {"shape": size, "microseconds": times, "ratios": speedups} for size, times, speedups in results
        ]
        show_json({"machine": machine, "results": rows, "geometric_means": means})
        return

    def cells(values: dict[str, float | None], digits: int) -> list[str]:
        return ["refused" if value is None else f"{value:.{digits}f}" for value in values.values()]

    lines = [
        [" x ".join(map(str, size)), *cells(times, 1), *cells(speedups, 2)]
        for size, times, speedups in results
    ]
    lines.append(["Geometric mean", *[""] * len(results[0][1]), *cells(means, 2)])
    headers = ["M x N x K", *results[0][1], *(name.replace("/", " /\n") for name in means)]
    show(
        f"{machine}. Median microseconds; a ratio above 1 means that tvm_fp8 is faster.",
        table(headers, lines),
    )
