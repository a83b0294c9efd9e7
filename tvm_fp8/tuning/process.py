"""Python processes that run one call at a time, under a time limit, and start again after a failure.

TVM's own import torch, which doubles their start, and outlive a hang if their parent is killed.
"""

import concurrent.futures
import json
import queue
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from ..lowering.datatypes import register, registered_formats

_START = f"""
import json, sys
sys.path[:], sys.modules["torch"] = json.loads(sys.argv[1]), None
from {__name__} import serve
serve(int(sys.argv[2]))
"""

Job = TypeVar("Job")
Done = TypeVar("Done")


class Failure(Exception):
    """A call failed. `kind` is the name of its exception, or "timeout" or "crash"."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def serve(descriptor: int) -> None:
    parent = Connection(descriptor)
    for fmt in parent.recv():  # in the parent's order, so that custom dtypes get the same codes
        register(fmt)
    while True:
        timeout, function, args = parent.recv()
        signal.setitimer(signal.ITIMER_REAL, timeout)  # the signal ends the process, whatever it is doing
        reply: tuple[str | None, Any]
        try:
            reply = None, function(*args)
        except Exception as error:
            reply = type(error).__name__, (str(error).strip().splitlines() or [repr(error)])[-1][:300]
        signal.setitimer(signal.ITIMER_REAL, 0)
        parent.send(reply)


class Worker:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment
        self._process: subprocess.Popen | None = None
        self.is_closed = False

    def _start(self) -> subprocess.Popen:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _START, json.dumps(sys.path, default=str), str(theirs.fileno())]
            silent = subprocess.DEVNULL
            # In a session of its own, Ctrl-C does not reach it and pass for a crash.
            process = subprocess.Popen(
                command,
                stdout=silent,
                stderr=silent,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=self._environment,
            )
        self._pipe.send(registered_formats())
        return process

    def call(self, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        if self.is_closed:
            raise concurrent.futures.CancelledError
        process = self._process = self._process or self._start()
        try:
            self._pipe.send((timeout, function, args))
            kind, value = self._pipe.recv()
        except (EOFError, OSError):
            is_late = process.wait() == -signal.SIGALRM
            kind, value = ("timeout", f"it took over {timeout:g} s") if is_late else ("crash", "it crashed")
        if kind:
            self.stop()  # a fault on a GPU, or a stray write, spoils its whole process
            raise Failure(kind, value)
        return value

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()


class Pool:
    """Its processes start when they are first needed."""

    def __init__(self, size: int, environment: Mapping[str, str] | None = None) -> None:
        self._workers = [Worker(environment) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = concurrent.futures.ThreadPoolExecutor(size)

    def map(self, run: Callable[[Worker, Job], Done], jobs: Sequence[Job]) -> Iterator[Done]:
        """Gives the results as the jobs finish."""

        def on_idle_worker(job: Job) -> Done:
            worker = self._idle.get()
            try:
                return run(worker, job)
            finally:
                self._idle.put(worker)

        futures = [self._threads.submit(on_idle_worker, job) for job in jobs]
        return (future.result() for future in concurrent.futures.as_completed(futures))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.is_closed = True
            worker.stop()
