"""`tvm-fp8 demo`: a transformer block in three precisions, and attention over an FP8 cache."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from rich.filesize import decimal
from rich.table import Table
from tvm import ir, relax, tirx
from tvm.relax import op as R
from tvm.runtime import Device, Tensor
from tvm.target import Target

from ..lowering.targets import describe, device_of, runnable_target
from ..programs import compile, explain
from ..quantization.report import Report
from ..relax.quantize import quantize_module
from ..runtime.attention import attention
from ..runtime.quantize import quantize
from ..schedules.core.selection import Choice
from ..support.progress import step
from ..support.timing import median_seconds
from .output import AsJson, TargetName, schedule_table, show, show_json, table

_WIDTH, _HEADS, _TOKENS, _KEYS = 1024, 16, (1, 128), 8192
_KINDS = {"float32": "float32", "fp8": "FP8", "nvfp4": "Four bits (NVFP4)"}
_LAYERS = {
    "qkv": (3 * _WIDTH, _WIDTH),
    "out": (_WIDTH, _WIDTH),
    "up": (4 * _WIDTH, _WIDTH),
    "down": (_WIDTH, 4 * _WIDTH),
}


def _transformer_block(random: np.random.Generator) -> ir.IRModule:
    """Self-attention and an MLP, each behind an RMS norm, for any number of tokens."""
    tokens, head = tirx.Var("tokens", "int64"), _WIDTH // _HEADS
    x = relax.Var("x", relax.TensorType((tokens, _WIDTH), "float32"))
    builder = relax.BlockBuilder()

    def layer(name: str, value: ir.Expr) -> ir.Expr:
        weight = random.standard_normal(_LAYERS[name], np.float32) / np.float32(_LAYERS[name][1] ** 0.5)
        return builder.emit(R.matmul(value, R.permute_dims(relax.const(weight))), name)

    def norm(value: ir.Expr) -> ir.Expr:
        return R.nn.rms_norm(value, relax.const(np.ones(_WIDTH, np.float32)))

    with builder.function("main", [x]):
        with builder.dataflow():
            heads = R.permute_dims(R.reshape(layer("qkv", norm(x)), (tokens, 3 * _HEADS, head)), (1, 0, 2))
            parts = builder.emit(R.split(heads, 3))
            scores = builder.emit(R.matmul(parts[0], R.permute_dims(parts[1], (0, 2, 1))), "scores")
            weights = R.nn.softmax(R.multiply(scores, relax.const(head**-0.5, "float32")))
            mixed = builder.emit(R.matmul(weights, parts[2]), "mix")
            y = builder.emit(
                R.add(x, layer("out", R.reshape(R.permute_dims(mixed, (1, 0, 2)), (tokens, _WIDTH))))
            )
            output = builder.emit_output(R.add(y, layer("down", R.nn.gelu(layer("up", norm(y))))))
        builder.emit_func_output(output)
    return builder.get()


def _milliseconds(call: Callable[[], object], device: Device) -> float:
    return 1e3 * median_seconds(lambda: (call(), device.sync()))


def _error(got: Tensor, exact: Tensor) -> float:
    return float(np.linalg.norm(got.numpy() - exact.numpy()) / np.linalg.norm(exact.numpy()))


def _try_recipes(target: Target, random: np.random.Generator) -> tuple[dict[str, Any], Report, list[Choice]]:
    """The report and the schedules are those of the default recipe."""
    device, original = device_of(target), _transformer_block(random)
    with step("Quantizing a transformer block to FP8, and to four bits"):
        (fp8, report), (nvfp4, narrow) = quantize_module(original), quantize_module(original, "nvfp4")
    with step(f"Compiling all three for {describe(target)}"):
        executables = [compile(mod, target) for mod in (original, fp8, nvfp4)]
    mains, runs = [relax.VirtualMachine(each, device)["main"] for each in executables], []
    for tokens in _TOKENS:
        x = tvm.runtime.tensor(random.standard_normal((tokens, _WIDTH), np.float32), device)
        exact, in_fp8, in_nvfp4 = (main(x) for main in mains)
        times = {
            f"milliseconds_{name}": _milliseconds(functools.partial(main, x), device)
            for name, main in zip(_KINDS, mains, strict=True)
        }
        errors = {"error": _error(in_fp8, exact), "error_nvfp4": _error(in_nvfp4, exact)}
        runs.append({"tokens": tokens, **errors, **times})
    sizes = {
        "bytes_float32": sum(layer.bytes_before for layer in report.layers),
        "bytes_fp8": sum(layer.bytes_after for layer in report.layers),
        "bytes_nvfp4": sum(layer.bytes_after for layer in narrow.layers),
    }
    return sizes | {"runs": runs}, report, explain(executables[1])


def _try_an_fp8_cache(device: Device, random: np.random.Generator) -> dict[str, float]:
    """One step of decoding, with the heads of Llama-3-8B."""
    q, *wide = (
        tvm.runtime.tensor(random.standard_normal(shape, np.float32).astype("bfloat16"), device)
        for shape in ((1, 1, 32, 128), *[(1, _KEYS, 8, 128)] * 2)
    )
    with step("Compiling attention for a cache in bfloat16, and for one in FP8"):
        before, after = (functools.partial(attention, q, *each) for each in (wide, list(map(quantize, wide))))
        error = _error(after(), before())
    times = {"milliseconds_bfloat16": before, "milliseconds_fp8": after}
    return {"keys": _KEYS, "error": error} | {name: _milliseconds(x, device) for name, x in times.items()}


def _block_table(facts: dict[str, Any]) -> Table:
    rows = []
    for run, (kind, label) in itertools.product(facts["runs"], _KINDS.items()):
        error = {"float32": 0, "fp8": run["error"], "nvfp4": run["error_nvfp4"]}[kind]
        time, size = run[f"milliseconds_{kind}"], decimal(facts[f"bytes_{kind}"])
        speedup = run["milliseconds_float32"] / time
        rows.append((run["tokens"], label, size, f"{error:.1%}", f"{time:.3f} ms", f"{speedup:.2f}x"))
    return table(("Tokens", "Weights", "Size", "Output error", "Time", "Speedup"), rows)


def demo(target: TargetName = None, as_json: AsJson = False) -> None:
    """Try FP8 and four-bit weights on a small block, and an FP8 cache. Needs no download and no torch."""
    resolved, random = runnable_target(target), np.random.default_rng(0)
    facts, report, choices = _try_recipes(resolved, random)
    cache = _try_an_fp8_cache(device_of(resolved), random)
    if as_json:
        schedules = [dataclasses.asdict(choice) for choice in choices]
        show_json({"target": describe(resolved), **facts, "attention": cache, "schedules": schedules})
        return
    show("", report, "", schedule_table(choices), "", _block_table(facts), "")
    show(
        f"With a bfloat16 cache, attention to {_KEYS} keys takes {cache['milliseconds_bfloat16']:.3f} ms.",
        f"An FP8 cache is half as large, takes {cache['milliseconds_fp8']:.3f} ms, "
        f"and has an error of {cache['error']:.1%}.",
        "",
        "To chat with a real model, install the torch extra and run:",
        "  tvm-fp8 chat HuggingFaceTB/SmolLM2-135M-Instruct",
    )
