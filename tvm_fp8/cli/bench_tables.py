"""Runs a benchmark over its shapes, and prints the times as tables or as JSON."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from rich.table import Table
from tvm.target import Target

from ..bench import calls, casts, grids, narrow
from ..bench.grids import Shape
from ..bench.networks import NETWORKS
from ..lowering.targets import is_cuda
from ..support.progress import step
from .output import show, show_json, table


def show_casts(target: Target, machine: str, as_json: bool) -> None:
    measure, peer = (casts.time_gpu, "copy") if is_cuda(target) else (casts.time_cpu, "ml_dtypes")
    rows = []
    for source, result in casts.PAIRS:
        with step(f"Timing {source} to {result}"):
            ours, theirs = measure(source, result, target)
        rows.append({"from": source, "to": result, "tvm_fp8": ours, peer: theirs, "ratio": theirs / ours})
    if as_json:
        show_json({"machine": machine, "results": rows})
        return
    cells = ([f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows)
    show(f"{machine}. Median microseconds for {casts.COUNT:,} values.", table(list(rows[0]), cells))


def show_paths(shapes: list[Shape], machine: str, as_json: bool) -> None:
    from ..bench.paths import time_paths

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


def show_calls(machine: str, as_json: bool) -> None:
    with step("Timing calls"):
        seconds = calls.time_calls()
    if as_json:
        show_json({"machine": machine, "seconds": seconds})
    else:
        show(
            f"{machine}.",
            table(["Call", "Seconds"], ([name, f"{time:.3g}"] for name, time in seconds.items())),
        )


Measure = Callable[..., dict[str, float | None]]


def _compared(
    measure: Measure, shapes: Sequence[tuple[int, ...]], ratios: list[tuple[str, str]]
) -> dict[str, Any]:
    results = []
    for size in shapes:
        with step(f"Timing {' x '.join(map(str, size))}"):
            times = measure(*size)
        pairs = {f"{peer}/{ours}": (times[peer], times[ours]) for peer, ours in ratios}
        speedups = {name: peer / ours if peer and ours else None for name, (peer, ours) in pairs.items()}
        results.append((size, times, speedups))
    columns = {name: list(filter(None, (row[name] for *_, row in results))) for name in results[0][2]}
    means, worst = (
        {name: summary(column) if column else None for name, column in columns.items()}
        for summary in (statistics.geometric_mean, min)
    )
    rows = [{"shape": size, "microseconds": times, "ratios": own} for size, times, own in results]
    return {"results": rows, "geometric_means": means, "worst": worst}


def _show_compared(compared: dict[str, Any], corner: str, heading: str) -> None:
    results = compared["results"]
    labels = [*(" x ".join(map(str, row["shape"])) for row in results), "Geometric mean", "Worst"]

    def tabled(rows: list[dict[str, float | None]], digits: int) -> Table:
        cells = (
            [label, *("refused" if value is None else f"{value:.{digits}f}" for value in row.values())]
            for label, row in zip(labels, rows, strict=False)
        )
        return table([corner, *(name.replace("/", " /\n").replace("_", "\n") for name in rows[0])], cells)

    show(f"{heading}. Median microseconds.", tabled([row["microseconds"] for row in results], 1), "")
    ratios = [*(row["ratios"] for row in results), compared["geometric_means"], compared["worst"]]
    show("A ratio above 1 means that tvm_fp8 is faster.", tabled(ratios, 2))


def show_comparison(
    measure: Measure,
    shapes: Sequence[tuple[int, ...]],
    ratios: list[tuple[str, str]],
    machine: str,
    as_json: bool,
) -> None:
    compared = _compared(measure, shapes, ratios)
    if as_json:
        show_json({"machine": machine, **compared})
    else:
        _show_compared(compared, {1: "M", 2: "M x K", 3: "M x N x K"}[len(shapes[0])], machine)


def show_attention(target: Target, machine: str, as_json: bool) -> None:
    from ..bench import attention

    heads = "heads x KV heads x width"
    if is_cuda(target):
        prefill = _compared(attention.time_prefill, grids.PREFILL_GRID, grids.PREFILL_RATIOS)
        decode = _compared(attention.time_decode, grids.DECODE_GRID, grids.DECODE_RATIOS)
        parts = {
            "prefill": (prefill, f"Batch x tokens x {heads} x causal"),
            "decode": (decode, f"Batch x keys x {heads}"),
        }
    else:
        causal = _compared(attention.time_cpu, grids.CPU_ATTENTION_GRID, grids.CPU_ATTENTION_RATIOS)
        parts = {"causal": (causal, f"Batch x queries x keys x {heads}")}
    _show_parts(parts, machine, as_json)


def show_experts(machine: str, as_json: bool) -> None:
    from ..bench import experts

    grouped = _compared(experts.time_grouped, grids.GROUPED_GRID, grids.GROUPED_RATIOS)
    layers = _compared(experts.time_layers, grids.EXPERT_LAYERS_GRID, grids.EXPERT_LAYERS_RATIOS)
    parts = {
        "grouped_linear": (grouped, "Picks x experts x N x K x tokens"),
        "two_layers": (layers, "Tokens"),
    }
    _show_parts(parts, machine, as_json)


def show_convolution(machine: str, as_json: bool) -> None:
    from ..bench.convolution import time_convolution

    compared = _compared(time_convolution, grids.CONVOLUTION_GRID, grids.CONVOLUTION_RATIOS)
    _show_parts({"convolution": (compared, "Batch x side x channels")}, machine, as_json)


def show_narrow(target: Target, machine: str, as_json: bool) -> None:
    if not is_cuda(target):
        show_comparison(narrow.time_cpu, grids.CPU_NARROW_GRID, narrow.CPU_RATIOS, machine, as_json)
        return
    parts = {
        name: (_compared(narrow.time_gpu, grid, narrow.GPU_RATIOS), "M x N x K")
        for name, grid in grids.NARROW_GRIDS.items()
    }
    with step("Timing Llama-3-8B with NVFP4 weights"):
        steps = narrow.time_decoding()
    if as_json:
        compared = {name: each for name, (each, _) in parts.items()}
        show_json({"machine": machine, **compared, "decoding_milliseconds": steps})
        return
    _show_parts(parts, machine, as_json)
    rows = ([case, f"{time:.2f}"] for case, time in steps.items())
    show("", "A decoding step of Llama-3-8B in NVFP4.", table(["Batch x tokens", "Milliseconds"], rows))


def _show_parts(parts: dict[str, tuple[dict[str, Any], str]], machine: str, as_json: bool) -> None:
    """Each has its results, and the heading of their shapes."""
    if as_json:
        show_json({"machine": machine} | {name: compared for name, (compared, _) in parts.items()})
        return
    for name, (compared, corner) in parts.items():
        _show_compared(compared, corner, f"{machine}, {name}")


def show_models(chosen: str, device: str, machine: str, as_json: bool) -> None:
    """`chosen` is a model's name, or "models" for all that are timed on this kind of device."""
    from ..bench.models import races

    names = [name for name, network in NETWORKS.items() if device in network.shapes]
    if chosen not in ("models", *names):
        raise ValueError(f"on the device {device!r}, bench times only {', '.join(names)}, not {chosen}")
    results = []
    for name in names if chosen == "models" else [chosen]:
        with contextlib.ExitStack() as stack:
            with step(f"Compiling {name}"):
                ready = stack.enter_context(races(NETWORKS[name], device))
            with step(f"Timing {name}"):
                results += [{"model": name, **race.run()} for race in ready]
    if as_json:
        show_json({"machine": machine, "results": results})
        return
    labels = [f"{row['model']}, {' x '.join(map(str, row['shape']))}" for row in results]
    cells = (
        [label, *(f"{value:.3f}" for value in (*row["milliseconds"].values(), row["ratio"], row["error"]))]
        for label, row in zip(labels, results, strict=True)
    )
    show(
        f"{machine}. Median milliseconds, and the faster peer's time over ours.",
        table(["Model", *results[0]["milliseconds"], "Ratio", "Error / FP8's own"], cells),
    )
    _show_profiles(labels, results)


