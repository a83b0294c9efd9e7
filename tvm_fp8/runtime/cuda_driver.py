"""The few things that TVM has no call for: CUDA graphs, and copies between addresses on a stream."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any

import tvm
import tvm_ffi

_NON_BLOCKING, _RELAXED = 1, 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        cause = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(cause))
        raise RuntimeError(f"the CUDA driver failed in {name}: {(cause.value or b'').decode()}")


def _create(name: str, *args: Any) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *args)
    return handle


@functools.cache
def _context(gpu: int) -> c_void_p:
    return _create("cuDevicePrimaryCtxRetain", gpu)


def make_current(gpu: int) -> None:
    """A thread must do so before it calls anything else here."""
    _call("cuCtxSetCurrent", _context(gpu))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Either address may be the host's or any GPU's."""
    if size:
        _call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))


def clear(address: int, size: int, stream: int) -> None:
    _call("cuMemsetD8Async", c_void_p(address), 0, c_size_t(size), c_void_p(stream))


def wait_for(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


class Graph:
    """What `launch` puts on TVM's current stream, captured and not yet run."""

    def __init__(self, device: tvm.runtime.Device, launch: Callable[[], None]) -> None:
        # Neither this stream nor this mode keeps other threads from launching or allocating meanwhile.
        stream, graph = _create("cuStreamCreate", _NON_BLOCKING), c_void_p()
        try:
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                with tvm_ffi.use_raw_stream(device, stream.value or 0):
                    launch()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            self._ready = _create("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
        finally:
            _driver().cuGraphDestroy(graph)
            _driver().cuStreamDestroy_v2(stream)
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._ready).atexit = False

    def replay(self, stream: int) -> None:
        _call("cuGraphLaunch", self._ready, c_void_p(stream))
