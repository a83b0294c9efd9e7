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
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ..compat.current_gpu import restoring_current_gpu
from ..compat.vm_memory import FORGET_RESULT, provider
from ..compat.vm_pool import PoolLimit
from ..importers.signature import Input, Shape, Signature, results_of
from ..runtime import cuda_driver
from ..runtime.tensors import Device, Tensor, wrap
from .arena import Arena, size_in_bytes
from .capture import REPLAYABLE
from .conversions import FLOATS, INTEGERS, checked_conversion, conversion, kernel

MOST_SHAPES = 64
# An output of this many bytes is written straight into the caller's tensor, as a copy would show in the time.
LARGE_OUTPUT = 2**27
# A graph then holds that tensor's address. In a loop, torch's allocator takes turns among very few.
_MOST_ADDRESSES = 4


class _Result(NamedTuple):
    address: int
    shape: Shape
    dtype: str
    size: int
    tensor: tvm.runtime.Tensor | None  # None if it lies in the caller's memory, which must not be kept


@dataclass
class _Launches:
    results: list[_Result] = field(default_factory=list)
    graph: cuda_driver.Graph | None = None


@dataclass
class _Plan:
    """What is known of the calls whose inputs have certain shapes and dtypes."""

    arrivals: list[tvm.runtime.Tensor] = field(default_factory=list)  # where each input is copied to
    arguments: list[tvm.runtime.Tensor] = field(default_factory=list)
    conversions: list[Callable[[], None]] = field(default_factory=list)  # from the former to the latter
    large: dict[str, int] = field(default_factory=dict)  # the bytes of each block with a large output
    launches: OrderedDict[Hashable, _Launches] = field(default_factory=OrderedDict)  # by their addresses


