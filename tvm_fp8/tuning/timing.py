"""Checks and times one candidate, in a worker process, on this machine or on an RPC server."""

import functools
import math
import statistics
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import rpc
from tvm.runtime import Module

from ..compat.thread_pool import use_all_cores
from .graph_timer import graph_seconds
from .harness import ENTRY, FILL
from .operands import UNWRITTEN, Pools
from .tasks import Task

_TURNS = 5
_HOPELESS = {"cpu": 1.5, "cuda": 1.15}  # a candidate so much slower than the default gets only one turn
_TURN_SECONDS = {"cpu": 0.02, "cuda": 0.004}
_MOST_CALLS = 1024
_GRAPH_CALLS = 8  # or more, if it takes more to get through the sets of inputs


class WrongResult(Exception):
    pass


class Tracker(NamedTuple):
    host: str
    port: int
    key: str


class _Bench:
    """A task's operands and its default kernel, on one device."""

    def __init__(self, session: rpc.RPCSession, task: Task, default: str, graph_timer: str | None) -> None:
        self._session, self.kind = session, "cuda" if graph_timer else "cpu"
        self._device = session.device(self.kind)
        self._graph_timer = graph_timer and self.load(graph_timer)
        self._pools, self._task = Pools(task), task
        self._inputs = tvm.runtime.empty(
            (1 + self._pools.timed_sets, self._pools.set_bytes), "uint8", self._device
        )
        self._outputs = tvm.runtime.empty((self._pools.output_bytes,), "uint8", self._device)
        self._blank = tvm.runtime.tensor(np.full(self._pools.output_bytes, UNWRITTEN, np.uint8), self._device)
        self.default = self.load(default)
        samples = [tvm.runtime.tensor(each, self._device) for each in self._pools.samples()]
        self.default[FILL](*samples, self._inputs)
        self._expected = {sizes: self._written(self.default, sizes) for sizes in task.points}

    def load(self, path: str) -> Module:
        name = f"{uuid.uuid4().hex}.so"  # writing over a loaded library would crash
        self._session.upload(path, name)
        return self._session.load_module(name)

    def _arguments(self, sizes: Sequence[int], count: int, first: int = 1) -> tuple:
        return self._inputs, self._outputs, count, first, *self._pools.places(sizes)

    def _written(self, library: Module, sizes: Sequence[int]) -> np.ndarray:
        self._blank.copyto(self._outputs)
        library[ENTRY](*self._arguments(sizes, count=1, first=0))
        self._device.sync()
        return self._outputs.numpy()

    def check(self, library: Module) -> None:
        for sizes, expected in self._expected.items():
            if not self._pools.agree(self._written(library, sizes), expected):
                raise WrongResult(f"its output differs from the default's at {self._task.describe(sizes)}")

    def timer(self, library: Module, sizes: Sequence[int]) -> Callable[[], float]:
        if self._graph_timer:
            run = functools.partial(graph_seconds, self._graph_timer, library[ENTRY])
        else:
            run = functools.partial(_mean, library.time_evaluator(ENTRY, self._device, number=1))

        def seconds(count: int) -> float:
            return max(run(*self._arguments(sizes, count)), 1e-7) / count

        count = math.ceil(_TURN_SECONDS[self.kind] / seconds(1))
        if self._graph_timer:
            count = max(min(count, _GRAPH_CALLS), self._pools.timed_sets)
        return functools.partial(seconds, min(count, _MOST_CALLS))


def _mean(evaluate: Callable[..., Any], *args: Any) -> float:
    return float(evaluate(*args).mean)


class _Worker:
    """What a worker process keeps from one call to the next."""

    session: rpc.RPCSession | None = None
    bench: _Bench | None = None
    task: tuple[str, list[tuple[int, ...]]] | None = None


def connect(tracker: Tracker | None, timeout: float) -> None:
    """A server is taken for one trial, and ends the session itself if the kernel hangs."""
    if tracker:
        _Worker.session = rpc.connect_tracker(tracker.host, tracker.port).request(
            tracker.key, session_timeout=timeout
        )
    elif _Worker.session is None:
        use_all_cores()
        _Worker.session = rpc.LocalSession()


def race(task: Task, default: str, candidate: str | None, graph_timer: str | None) -> tuple[float, ...]:
    """At each point: the default's seconds, or else the candidate's time over that, taken in turns."""
    if _Worker.bench is None or _Worker.task != (default, task.points):
        _Worker.bench = None  # so that the two never take memory together
        _Worker.bench, _Worker.task = (
            _Bench(_Worker.session, task, default, graph_timer),
            (default, task.points),
        )
    bench = _Worker.bench
    if not isinstance(_Worker.session, rpc.LocalSession):
        _Worker.session = _Worker.bench = None  # the server is free once this call ends
    if candidate is None:
        timers = [bench.timer(bench.default, sizes) for sizes in task.points]
        return tuple(statistics.median(timer() for _ in range(_TURNS)) for timer in timers)
    library, found = bench.load(candidate), []
    bench.check(library)
    for sizes in task.points:
        ours, theirs = bench.timer(library, sizes), bench.timer(bench.default, sizes)
        ratios = [ours() / theirs()]
        while len(ratios) < _TURNS and min(ratios) < _HOPELESS[bench.kind]:
            ratios.append(ours() / theirs())
        found.append(float(statistics.median(ratios)))
    return tuple(found)
