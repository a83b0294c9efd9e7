"""A model's graph as an executable. Its kernels are built in parallel, and each is cached on its own."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import tvm_ffi
from tvm import ir, tirx
from tvm.runtime import Executable, Module
from tvm.target import Target

from ..lowering.pipeline import build
from ..runtime.cache import cached, describe_device, load_or_build
from ..schedules.core.records import Records
from ..schedules.core.selection import Choice
from .library import Library
from .lower import lower

_SYMBOL = re.compile(r"\btvm_fp8_kernel_\w+_[0-9a-f]{24}\b")


class _Apart(Library):
    """Its kernels are named after what they compute, and the virtual machine finds them by those names."""

    def __init__(self, target: Target, start: Callable[[str, Callable[[], tirx.PrimFunc]], None]) -> None:
        super().__init__(target, None)
        self._start = start

    def symbol(self, name: str, description: str) -> str:
        digest = hashlib.sha256(f"{describe_device(self.target)} {description}".encode())
        return f"tvm_fp8_kernel_{name}_{digest.hexdigest()[:24]}"

    def build(self) -> list[Module]:
        for symbol, generate in self.kernels.items():
            self._start(symbol, generate)
        return []


class Compilation:
    def __init__(
        self,
        graph: ir.IRModule,
        target: Target,
        records: Records,
        last_passes: Sequence[Callable[[ir.IRModule], ir.IRModule]] = (),
    ) -> None:
        """`last_passes` change the lowered module. They must follow from the target, for the cache's sake."""
        self._graph, self._target, self._records, self._last = graph, target, records, last_passes
        self._choices: list[Choice] | None = None

    def choices(self) -> list[Choice]:
        if self._choices is None:
            self._lowered(lambda *_: None)
        return list(self._choices or ())

    def check(self) -> None:
        """Compiles for a GPU that is elsewhere, and raises the CUDA compiler's error if it has one."""
        with _in_parallel() as submit:
            build(self._lowered(lambda _, generate: submit(build, generate(), self._target)), self._target)

    def load(self) -> Module:
        """Gives the library for a `relax.VirtualMachine`."""
        is_built = False

        def compile_graph() -> Executable:
            nonlocal is_built
            with _in_parallel() as submit:
                is_built = True
                return build(self._lowered(functools.partial(self._start, submit)), self._target)

        library = load_or_build(f"{ir.save_json(self._graph)}{self._records}", self._target, compile_graph)
        if not is_built and not all(map(self._link_cached, _SYMBOL.findall(library["stats"]()))):
            with _in_parallel() as submit:
                self._lowered(functools.partial(self._start, submit))
        return library

    def _lowered(self, start: Callable[[str, Callable[[], tirx.PrimFunc]], None]) -> ir.IRModule:
        with self._records.in_use():
            mod, self._choices = lower(self._graph, self._target, library=_Apart(self._target, start))
        return functools.reduce(lambda mod, change: change(mod), self._last, mod)

    def _start(self, submit: Callable[..., None], symbol: str, generate: Callable[[], tirx.PrimFunc]) -> None:
        """Generating a kernel is Python, which no thread would speed up."""
        if not self._link_cached(symbol):
            compile_kernel = functools.partial(build, generate(), self._target)
            submit(lambda: _link(symbol, load_or_build(symbol, self._target, compile_kernel)))

    def _link_cached(self, symbol: str) -> bool:
        if (library := cached(symbol, self._target)) is not None:
            _link(symbol, library)
        return library is not None


def _link(symbol: str, library: Module) -> None:
    tvm_ffi.register_global_func(symbol, library[symbol], override=True)


@contextmanager
def _in_parallel() -> Iterator[Callable[..., None]]:
    """Gives a function that starts a job. TVM's passes, LLVM and NVRTC all let other threads run."""
    pool, jobs = ThreadPoolExecutor(len(os.sched_getaffinity(0))), list[Future]()
    try:
        yield lambda *job: jobs.append(pool.submit(*job))
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
