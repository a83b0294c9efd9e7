"""`tvm-fp8 bench generate`: Llama-3-8B on a GPU, and SmolLM2-360M on a CPU, with seeded weights.

Each side has a process of its own, so that they compile at the same time. They are then timed in turns.
"""

import contextlib
import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..quantization.recipe import Recipe
from . import generation_sides as sides
from .networks import GENERATORS
from .torch_decoder import Case

OURS = "tvm_fp8"
RECIPES = {
    "cuda": {OURS: Recipe(attention=True), "FP8 head": Recipe(attention=True, head=True)},
    "cpu": {OURS: Recipe()},
}
CASES = {
    "cuda": [Case(1, 1, 1024), Case(32, 1, 2048), Case(1, 2048, 2048), Case(1, 16384, 16384)],
    "cpu": [Case(1, 1, 64)],
}
MANY_PROMPTS = 1000, 128, 128  # their number, their tokens, and the new tokens of each
_TORCH_PEERS = {"torch bf16": False, "torch FP8": True}


@dataclass(frozen=True)
class Race:
    device: str
    ours: Mapping[str, Executor]
    peers: Mapping[str, Executor]
    errors: Mapping[str, float]  # as multiples of FP8's own

    def run(self, case: Case) -> dict[str, Any]:
        repeats, config = 3 if case.new > 4096 else 5, GENERATORS[self.device].config
        times = {
            name: process.submit(sides.milliseconds, case, repeats).result()
            for name, process in {**self.ours, **(self.peers if self.device == "cpu" else {})}.items()
        }
        row: dict[str, Any] = {"case": case._asdict(), "milliseconds": times}
        if self.device == "cuda":
            for name, in_fp8 in _TORCH_PEERS.items():
                job = self.peers[name].submit(sides.torch_milliseconds, config, in_fp8, case, 2 * repeats - 1)
                times[name] = job.result()
            row["kernels"] = self.ours[OURS].submit(sides.kernels, case).result()
        return row | {"ratios": {name: times[name] / times[OURS] for name in self.peers}}

    def tokens_a_second(self) -> dict[str, float]:
        return {
            name: process.submit(sides.tokens_a_second, *MANY_PROMPTS).result()
            for name, process in self.ours.items()
        }


@contextlib.contextmanager
def race(device: str) -> Iterator[Race]:
    network, spawn = GENERATORS[device], multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:

        def process() -> Executor:
            return stack.enter_context(ProcessPoolExecutor(1, spawn))

        ours = {name: process() for name in RECIPES[device]}
        errors = {
            name: ours[name].submit(sides.prepare_ours, network, recipe, device)
            for name, recipe in RECIPES[device].items()
        }
        if device == "cuda":
            peers = dict.fromkeys(_TORCH_PEERS, shared := process())
            shared.submit(sides.compile_torch, network.config, CASES[device]).result()
        else:
            peers = {f"transformers {dtype}": process() for dtype in ("float32", "bfloat16")}
            for name, peer in peers.items():
                peer.submit(sides.prepare_transformers, network, name.split()[-1]).result()
        yield Race(device, ours, peers, {name: job.result() for name, job in errors.items()})
