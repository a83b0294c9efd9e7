"""`tvm-fp8 bench models`: whole models through the public call, beside torch, by the host's clock.

Each side has a process of its own, so that they compile at the same time. They are then timed in turns.
"""

import contextlib
import multiprocessing
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import model_sides as sides
from .networks import Network, Shape

_OURS, _TURNS = "tvm_fp8", 3
# As multiples of the emulation's error: over all the sampled rows, and in the worst one.
_MOST_ERROR, _MOST_ROW_ERROR = 1.3, 2.0


def check(name: str, samples: Mapping[str, np.ndarray]) -> float:
    """Gives a side's error as a multiple of the emulation's. Both are measured from eager torch."""
    own, allowed = (np.linalg.norm(samples[each] - samples["eager"], axis=-1) for each in (name, "emulation"))
    ratio = float(np.linalg.norm(own) / np.linalg.norm(allowed))
    if not (ratio <= _MOST_ERROR and own.max() <= _MOST_ROW_ERROR * allowed.max()):
        raise RuntimeError(f"{name} gives a wrong result: its error is {ratio:.2f} times that of FP8 itself")
    return ratio


@dataclass(frozen=True)
class Race:
    """A model at one shape, with each side ready to run."""

    shape: Shape
    device: str
    processes: Mapping[str, Executor]
    samples: Mapping[str, np.ndarray]

    def run(self) -> dict[str, Any]:
        errors = {name: check(name, self.samples) for name in self.processes}
        turns = [
            {
                name: process.submit(sides.seconds, name, self.shape, self.device).result()
                for name, process in self.processes.items()
            }
            for _ in range(_TURNS)
        ]
        times = {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in self.processes}
        best_peer = min(time for name, time in times.items() if name != _OURS)
        row = {"milliseconds": times, "ratio": best_peer / times[_OURS], "error": errors[_OURS]}
        if self.device == "cuda":
            row["kernels"] = self.processes[_OURS].submit(sides.kernels, _OURS, self.shape).result()
        return {"shape": self.shape, **row}


@contextlib.contextmanager
def races(network: Network, device: str) -> Iterator[list[Race]]:
    shapes, spawn = network.shapes[device], multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        ours, *peers = (stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(1 + len(shapes)))
        own_samples = ours.submit(sides.prepare_ours, network, shapes, device)
        jobs = [
            peer.submit(sides.prepare_peers, network, shape, device)
            for peer, shape in zip(peers, shapes, strict=True)
        ]
        yield [
            Race(
                shape,
                device,
                {_OURS: ours} | {name: peer for name in job.result() if name != "emulation"},
                job.result() | {_OURS: own_samples.result()[shape]},
            )
            for shape, peer, job in zip(shapes, peers, jobs, strict=True)
        ]
