"""What compiling a Llama with seeded weights costs in time and in the host's memory, each in a new process.

python scripts/measure_compiling.py depth [TARGET]
python scripts/measure_compiling.py memory [TARGET] [smol | tenfold] [fp8]
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tvm_fp8 as fp8

SHAPES = {
    "smol": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "tenfold": {
        "hidden_size": 2048,
        "intermediate_size": 5120,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}


def llama(shape: str, layers: int) -> Any:
    """With SmolLM2's vocabulary. Weights of one shape are equal, which is quicker to make."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        **SHAPES[shape], num_hidden_layers=layers, vocab_size=49152, tie_word_embeddings=True
    )
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config)
    torch.manual_seed(0)
    values = {
        shape: (torch.randn(shape) * 0.02 + (len(shape) == 1)).bfloat16()
        for shape in sorted({each.shape for each in empty.parameters()})
    }
    state = {name: values[each.shape].clone() for name, each in empty.named_parameters()}
    return type(empty).from_pretrained(None, config=config, state_dict=state, dtype=torch.bfloat16)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def cpu_seconds() -> float:
    """Of every thread, and of the linker. Unlike the clock, they do not count other programs."""
    return sum(os.times()[:4])


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measured(name: str, function: Callable[[], Any]) -> Any:
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, cpu, clock = megabytes("VmRSS"), cpu_seconds(), time.perf_counter()
    result = function()
    print(
        f"{name}: {time.perf_counter() - clock:.1f} s, {cpu_seconds() - cpu:.1f} s of CPU; "
        f"memory rose from {before:.0f} MB by at most {megabytes('VmHWM') - before:.0f}",
        flush=True,
    )
    return result


def seconds(function: Callable[[], Any]) -> dict[str, float]:
    """The clock needs an idle machine. CPU time counts every core, and threads that wait for work."""
    cpu, clock = cpu_seconds(), time.perf_counter()
    function()
    return {"the clock": time.perf_counter() - clock, "CPU time": cpu_seconds() - cpu}


def export_seconds(layers: int) -> dict[str, float]:
    import torch

    model, ids = llama("smol", layers), torch.ones(3, 7, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": ids.clone(), "use_cache": False}
    free = dict.fromkeys(inputs, dict.fromkeys((0, 1), torch.export.Dim.AUTO)) | {"use_cache": None}
    with torch.no_grad():
        return seconds(lambda: torch.export.export(model, (), inputs, dynamic_shapes=free, strict=False))


def compile_seconds(layers: int, target: str, cache: Path) -> dict[str, float]:
    os.environ["TVM_FP8_CACHE_DIR"] = str(cache)
    model = llama("smol", layers)
    return seconds(lambda: fp8.compile_model(model, target=target))


def depth(folder: Path, target: str = "llvm") -> None:
    exports = [apart(export_seconds, layers) for layers in (2, 32)]
    compiles = [apart(compile_seconds, layers, target, folder / str(layers)) for layers in (2, 32)]
    for by in exports[0]:
        for name, (few, many) in {"torch.export": exports, "compile_model": compiles}.items():
            print(f"{name}, by {by}: {few[by]:.1f} s for 2 layers, and {many[by]:.1f} for 32")
        ratio = (compiles[1][by] - compiles[0][by]) / (exports[1][by] - exports[0][by])
        print(f"the layers add {ratio:.2f} times as much")


def write_checkpoint(folder: Path, shape: str, is_fp8: bool) -> Path:
    llama(shape, 30).save_pretrained(folder / "wide")
    if is_fp8:
        fp8.torch.quantize_checkpoint(folder / "wide", folder / "fp8")
    return folder / ("fp8" if is_fp8 else "wide")


def compile_and_save(checkpoint: Path, saved: Path, target: str) -> None:
    import torch

    # So that the libraries' own memory is not counted.
    from transformers import LlamaForCausalLM  # noqa: F401

    fp8.compile_model(torch.nn.Linear(8, 8), None, target, example_inputs=torch.ones(2, 8), progress=False)
    model = measured("compile_model", lambda: fp8.compile_model(checkpoint, target=target))
    measured("save", lambda: model.save(saved))


def load(saved: Path, target: str) -> None:
    from tvm_fp8.model import saved as files

    (weights,) = saved.glob("*.safetensors")
    print(f"the saved weights have {weights.stat().st_size / 1e6:.0f} MB")
    measured("load_model", lambda: fp8.load_model(saved, target))
    measured("of which reading and checking the files", lambda: files.load(saved))


def memory(folder: Path, target: str = "llvm", shape: str = "smol", stored: str = "") -> None:
    os.environ["TVM_FP8_CACHE_DIR"] = str(folder / "kernels")
    checkpoint = apart(write_checkpoint, folder, shape, stored == "fp8")
    apart(compile_and_save, checkpoint, folder / "saved", target)
    apart(load, folder / "saved", target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"depth": depth, "memory": memory}[sys.argv[1]](Path(scratch), *sys.argv[2:])
