"""The few things that TVM has no call for: CUDA graphs, events, and copies between addresses on a stream."""

import contextlib
import ctypes
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any

import tvm
import tvm_ffi

_RUNTIME = "libcudart.so.13"  # which TVM has loaded
_NON_BLOCKING, _RELAXED, _ANY_DIRECTION, _NO_TIMING = 1, 2, 4, 2
_LONGEST_CAPTURE, _SETTLING_MICROSECONDS = 0.1, 200
_CAPTURE_INVALIDATED, _MOST_CAPTURES = 901, 3
_capturing = threading.Lock()


class _SpoiledCaptureError(RuntimeError):
    """Another thread synchronized the device after all, as can happen on a host that is overloaded."""


@functools.cache
def _function(name: str, keeps_gil: bool = False) -> Any:
    return getattr((ctypes.PyDLL if keeps_gil else ctypes.CDLL)(_RUNTIME), name)


def forget_error() -> None:
    """CUDA keeps its last error, which torch would report as its own."""
    _function("cudaGetLastError")()


def _call(name: str, *args: Any, keeps_gil: bool = False) -> None:
    if status := _function(name, keeps_gil)(*args):
        forget_error()
        describe = _function("cudaGetErrorString")
        describe.restype = ctypes.c_char_p
        kind = _SpoiledCaptureError if status == _CAPTURE_INVALIDATED else RuntimeError
        raise kind(f"CUDA failed in {name}: {describe(status).decode()}")


def make_current(gpu: int) -> None:
    """A thread must do so before it calls anything else here."""
    _call("cudaSetDevice", gpu, keeps_gil=True)


def copy(target: int, source: int, size: int, stream: int, on_host: bool = False) -> None:
    """An address is any GPU's or page-locked. With `on_host` it may be pageable, and this may wait."""
    if size:
        arguments = c_void_p(target), c_void_p(source), c_size_t(size), _ANY_DIRECTION, c_void_p(stream)
        _call("cudaMemcpyAsync", *arguments, keeps_gil=not on_host)


def clear(address: int, size: int, stream: int) -> None:
    _call("cudaMemsetAsync", c_void_p(address), 0, c_size_t(size), c_void_p(stream), keeps_gil=True)


def wait_for(stream: int) -> None:
    _call("cudaStreamSynchronize", c_void_p(stream))


class Event:
    def __init__(self) -> None:
        self._handle = c_void_p()
        _call("cudaEventCreateWithFlags", byref(self._handle), _NO_TIMING)
        weakref.finalize(self, _function("cudaEventDestroy", True), self._handle).atexit = False

    def record(self, stream: int) -> None:
        _call("cudaEventRecord", self._handle, c_void_p(stream), keeps_gil=True)

    def wait(self) -> None:
        _call("cudaEventSynchronize", self._handle)


@contextlib.contextmanager
def _other_threads_paused() -> Iterator[None]:
    """Keeps the GIL, as long as the body does not give it up.

    CUDA refuses to synchronize a device while any stream on it is being captured. Another thread's
    `torch.cuda.synchronize()` would raise an error, and spoil the capture too.
    """
    with _capturing:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(max(interval, _LONGEST_CAPTURE))
        try:
            time.sleep(_SETTLING_MICROSECONDS / 1e6)  # threads that are waiting take up the new interval
            ctypes.PyDLL(None).usleep(_SETTLING_MICROSECONDS)  # one on its way into CUDA gets there
            yield
        finally:
            sys.setswitchinterval(interval)


class Graph:
    """What `launch` puts on TVM's current stream, captured and not yet run. It must not give up the GIL."""

    def __init__(self, device: tvm.runtime.Device, launch: Callable[[], object]) -> None:
        for _ in range(_MOST_CAPTURES - 1):
            with contextlib.suppress(_SpoiledCaptureError):
                self._capture(device, launch)
                return
        self._capture(device, launch)

    def _capture(self, device: tvm.runtime.Device, launch: Callable[[], object]) -> None:
        stream, graph, self._ready = c_void_p(), c_void_p(), c_void_p()
        with contextlib.ExitStack() as cleanup:
            _call("cudaStreamCreateWithFlags", byref(stream), _NON_BLOCKING)
            cleanup.callback(_call, "cudaStreamDestroy", stream)
            with tvm_ffi.use_raw_stream(device, stream.value or 0), _other_threads_paused():
                _call("cudaStreamBeginCapture", stream, _RELAXED, keeps_gil=True)
                try:
                    launch()
                finally:
                    _call("cudaStreamEndCapture", stream, byref(graph), keeps_gil=True)
                    cleanup.callback(_call, "cudaGraphDestroy", graph)
            _call("cudaGraphInstantiate", byref(self._ready), graph, c_ulonglong(0))
        weakref.finalize(self, _function("cudaGraphExecDestroy", True), self._ready).atexit = False

    def replay(self, stream: int) -> None:
        _call("cudaGraphLaunch", self._ready, c_void_p(stream))
