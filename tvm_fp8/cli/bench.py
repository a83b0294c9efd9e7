"""`tvm-fp8 bench`: our `linear` beside what users would otherwise call."""

import functools
import importlib.util
import itertools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import psutil
import tvm
import typer
from rich.table import Table
from tvm.target import Target

from ..frontends.compile_model import step
from ..lowering.targets import describe, is_cuda, runnable_target
from ..runtime.threads import cpu_threads
from . import bench_calls, bench_casts, bench_cpu, bench_records
from .output import AsJson, TargetName, show, show_json, table

Shape = tuple[int, int, int]

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
QWEN_2_5_7B = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
_GRID_M, _ODD_M = (1, 16, 128, 1024, 4096), (3, 48, 200, 3000)
_GPU_GRID = [(m, n, k) for m in _GRID_M for n, k in LLAMA_3_8B]
_MORE_SHAPES = [
    (m, n, k)
    for rows, layers in ((_GRID_M, QWEN_2_5_7B), (_ODD_M, LLAMA_3_8B))
    for m in rows
    for n, k in layers
]
_QUANTIZE_GRID = [(m, k) for m in _GRID_M for k in (4096, 14336)]
_MLP_GRID = [(1,), (16,), (2048,)]
_DECODER_GRID = [(1,), (2048,)]
_PATHS_GRID = [(m, 4096, 4096) for m in (1, 16, 32, 64, 128, 256, 512, 1024, 4096)]
_CPU_GRID = [(m, 4096, 4096) for m in (1, 16, 128, 512)]
# Each ratio is the peer's time over ours.
_GPU_RATIOS = [
    ("torch_rowwise", "rowwise"),
    ("cublaslt_tensor", "rowwise"),
    ("best_fast", "rowwise_fast"),
    ("torch_block", "block"),
    ("cublas_bf16", "weight_only"),
]
_QUANTIZE_RATIOS = [("torch_by_row", "by_row"), ("torch_by_block", "by_block")]
_MLP_RATIOS = [("torch_bf16", "relax_fp8")]
_DECODER_RATIOS = [("bf16", "fp8"), ("bf16_compiled", "fp8_compiled"), ("torch_model", "relax_model")]
_CPU_RATIOS = [("numpy_float32", "weight_only"), ("numpy_float32", "rowwise")]


def _parse_shape(text: str, memory: int) -> Shape:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 3 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--shape takes three positive numbers, as in 16,4096,4096, not {text!r}")
    m, n, k = map(int, parts)
    if 24 * (m * k + n * k + m * n) > memory:
        raise ValueError(f"--shape {text} and its references do not fit in {memory >> 30} GiB of memory")
    return m, n, k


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


def _bench_calls(machine: str, as_json: bool) -> None:
    with step("Timing calls"):
        seconds = bench_calls.time_calls()
    if as_json:
        show_json({"machine": machine, "seconds": seconds})
    else:
        show(
            f"{machine}.",
            table(["Call", "Seconds"], ([name, f"{time:.3g}"] for name, time in seconds.items())),
        )


