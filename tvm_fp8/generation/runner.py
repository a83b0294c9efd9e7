"""Runs steps on a device. On a GPU they are queued, and a decoding step is one CUDA graph."""

import contextlib
import ctypes
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.runtime import Device, Module, Tensor

from ..compat.alignment import BUFFER_ALIGNMENT
from ..compat.current_gpu import restoring_current_gpu
from ..compat.thread_pool import use_all_cores
from ..compat.vm_memory import providing
from ..ops.sample import Sample
from ..relax.capture import REPLAYABLE
from ..runtime import cuda
from ..runtime.arena import Arena
from ..runtime.kernels import compiled
from .cache import Cache
from .scheduler import Limits, Step

Chosen = Callable[[], np.ndarray]  # waits for a step, and gives its rows of tokens and log-probabilities
_MOST_GRAPHS, _STREAM = 64, 0
_ALIGNMENT = BUFFER_ALIGNMENT // 4
_at_own_address = tvm_ffi.get_global_func("vm.builtin.ensure_zero_offset")  # kernels take no offset


def _as_array(tensor: Tensor) -> np.ndarray:
    """A NumPy view of memory that the host can reach."""
    return np.ctypeslib.as_array((ctypes.c_int32 * math.prod(tensor.shape)).from_address(tensor.data_ptr()))


def _starts(step: Step) -> list[int]:
    """All of a step's inputs lie in one block, so that one copy brings them."""
    sizes = (-(-each.size // _ALIGNMENT) * _ALIGNMENT for each in step.inputs)
    return list(itertools.accumulate(sizes, initial=0))


def _write(step: Step, block: Tensor) -> None:
    words = _as_array(block)
    for each, start in zip(step.inputs, _starts(step), strict=False):
        words[start : start + each.size] = each.ravel()


class Runner:
    limits = Limits(sequences=64, tokens=512, keys=2**17, pads=False)
    looks_ahead = False  # whether a step is launched before the one ahead of it has ended

    def __init__(
        self, library: Module, device: Device, weights: Sequence[Tensor], cache: Cache, vocabulary: int
    ) -> None:
        self._device, self._weights, self._cache, self._vocabulary = device, weights, cache, vocabulary
        self._graphs = OrderedDict[tuple, cuda.Graph | Callable[[], None]]()  # by the shapes of a step
        self._arena = Arena(device, before_moving=self._graphs.clear)
        self._machine = relax.VirtualMachine(library, device, "naive")
        self._main = self._machine[REPLAYABLE if device.type == "cuda" else "main"]
        self._sample = compiled(Sample(vocabulary), self._arena.where)
        self._chosen = tvm.runtime.tensor(np.zeros((self.limits.sequences, 2), np.int32), device)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Surrounds every other call."""
        use_all_cores()
        yield

    def grow_cache(self, wanted: int) -> int:
        if (pages := self._cache.size_for(wanted)) > self._cache.pages:
            self._graphs.clear()
            self._cache.grow(pages)
        return self._cache.pages

    def _launcher(self, step: Step, block: Tensor) -> Callable[[], None]:
        """Its later calls make no view, since a capture must keep the GIL. They need an arena that stays."""
        *inputs, settings = (
            _at_own_address(block._create_view(each.shape, "int32", 4 * start))
            for each, start in zip(step.inputs, _starts(step), strict=False)
        )
        rows, logits = settings.shape[0], None
        chosen = self._chosen._create_view((rows, 2))

        def launch() -> None:
            nonlocal logits
            (result,) = self._main(*inputs, self._chosen, *self._cache.pools, *self._weights)
            logits = result._create_view((rows, self._vocabulary)) if logits is None else logits
            self._sample(logits, settings, chosen)

        return launch

    def launch(self, step: Step) -> Chosen:
        block = self._arena.tensor("inputs", _starts(step)[-1:], "int32")
        _write(step, block)
        self._launcher(step, block)()
        return self._chosen.numpy().copy

    def settle(self) -> None:
        """Waits for all that was launched."""


class GpuRunner(Runner):
    limits = Limits(sequences=256, tokens=8192, keys=2**17, pads=True)
    looks_ahead = True

    def __init__(
        self, library: Module, device: Device, weights: Sequence[Tensor], cache: Cache, vocabulary: int
    ) -> None:
        super().__init__(library, device, weights, cache, vocabulary)
        self._main.release_gil = self._sample.release_gil = False  # type: ignore[attr-defined]
        self._pinned = Arena(tvm_ffi.device(tvm_ffi.DLDeviceType.kDLCUDAHost, 0), before_moving=lambda: None)
        with self.on_device():
            self._turns = itertools.cycle(enumerate([cuda.Event(), cuda.Event()]))

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with restoring_current_gpu(self._device), tvm_ffi.use_raw_stream(self._device, _STREAM):
            cuda.make_current(self._arena.where.number)
            yield

    def launch(self, step: Step) -> Chosen:
        """Two steps may be under way, each with page-locked memory of its own."""
        (turn, done), words = next(self._turns), _starts(step)[-1:]
        staged = self._pinned.tensor(f"inputs {turn}", words, "int32")
        result = self._pinned.tensor(f"chosen {turn}", self._chosen.shape, "int32")
        block = self._arena.tensor("inputs", words, "int32")
        _write(step, staged)
        cuda.copy(block.data_ptr(), staged.data_ptr(), 4 * words[0], _STREAM)
        with providing(lambda name, size, _: self._arena.block(name, size)):
            if step.is_decoding:
                self._decode(step, block)
            else:
                self._launcher(step, block)()
        cuda.copy(result.data_ptr(), self._chosen.data_ptr(), 8 * len(step.inputs[-1]), _STREAM)
        done.record(_STREAM)

        def chosen() -> np.ndarray:
            done.wait()
            return _as_array(result).reshape(-1, 2).copy()

        return chosen

    def _decode(self, step: Step, block: Tensor) -> None:
        """A shape first runs launch by launch, which lets the arena grow."""
        shapes = tuple(each.shape for each in step.inputs)
        if (known := self._graphs.pop(shapes, None)) is None:
            (known := self._launcher(step, block))()
        else:
            known = known if isinstance(known, cuda.Graph) else cuda.Graph(self._device, known)
            known.replay(_STREAM)
        self._graphs[shapes] = known
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)

    def settle(self) -> None:
        cuda.wait_for(_STREAM)
