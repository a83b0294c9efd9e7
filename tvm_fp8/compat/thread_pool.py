"""Sizes TVM's CPU thread pool. Left alone, it takes half the logical CPUs, hyperthreaded or not."""

import os
import threading

import psutil
import tvm_ffi

_SHARE_ALL_CORES = -3
_this_thread = threading.local()  # TVM keeps one pool for each calling thread
_is_in_use = False


def cpu_threads() -> int:
    chosen = os.environ.get("TVM_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or ""
    if chosen.isdecimal():
        return max(1, int(chosen))
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)


def use_all_cores() -> None:
    global _is_in_use
    if not hasattr(_this_thread, "is_configured"):
        _this_thread.is_configured = _is_in_use = True
        _configure(cpu_threads(), os.sched_getaffinity(0))


def _configure(threads: int, cpus: set[int]) -> None:
    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    configure(_SHARE_ALL_CORES, threads, [str(cpu) for cpu in sorted(cpus)])


def _work_alone() -> None:
    """A fork copies the pool without its threads, and waiting for them would hang."""
    if _is_in_use:
        _this_thread.is_configured, allowed = True, os.sched_getaffinity(0)
        _configure(1, {min(allowed)})
        os.sched_setaffinity(0, allowed)


os.register_at_fork(after_in_child=_work_alone)
