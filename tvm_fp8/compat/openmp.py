"""TVM's threads and torch's both spin when idle, so a kernel that follows a torch operator waits for a core.

That costs milliseconds a call. Once torch is loaded, eager kernels run on its OpenMP threads instead.
"""

import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import tvm
from tvm.runtime import Module

from .thread_pool import cpu_threads

_LAUNCH = "__TVMBackendParallelLaunch"  # each library calls through its own pointer of this name
_launchers: list[Module] = []  # libraries point into their code, so they are never freed
_FORKED_WITHOUT_EXEC = 0x40  # Linux's flag, which also tells of a fork that came before our import
_is_forked = bool(
    int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
)


@functools.cache
def _launcher() -> Callable[[int], int]:
    # An empty module names this host's data layout, without which the code cannot be loaded.
    header = tvm.get_global_func("codegen.LLVMModuleCreate")("llvm", "openmp").inspect_source("ll")
    with tempfile.NamedTemporaryFile(suffix=".ll") as file:
        Path(file.name).write_text(header + Path(__file__).with_suffix(".ll").read_text())
        _launchers.append(module := tvm.runtime.load_module(file.name))
    return module["launcher"]


def load_beside_torch(path: str) -> Module:
    library = tvm.runtime.load_module(path)
    if sys.modules.get("torch") and hasattr(ctypes.CDLL(None), "GOMP_parallel") and not _is_forked:
        symbols = ctypes.CDLL(path)
        if hasattr(symbols, _LAUNCH):  # or else it has no parallel loop
            ctypes.c_void_p.in_dll(symbols, _LAUNCH).value = _launcher()(cpu_threads())
    return library


def _work_alone() -> None:
    """OpenMP too would wait for threads that the fork did not copy."""
    global _is_forked
    _is_forked = True
    if _launchers:
        _launcher()(1)


os.register_at_fork(after_in_child=_work_alone)
