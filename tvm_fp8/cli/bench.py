"""`tvm-fp8 bench`: our kernels and compiled models beside what users would otherwise call."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import psutil
import tvm
import typer
from tvm.target import Target

from ..bench import cpu, grids
from ..bench import records as tuned
from ..bench.networks import NETWORKS
from ..compat.thread_pool import cpu_threads
from ..lowering.targets import describe, environment_for, gpu_index, is_cuda, runnable_target
from ..support.extras import require_extra
from . import bench_tables as tables
from .output import AsJson, TargetName

_SUBJECTS = (
    "linear",
    "narrow",
    "attention",
    "experts",
    "convolution",
    "generate",
    "transformers",
    "models",
    *NETWORKS,
)


def _machine(target: Target) -> str:
    if not is_cuda(target):
        return f"{describe(target)}, {cpu_threads()} threads"
    require_extra("timing the GPU's peers", "torch", "torch")
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this build of torch has no CUDA: install one that does")
    return str(tvm.cuda().device_name)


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
    operator: Annotated[str, typer.Argument(help=f"One of {', '.join(_SUBJECTS)}.")] = "linear",
    seeded: Annotated[bool, _flag("--seeded-shapes", "Time linear on 100 shapes from real models.")] = False,
) -> None:
    """Time linear, attention, convolution, models or generation beside PyTorch, cuBLASLt, cuDNN or NumPy."""
    resolved = runnable_target(target)
    if gpu_index(resolved):  # the peers and their timers all use the first GPU that their process sees
        command = [sys.executable, "-m", "tvm_fp8", *sys.argv[1:], "--target", "cuda"]
        raise typer.Exit(subprocess.call(command, env=environment_for(resolved)))
    memory = tvm.cuda().total_global_memory if is_cuda(resolved) else psutil.virtual_memory().total
    shapes = [grids.parse_shape(text, memory) for text in shape or ()]
    for_gpu = {"--more-shapes": more_shapes, "--quantize": quantizing, "--mlp": mlp, "--calls": calls}
    for_gpu |= {"--decoder": decoder, "--seeded-shapes": seeded}
    chosen = [name for name, is_set in ({"--casts": casts, "--paths": paths} | for_gpu).items() if is_set]
    if len(chosen) > 1 or (shapes and chosen and not paths):
        raise ValueError(f"{' and '.join(['--shape'] * bool(shapes) + chosen)} do not go together")
    if records and chosen and not more_shapes:
        raise ValueError(f"--records and {chosen[0]} do not go together")
    if chosen and not casts and not is_cuda(resolved):
        raise ValueError(f"{chosen[0]} measures a GPU, and the target is a CPU")
    if operator in ("experts", "convolution") and not is_cuda(resolved):
        raise ValueError(f"bench {operator} measures a GPU, and the target is a CPU")
    if operator not in _SUBJECTS:
        raise ValueError(f"bench times one of {', '.join(_SUBJECTS)}, not {operator!r}")
    if operator != "linear" and (chosen or shapes or records):
        raise ValueError(f"bench {operator} takes only --target and --json")
    machine = _machine(resolved)
    if operator == "attention":
        require_extra("timing attention's peers", "torch", "torch")
        tables.show_attention(resolved, machine, as_json)
    elif operator == "narrow":
        if is_cuda(resolved):
            require_extra("timing generation", "torch", "torch", "transformers")
        tables.show_narrow(resolved, machine, as_json)
    elif operator == "experts":
        require_extra("timing experts", "torch", "torch", "transformers")
        tables.show_experts(machine, as_json)
    elif operator == "convolution":
        tables.show_convolution(machine, as_json)
    elif operator == "generate":
        require_extra("timing generation", "torch", "torch", "transformers")
        tables.show_generation("cuda" if is_cuda(resolved) else "cpu", machine, as_json)
    elif operator == "transformers":
        require_extra("timing a transformers model", "torch", "torch", "transformers")
        tables.show_transformers("cuda" if is_cuda(resolved) else "cpu", machine, as_json)
    elif operator != "linear":
        require_extra("timing whole models", "torch", "torch", "transformers")
        tables.show_models(operator, "cuda" if is_cuda(resolved) else "cpu", machine, as_json)
    elif casts:
        tables.show_casts(resolved, machine, as_json)
    elif paths:
        tables.show_paths(shapes or grids.PATHS_GRID, machine, as_json)
    elif records:
        measure, grid = (
            (tuned.time_gpu, grids.GPU_GRID + grids.MORE_SHAPES * more_shapes)
            if is_cuda(resolved)
            else (tuned.time_cpu, grids.CPU_GRID)
        )
        tables.show_comparison(
            functools.partial(measure, records), shapes or grid, [("default", "tuned")], machine, as_json
        )
    elif calls:
        tables.show_calls(machine, as_json)
    elif decoder:
        from ..bench.decoder import time_decoder

        tables.show_comparison(time_decoder, grids.DECODER_GRID, grids.DECODER_RATIOS, machine, as_json)
    elif is_cuda(resolved):
        from ..bench.fused import time_mlp, time_quantize
        from ..bench.gpu import time_gpu, time_rowwise

        if quantizing:
            tables.show_comparison(
                time_quantize, grids.QUANTIZE_GRID, grids.QUANTIZE_RATIOS, machine, as_json
            )
        elif seeded:
            tables.show_comparison(time_rowwise, grids.SEEDED_SHAPES, grids.GPU_RATIOS[1:2], machine, as_json)
        elif mlp:
            tables.show_comparison(time_mlp, grids.MLP_GRID, grids.MLP_RATIOS, machine, as_json)
        else:
            tables.show_comparison(
                time_gpu,
                shapes or grids.GPU_GRID + grids.MORE_SHAPES * more_shapes,
                grids.GPU_RATIOS,
                machine,
                as_json,
            )
    else:
        tables.show_comparison(cpu.time_cpu, shapes or grids.CPU_GRID, grids.CPU_RATIOS, machine, as_json)
