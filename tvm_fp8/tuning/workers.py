"""Builds and times in other processes, so that a candidate that hangs or crashes costs one trial."""

import contextlib
import re
import socket
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm import rpc
from tvm.target import Target

from ..compat.thread_pool import cpu_threads
from ..lowering.targets import environment_for, is_cuda
from ..schedules.core.operator import Operator
from ..schedules.core.trials import DEFAULT
from . import harness, timing
from .graph_timer import build_graph_timer
from .process import Failure, Pool, Worker
from .tasks import Task
from .timing import Tracker, WrongResult

_BUILD_SECONDS = 300


class Outcome(NamedTuple):
    config: str
    values: tuple[float, ...]  # as `timing.race` gives them, or none
    error: str = ""


def parse_tracker(text: str | None) -> Tracker | None:
    if text is None:
        return None
    parts = re.fullmatch(r"(\S+):(\d{1,5})/(\S+)", str(text))
    if parts is None or int(parts[2]) > 65535:
        raise ValueError(f"a tracker is given as HOST:PORT/KEY, such as 127.0.0.1:9190/h100, not {text!r}")
    return Tracker(parts[1], int(parts[2]), parts[3])


def count_servers(tracker: Tracker) -> int:
    name = f"the RPC tracker at {tracker.host}:{tracker.port}"
    try:
        socket.create_connection(tracker[:2], timeout=10).close()  # TVM would keep trying for a minute
        servers = rpc.connect_tracker(tracker.host, tracker.port).summary()["server_info"]
    except OSError as error:
        raise ConnectionError(f"{name} does not answer: {error}") from error
    keys = [server["key"].removeprefix("server:") for server in servers]
    if tracker.key not in keys:
        others = f"; it has {', '.join(sorted(set(keys)))}" if keys else ""
        raise ConnectionError(f"{name} has no server with the key {tracker.key!r}{others}")
    return keys.count(tracker.key)


class Workers(contextlib.ExitStack):
    def __init__(self, target: Target, tracker: Tracker | None, timeout: float) -> None:
        super().__init__()
        self._target, self._tracker, self._timeout = target, tracker, timeout
        self._builders = Pool(cpu_threads())
        self._runners = Pool(count_servers(tracker)) if tracker else Pool(1, environment_for(target))
        self._folder = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._graph_timer = build_graph_timer(Path(self._folder)) if is_cuda(target) else None
        self._paths: dict[tuple[Operator, str], str] = {}  # an operator's tasks share its libraries
        self.callback(self._builders.close)
        self.callback(self._runners.close)

    def build(self, task: Task, configs: Sequence[str]) -> list[Outcome]:
        """Builds the configs, and gives the outcomes of those that failed."""

        def job(worker: Worker, config: str) -> Outcome:
            path = str(Path(self._folder, f"{uuid.uuid4().hex}.so"))
            try:
                worker.call(_BUILD_SECONDS, harness.build_library, task.op, config, str(self._target), path)
            except Failure as error:
                return Outcome(config, (), f"building failed: {error}")
            self._paths[task.op, config] = path
            return Outcome(config, ())

        new = [config for config in dict.fromkeys(configs) if (task.op, config) not in self._paths]
        return [outcome for outcome in self._builders.map(job, new) if outcome.error]

    def race(self, task: Task, configs: Sequence[str]) -> Iterator[Outcome]:
        default = self._paths[task.op, DEFAULT]

        def job(worker: Worker, config: str, is_retry: bool = False) -> Outcome:
            self._connect(worker)
            own = None if config == DEFAULT else self._paths[task.op, config]
            try:
                values = worker.call(self._timeout, timing.race, task, default, own, self._graph_timer)
                return Outcome(config, values)
            except Failure as error:
                is_late = "timeout" in f"{error.kind} {error}".lower()  # by our clock or the server's
                if self._tracker and not (is_retry or is_late or error.kind == WrongResult.__name__):
                    return job(worker, config, is_retry=True)  # the server may have died
                return Outcome(config, (), str(error))

        return self._runners.map(job, configs)

    def _connect(self, worker: Worker) -> None:
        if self._tracker:
            count_servers(self._tracker)
        try:
            worker.call(60 + 10 * self._timeout, timing.connect, self._tracker, self._timeout)
        except Failure as error:
            raise ConnectionError(f"no device could be had ({error}): run again to resume") from error