class GpuRunner:
    def __init__(
        self,
        library: tvm.runtime.Module,
        device: tvm.runtime.Device,
        signature: Signature,
        weights: Sequence[tvm.runtime.Tensor],
    ) -> None:
        self.replays = bool(library["has_function"](REPLAYABLE))
        self._machine = relax.VirtualMachine(library, device, "pooled")
        self._main = self._machine[REPLAYABLE if self.replays else "main"]
        self._device, self._here = device, Device("cuda", device.index)
        self._signature, self._weights = signature, weights
        self._plans: OrderedDict[Hashable, _Plan] = OrderedDict()
        self._arena, self._pool, self._running = (
            Arena(device, functools.partial(_forget, self._plans)),
            PoolLimit(),
            threading.Lock(),
        )
        self._refused = tvm.runtime.empty((1,), "int32", device)
        # Copies of that flag and of the graph's verdict, in page-locked memory that a graph can write to.
        self._pinned = tvm.runtime.empty((2,), "int64", tvm_ffi.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0))
        self._status = (ctypes.c_int64 * 2).from_address(self._pinned.data_ptr())

    def outputs(self, inputs: Mapping[str, Tensor], like: Tensor, main_only: bool) -> list[Any]:
        """Of the same kind as `like`, and on its device: all of them, or else the main one as float32."""
        given = {name: self._in_reach(tensor) for name, tensor in inputs.items()}
        with self._running, restoring_current_gpu(self._device):
            cuda_driver.make_current(self._here.number)
            layout = tuple((name, each.dtype, each.shape, each.device) for name, each in given.items())
            plan = self._plans.get(layout) or self._plan(given)
            stream, sources = self._sources(given, plan)
            self._status[:] = 0, 0
            try:
                for source, arrival in zip(sources, plan.arrivals, strict=True):
                    size = size_in_bytes(source.shape, source.dtype)
                    cuda_driver.copy(arrival.data_ptr(), source.address(), size, stream)
                results, lent = self._run(plan, like, stream)
                _keep_recent(self._plans, layout, plan, MOST_SHAPES)
                outputs = [
                    self._deliver(result, "float32" if main_only else result.dtype, like, lent, stream)
                    for result in results[: 1 if main_only else None]
                ]
            finally:
                cuda_driver.wait_for(stream)
            refused, verdict = self._status
            if refused:
                self._signature.checked_inputs({name: tensor.numpy() for name, tensor in given.items()})
                raise RuntimeError("an input changed while the model was reading it")
        self._signature.enforce(verdict)
        return outputs

    def _in_reach(self, tensor: Tensor) -> Tensor:
        """A tensor on this GPU with a dtype that its kernels convert, or else one on the host."""
        if tensor.device == self._here and (tensor.dtype in INTEGERS or tensor.dtype in FLOATS):
            return tensor
        return wrap(tensor.numpy(), tensor.name)

    def _plan(self, given: Mapping[str, Tensor]) -> _Plan:
        layouts = {name: (np.dtype(tensor.dtype), tensor.shape) for name, tensor in given.items()}
        plan, shapes = _Plan(), self._signature.checked_shapes(layouts)
        for spec, shape in zip(self._signature.inputs, shapes, strict=True):
            argument = arrival = self._arena.tensor(f"input {spec.name}", shape, spec.dtype)
            tensor = given.get(spec.name)
            is_here = tensor is not None and tensor.device == self._here and math.prod(shape) > 0
            if tensor and is_here and (tensor.dtype != spec.dtype or spec.rows is not None):
                arrival = self._arena.tensor(f"unconverted {spec.name}", shape, tensor.dtype)
                plan.conversions.append(self._conversion(spec, _flat(arrival), _flat(argument)))
            plan.arrivals.append(arrival)
            plan.arguments.append(argument)
        return plan

    def _conversion(self, spec: Input, x: tvm.runtime.Tensor, y: tvm.runtime.Tensor) -> Callable[[], None]:
        dtypes = str(x.dtype), spec.dtype
        if "float" in spec.dtype:
            return functools.partial(kernel(conversion, *dtypes, self._here.number), x, y)
        function = kernel(checked_conversion, *dtypes, self._here.number)
        return functools.partial(function, x, y, self._refused, *spec.integer_range())

    def _sources(self, given: Mapping[str, Tensor], plan: _Plan) -> tuple[int, list[Tensor]]:
        """The stream to work on, which is the caller's, and a dense tensor for each input."""
        streams, sources = [], []
        for spec, argument in zip(self._signature.inputs, plan.arguments, strict=True):
            tensor = given.get(spec.name)
            if tensor is None:
                tensor = wrap(np.full(argument.shape, spec.default, spec.dtype), spec.name)
            elif tensor.device != self._here:
                tensor = wrap(spec.converted(tensor.value), spec.name)
            else:
                streams.append(tensor.stream())
                if not tensor.is_dense_at(1):
                    tensor = wrap(tensor.view(tensor.shape, tensor.dtype), spec.name)
            sources.append(tensor)
        # All threads share TVM's pool, which is safe only while its users share a stream.
        stream = streams[0] if streams and self.replays else 0
        for other in set(streams) - {stream}:
            cuda_driver.wait_for(other)
        return stream, sources

    def _run(self, plan: _Plan, like: Tensor, stream: int) -> tuple[list[_Result], dict[int, Tensor]]:
        """Also gives, by address, the tensors of the caller's kind that large outputs are written to."""
        lends = like.device == self._here
        lent = {name: like.new((size,), "uint8") for name, size in plan.large.items()} if lends else {}

        def provide(name: str, size: int, is_result: bool) -> tvm.runtime.Tensor:
            if not (lends and is_result and size >= LARGE_OUTPUT):
                return self._arena.block(name, size)
            if name not in lent:
                plan.large[name], lent[name] = size, like.new((size,), "uint8")
            return tvm.runtime.from_dlpack(lent[name].value)

        def launch() -> None:
            token = provider.set(provide)
            try:
                launches.results = self._launch(plan, lent)
            finally:
                provider.reset(token)

        launches = plan.launches.get(_addresses(lends, lent)) or _Launches()
        if launches.results and not launches.graph:
            launches.graph = cuda_driver.Graph(self._device, launch)
        if launches.graph:
            launches.graph.replay(stream)
        else:
            with tvm_ffi.use_raw_stream(self._device, stream):
                launch()
        if self.replays:
            _keep_recent(plan.launches, _addresses(lends, lent), launches, _MOST_ADDRESSES)
        return launches.results, {tensor.address(): tensor for tensor in lent.values()}

    def _launch(self, plan: _Plan, lent: Mapping[str, Tensor]) -> list[_Result]:
        """Puts the whole of a call on TVM's current stream."""
        stream, status = tvm_ffi.get_raw_stream(self._device), self._pinned.data_ptr()
        if plan.conversions:
            cuda_driver.clear(self._refused.data_ptr(), 4, stream)
        for convert in plan.conversions:
            convert()
        if not self.replays:
            self._pool.before_call(tuple(tuple(each.shape) for each in plan.arguments))
        tensors = results_of(self._main(*plan.arguments, *self._weights))
        if plan.conversions:
            cuda_driver.copy(status, self._refused.data_ptr(), 4, stream)
        if self._signature.checks:
            verdict = tensors.pop()
            cuda_driver.copy(status + 8, verdict.data_ptr(), size_in_bytes((), str(verdict.dtype)), stream)
        if lent:
            self._machine[FORGET_RESULT]()
        callers = {tensor.address() for tensor in lent.values()}
        results = []
        for each in tensors:
            address, shape, dtype = each.data_ptr(), tuple(each.shape), str(each.dtype)
            kept = None if address in callers else each
            results.append(_Result(address, shape, dtype, size_in_bytes(shape, dtype), kept))
        return results

    def _deliver(
        self, result: _Result, dtype: str, like: Tensor, lent: dict[int, Tensor], stream: int
    ) -> Any:
        block = lent.get(result.address)
        if block and (dtype, block.shape) == (result.dtype, (result.size,)):
            del lent[result.address]  # another output may be the same tensor, and gets a copy
            return block.as_typed(result.shape, dtype)
        output, address = like.new(result.shape, dtype), result.address
        if dtype != result.dtype and result.size:
            count = math.prod(result.shape)
            source = result.tensor if block is None else tvm.runtime.from_dlpack(block.value)
            if like.device == self._here:
                converted = tvm.runtime.from_dlpack(output.view((count,), dtype))
            else:
                converted = self._arena.tensor("converted output", (count,), dtype)
            with tvm_ffi.use_raw_stream(self._device, stream):
                convert = kernel(conversion, result.dtype, dtype, self._here.number)
                convert(source._create_view((count,), result.dtype), converted)
            address = converted.data_ptr()
        if address != output.address():
            cuda_driver.copy(output.address(), address, size_in_bytes(result.shape, dtype), stream)
        return output.value


def _flat(tensor: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
    return tensor._create_view((math.prod(tensor.shape),))


def _addresses(lends: bool, lent: Mapping[str, Tensor]) -> Hashable:
    return lends, *(tensor.address() for tensor in lent.values())


def _forget(plans: dict[Hashable, _Plan]) -> None:
    for plan in plans.values():
        plan.launches.clear()
    plans.clear()


def _keep_recent(kept: OrderedDict, key: Hashable, value: object, most: int) -> None:
    kept[key] = value
    kept.move_to_end(key)
    if len(kept) > most:
        kept.popitem(last=False)