def _compare(
    measure: Callable[..., dict[str, float | None]],
    shapes: Sequence[tuple[int, ...]],
    ratios: list[tuple[str, str]],
    machine: str,
    as_json: bool,
) -> None:
    times, speedups = [], []
    for size in shapes:
        with step(f"Timing {' x '.join(map(str, size))}"):
            times.append(measure(*size))
        pairs = {f"{peer}/{ours}": (times[-1][peer], times[-1][ours]) for peer, ours in ratios}
        speedups.append(
            {name: peer / ours if peer and ours else None for name, (peer, ours) in pairs.items()}
        )
    columns = {name: list(filter(None, (row[name] for row in speedups))) for name in speedups[0]}
    means, worst = (
        {name: summary(column) if column else None for name, column in columns.items()}
        for summary in (statistics.geometric_mean, min)
    )
    if as_json:
        rows = zip(shapes, times, speedups, strict=True)
        results = [{"shape": size, "microseconds": own, "ratios": ratio} for size, own, ratio in rows]
        show_json({"machine": machine, "results": results, "geometric_means": means, "worst": worst})
        return

    labels = [*(" x ".join(map(str, size)) for size in shapes), "Geometric mean", "Worst"]

    def tabled(rows: list[dict[str, float | None]], digits: int) -> Table:
        corner = {1: "M", 2: "M x K", 3: "M x N x K"}[len(shapes[0])]
        cells = (
            [label, *("refused" if value is None else f"{value:.{digits}f}" for value in row.values())]
            for label, row in zip(labels, rows, strict=False)
        )
        return table([corner, *(name.replace("/", " /\n").replace("_", "\n") for name in rows[0])], cells)

    show(f"{machine}. Median microseconds.", tabled(times, 1), "")
    show("A ratio above 1 means that tvm_fp8 is faster.", tabled([*speedups, means, worst], 2))


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def bench(
    shape: Annotated[
        list[str] | None, typer.Option(help="M,N,K in place of the default grid. Repeatable.")
    ] = None,
    casts: Annotated[bool, _flag("--casts", "Time e4m3 casts in place of linear.")] = False,
    paths: Annotated[bool, _flag("--paths", "Compare the paths to a GPU's tensor cores.")] = False,
    target: TargetName = None,
    as_json: AsJson = False,
    more_shapes: Annotated[bool, _flag("--more-shapes", "Add a second model's layers, and odd M.")] = False,
    quantizing: Annotated[bool, _flag("--quantize", "Time quantize beside torch.compile.")] = False,
    mlp: Annotated[bool, _flag("--mlp", "Time a Llama MLP block in Relax beside torch.compile.")] = False,
    calls: Annotated[bool, _flag("--calls", "Time a first, a cached and an eager call on the host.")] = False,
    records: Annotated[
        Path | None, _flag("--records", "Time these tuning records beside the default.")
    ] = None,
    decoder: Annotated[bool, _flag("--decoder", "Time Llama decoder layers beside bfloat16.")] = False,
) -> None:
    """Time linear beside PyTorch and cuBLASLt on a GPU, or beside NumPy on a CPU."""
    resolved = runnable_target(target)
    memory = tvm.cuda().total_global_memory if is_cuda(resolved) else psutil.virtual_memory().total
    shapes = [_parse_shape(text, memory) for text in shape or ()]
    for_gpu = {"--more-shapes": more_shapes, "--quantize": quantizing, "--mlp": mlp, "--calls": calls}
    for_gpu["--decoder"] = decoder
    chosen = [name for name, is_set in ({"--casts": casts, "--paths": paths} | for_gpu).items() if is_set]
    if len(chosen) > 1 or (shapes and chosen and not paths):
        raise ValueError(f"{' and '.join(['--shape'] * bool(shapes) + chosen)} do not go together")
    if records and chosen and not more_shapes:
        raise ValueError(f"--records and {chosen[0]} do not go together")
    if chosen and not casts and not is_cuda(resolved):
        raise ValueError(f"{chosen[0]} measures a GPU, and the target is a CPU")
    machine = _machine(resolved)
    if casts:
        _bench_casts(resolved, machine, as_json)
    elif paths:
        _bench_paths(shapes or _PATHS_GRID, machine, as_json)
    elif records:
        measure, grid = (
            (bench_records.time_gpu, _GPU_GRID + _MORE_SHAPES * more_shapes)
            if is_cuda(resolved)
            else (bench_records.time_cpu, _CPU_GRID)
        )
        _compare(
            functools.partial(measure, records), shapes or grid, [("default", "tuned")], machine, as_json
        )
    elif calls:
        _bench_calls(machine, as_json)
    elif decoder:
        from .bench_decoder import time_decoder

        _compare(time_decoder, _DECODER_GRID, _DECODER_RATIOS, machine, as_json)
    elif is_cuda(resolved):
        from .bench_fused import time_mlp, time_quantize
        from .bench_gpu import time_gpu

        if quantizing:
            _compare(time_quantize, _QUANTIZE_GRID, _QUANTIZE_RATIOS, machine, as_json)
        elif mlp:
            _compare(time_mlp, _MLP_GRID, _MLP_RATIOS, machine, as_json)
        else:
            _compare(
                time_gpu, shapes or _GPU_GRID + _MORE_SHAPES * more_shapes, _GPU_RATIOS, machine, as_json
            )
    else:
        _compare(bench_cpu.time_cpu, shapes or _CPU_GRID, _CPU_RATIOS, machine, as_json)
