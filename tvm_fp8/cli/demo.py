"""`tvm-fp8 demo`: one transformer block, before and after."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tvm
from rich.filesize import decimal
from tvm import ir, relax, tirx
from tvm.relax import op as R

from ..lowering.targets import describe, device_of, runnable_target
from ..programs import compile, explain
from ..relax.quantize import quantize_module
from ..support.progress import step
from ..support.timing import median_seconds
from .output import AsJson, TargetName, schedule_table, show, show_json, table

_WIDTH, _HEADS, _TOKENS = 1024, 16, (1, 128)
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


def demo(target: TargetName = None, as_json: AsJson = False) -> None:
    """Quantize, compile and time a small transformer block. Needs no download and no torch."""
    resolved, random = runnable_target(target), np.random.default_rng(0)
    device = device_of(resolved)
    with step("Quantizing a transformer block"):
        original = _transformer_block(random)
        quantized, report = quantize_module(original)
    with step(f"Compiling it in float32 and in FP8 for {describe(resolved)}"):
        executables = [compile(mod, resolved) for mod in (original, quantized)]
    before, after = (relax.VirtualMachine(executable, device)["main"] for executable in executables)

    def seconds(main: Callable, x: tvm.runtime.Tensor) -> float:
        return median_seconds(lambda: (main(x), device.sync()))

    runs = []
    for tokens in _TOKENS:
        x = tvm.runtime.tensor(random.standard_normal((tokens, _WIDTH), np.float32), device)
        exact, got = before(x).numpy(), after(x).numpy()
        error = float(np.linalg.norm(got - exact) / np.linalg.norm(exact))
        times = {
            "milliseconds_float32": 1e3 * seconds(before, x),
            "milliseconds_fp8": 1e3 * seconds(after, x),
        }
        runs.append({"tokens": tokens, "error": error, **times})

    sizes = [sum(getattr(layer, side) for layer in report.layers) for side in ("bytes_before", "bytes_after")]
    choices = explain(executables[1])
    if as_json:
        schedules = [dataclasses.asdict(choice) for choice in choices]
        facts = {"target": describe(resolved), "bytes_float32": sizes[0], "bytes_fp8": sizes[1]}
        show_json(facts | {"runs": runs, "schedules": schedules})
        return
    rows = [
        (tokens, f"{error:.2%}", f"{old:.3f} ms", f"{new:.3f} ms", f"{old / new:.2f}x")
        for tokens, error, old, new in (run.values() for run in runs)
    ]
    show("", report, "", schedule_table(choices), "")
    show(f"Weights: {decimal(sizes[0])} in float32, {decimal(sizes[1])} in FP8", "")
    show(table(("Tokens", "Output error", "float32", "FP8", "Speedup"), rows))
