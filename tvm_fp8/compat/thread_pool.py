"""Sizes TVM's CPU thread pool. Left alone, it takes half the logical CPUs, hyperthreaded or not."""

import os
import threading

import psutil
import tvm_ffi

_SHARE_ALL_CORES = -3
_this_thread = threading.local()  # TVM keeps one pool for each calling thread


def cpu_threads() -> int:
    chosen = os.environ.get("TVM_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or ""
    if chosen.isdecimal():
        return max(1, int(chosen))
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)


def use_all_cores() -> None:
    configured_in = getattr(_this_thread, "process", None)
    if configured_in == os.getpid():
        return
    _this_thread.process = os.getpid()
    allowed = os.sched_getaffinity(0)
    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    if configured_in is None:
        configure(_SHARE_ALL_CORES, cpu_threads(), [str(cpu) for cpu in sorted(allowed)])
    else:
        # A fork copies the pool without its threads, and waiting for them would hang.
        configure(_SHARE_ALL_CORES, 1, [str(min(allowed))])
        os.sched_setaffinity(0, allowed)