def _show_profiles(labels: Sequence[str], results: Sequence[dict[str, Any]]) -> None:
    for label, row in zip(labels, results, strict=True):
        if "kernels" in row:
            cells = (
                [each["kernel"], each["count"], f"{each['microseconds']:.1f}"] for each in row["kernels"]
            )
            show("", table([f"Kernels of {label}", "Launches", "Microseconds in all"], cells))


def show_generation(device: str, machine: str, as_json: bool) -> None:
    from ..bench.generation import CASES, MANY_PROMPTS, race

    labels = [
        f"{'prefill' if new > 1 else 'decoding'}, {batch} x {length}" for batch, new, length in CASES[device]
    ]
    with contextlib.ExitStack() as stack:
        with step("Compiling"):
            ready = stack.enter_context(race(device))
        with step("Timing"):
            results = [ready.run(case) for case in CASES[device]]
            rates = ready.tokens_a_second() if device == "cuda" else {}
    if as_json:
        show_json({"machine": machine, "results": results, "tokens_a_second": rates, "errors": ready.errors})
        return
    headers = [*results[0]["milliseconds"], *(f"Ratio to {name}" for name in ready.peers)]
    cells = (
        [label, *(f"{value:.3f}" for value in (*row["milliseconds"].values(), *row["ratios"].values()))]
        for label, row in zip(labels, results, strict=True)
    )
    show(
        f"{machine}. Median milliseconds of a step, and each peer's time over ours.",
        table(["", *headers], cells),
    )
    many = "over {} prompts of {} tokens, with {} new ones each".format(*MANY_PROMPTS)
    show(*(f"{name}: {rate:.0f} new tokens a second, {many}." for name, rate in rates.items()))
    _show_profiles(labels, results)


def show_transformers(device: str, machine: str, as_json: bool) -> None:
    from ..bench.in_transformers import OURS, time_generate, time_prefill
    from ..bench.networks import GENERATORS

    with step("Compiling and timing"):
        results = (time_generate if device == "cuda" else time_prefill)(GENERATORS[device])
    if as_json:
        show_json({"machine": machine, "milliseconds": results})
        return
    cells = []
    for label, times in results.items():
        ratio = min(time for name, time in times.items() if name != OURS) / times[OURS]
        cells.append([label, *(f"{value:.2f}" for value in (*times.values(), ratio))])
    heading = f"{machine}. Median milliseconds, and the faster peer's time over ours."
    show(heading, table(["", *times, "Ratio"], cells))
