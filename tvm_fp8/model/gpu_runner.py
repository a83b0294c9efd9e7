"""A model's calls on a GPU.

Inputs are copied into an arena, and outputs out of it, so that the launches between see the same addresses
in every call. The first call with some shapes runs launch by launch, the second captures a CUDA graph, and
later ones replay it. A call ends when the GPU has finished, which is what lets all graphs share the arena.
"""

import ctypes
import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from ..compat.current_gpu import restoring_current_gpu
from ..compat.vm_memory import FORGET_RESULT, providing
from ..compat.vm_pool import PoolLimit
from ..importers.signature import Shape, Signature, results_of
from ..relax.capture import REPLAYABLE
from ..runtime import cuda
from ..runtime.arena import Arena, size_in_bytes
from ..runtime.memory import allocating
from ..runtime.tensors import Tensor
from .conversions import conversion, kernel
from .staging import Staging, in_reach

MOST_SHAPES = 64
# An output of this many bytes goes straight into the caller's tensor, as a copy would show in the time.
LARGE_OUTPUT = 2**27
# A graph then holds that tensor's address. In a loop, torch's allocator takes turns among very few.
_MOST_ADDRESSES = 4
Lent = dict[str, Tensor]  # the caller's tensors, by the names of the blocks that they stand in for


class _Result(NamedTuple):
    address: int
    shape: Shape
    dtype: str
    size: int
    tensor: Any  # None if it lies in the caller's memory, which must not be kept


@dataclass
class _Run:
    """Calls that make the same launches on the same addresses."""

    results: list[_Result]
    graph: cuda.Graph | None = None


@dataclass
class _Plan:
    """What is known of the calls whose inputs have certain shapes, dtypes and devices."""

    staging: Staging
    large: dict[str, int] = field(default_factory=dict)  # the bytes of each block with a large output
    runs: OrderedDict[Hashable, _Run] = field(default_factory=OrderedDict)  # by those outputs' addresses


class GpuRunner:
    def __init__(
        self,
        library: tvm.runtime.Module,
        device: tvm.runtime.Device,
        signature: Signature,
        weights: Sequence[tvm.runtime.Tensor],
    ) -> None:
        self._replays = bool(library["has_function"](REPLAYABLE))
        self._machine = relax.VirtualMachine(library, device, "pooled")
        self._main = self._machine[REPLAYABLE if self._replays else "main"]
        self._main.release_gil = not self._replays
        self._device, self._signature, self._weights = device, signature, weights
        self._plans: OrderedDict[Hashable, _Plan] = OrderedDict()
        self._arena = Arena(device, before_moving=functools.partial(_forget, self._plans))
        self._pool, self._running = PoolLimit(), threading.Lock()
        # Whether an input was refused, and the graph's verdict, in page-locked memory that a graph can write.
        self._pinned = tvm.runtime.empty((2,), "int64", tvm_ffi.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0))
        self._status = (ctypes.c_int64 * 2).from_address(self._pinned.data_ptr())

    def outputs(self, inputs: Mapping[str, Tensor], like: Tensor, main_only: bool) -> list[Any]:
        """All outputs, or else the main one as float32, of the same kind as `like` and on its device."""
        given = {name: in_reach(tensor, self._arena) for name, tensor in inputs.items()}
        layout = like.device, *((name, each.dtype, each.shape, each.device) for name, each in given.items())
        with self._running, restoring_current_gpu(self._device):
            cuda.make_current(self._arena.where.number)
            plan = self._plans.get(layout) or _Plan(Staging(self._signature, given, self._arena))
            stream, self._status[:] = self._stream(given), [0, 0]
            try:
                plan.staging.upload(given, stream)
                results, lent = self._run(plan, like, stream)
                _keep_recent(self._plans, layout, plan, MOST_SHAPES)
                outputs = [
                    self._deliver(result, "float32" if main_only else result.dtype, like, lent, stream)
                    for result in results[: 1 if main_only else len(self._signature.outputs)]
                ]
            finally:
                cuda.wait_for(stream)
            refused, verdict = self._status
        if refused:
            self._signature.checked_inputs({name: tensor.numpy() for name, tensor in given.items()})
            raise RuntimeError("an input changed while the model was reading it")
        self._signature.enforce(verdict)
        return outputs

    def _stream(self, given: Mapping[str, Tensor]) -> int:
        """The caller's stream, on which the inputs are being written."""
        streams = [tensor.stream() for tensor in given.values() if tensor.device == self._arena.where]
        # All threads share TVM's pool, which is safe only while its users share a stream.
        stream = streams[0] if streams and self._replays else 0
        for other in set(streams) - {stream}:
            cuda.wait_for(other)
        return stream

    def _run(self, plan: _Plan, like: Tensor, stream: int) -> tuple[list[_Result], Lent]:
        lent = {name: like.new((size,), "uint8") for name, size in plan.large.items()}
        if run := plan.runs.get(_addresses(lent)):
            run.graph = run.graph or self._capture(plan, run, lent)
            run.graph.replay(stream)
        else:
            run = self._launch(plan, like, lent, stream)
        if self._replays:
            _keep_recent(plan.runs, _addresses(lent), run, _MOST_ADDRESSES)
        return run.results, lent

    def _launch(self, plan: _Plan, like: Tensor, lent: Lent, stream: int) -> _Run:
        """Grows the arena as needed, and finds out which outputs are large."""

        def provide(name: str, size: int, is_result: bool) -> tvm.runtime.Tensor:
            if not (is_result and size >= LARGE_OUTPUT and like.device == self._arena.where):
                return self._arena.block(name, size)
            if name not in lent:
                plan.large[name], lent[name] = size, like.new((size,), "uint8")
            return tvm.runtime.from_dlpack(lent[name].value)

        if not self._replays:
            self._pool.before_call(tuple(tuple(each.shape) for each in plan.staging.arguments))
        with tvm_ffi.use_raw_stream(self._device, stream), providing(provide):
            plan.staging.convert(stream)
            with allocating("the activations of this call", self._device):
                tensors = results_of(self._main(*plan.staging.arguments, *self._weights))
        self._let_go(lent)
        run = _Run([])
        for each in tensors:
            address, shape, dtype = each.data_ptr(), tuple(each.shape), str(each.dtype)
            kept = None if address in _addresses(lent) else each
            run.results.append(_Result(address, shape, dtype, size_in_bytes(shape, dtype), kept))
        self._report(plan, run, stream)
        return run

    def _capture(self, plan: _Plan, run: _Run, lent: Lent) -> cuda.Graph:
        blocks = self._arena.blocks | {name: tvm.runtime.from_dlpack(x.value) for name, x in lent.items()}

        def launch() -> None:
            stream = tvm_ffi.get_raw_stream(self._device)
            plan.staging.convert(stream)
            self._main(*plan.staging.arguments, *self._weights)
            self._report(plan, run, stream)

        with providing(lambda name, *_: blocks[name]):
            graph = cuda.Graph(self._device, launch)
        self._let_go(lent)
        return graph

    def _let_go(self, lent: Lent) -> None:
        if lent:
            self._machine[FORGET_RESULT]()

    def _report(self, plan: _Plan, run: _Run, stream: int) -> None:
        status = self._pinned.data_ptr()
        if plan.staging.refused is not None:
            cuda.copy(status, plan.staging.refused.data_ptr(), 4, stream)
        if self._signature.checks:
            cuda.copy(status + 8, run.results[-1].address, run.results[-1].size, stream)

    def _deliver(self, result: _Result, dtype: str, like: Tensor, lent: Lent, stream: int) -> Any:
        name = next((name for name, block in lent.items() if block.address() == result.address), None)
        if name and (dtype, lent[name].shape) == (result.dtype, (result.size,)):
            return lent.pop(name).as_typed(result.shape, dtype)  # a second output in it gets a copy
        output, address = like.new(result.shape, dtype), result.address
        count, is_here = math.prod(result.shape), like.device == self._arena.where
        if dtype != result.dtype and count:
            source = tvm.runtime.from_dlpack(lent[name].value) if name else result.tensor
            if is_here:
                converted = tvm.runtime.from_dlpack(output.view((count,), dtype))
            else:
                converted = self._arena.tensor("converted output", (count,), dtype)
            convert = kernel(conversion, result.dtype, dtype, self._arena.where)
            with tvm_ffi.use_raw_stream(self._device, stream):
                convert(source._create_view((count,), result.dtype), converted)
            address = converted.data_ptr()
        if address != output.address():
            cuda.copy(output.address(), address, size_in_bytes(result.shape, dtype), stream, not is_here)
        return output.value


def _addresses(lent: Lent) -> tuple[int, ...]:
    return tuple(tensor.address() for tensor in lent.values())


def _forget(plans: dict[Hashable, _Plan]) -> None:
    for plan in plans.values():
        plan.runs.clear()
    plans.clear()


def _keep_recent(kept: OrderedDict, key: Hashable, value: object, most: int) -> None:
    kept[key] = value
    kept.move_to_end(key)
    if len(kept) > most:
        kept.popitem(last=False)
