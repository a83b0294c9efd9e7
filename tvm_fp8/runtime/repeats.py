"""A fast path for a call on torch tensors that repeats an earlier one, and so has passed its checks.

A key holds what picks the kernel and the outputs. The kernel itself refuses any other shape, dtype or
device, and then the call takes the usual path, whose checks name the cause.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ..compat.thread_pool import use_all_cores
from ..schedules.core.operator import Operator
from ..schedules.core.records import Folder
from .kernels import compiled
from .quantized import QuantizedTensor
from .tensors import GPU_ALIGNMENT, Tensor

MOST_KEPT = 4096
# These come from a value that is no dense torch tensor, an option with no hash, or the kernel's checks.
UNUSUAL = AttributeError, BufferError, RuntimeError, TypeError, ValueError

known: dict[Hashable, "Repeat"] = {}


def maker(like: Any) -> Callable[[], Any]:
    """Inductor's own allocator, for the current GPU, takes half the time of torch.empty."""
    torch = sys.modules["torch"]
    direct = like.is_cuda and getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct:
        return functools.partial(direct, tuple(like.shape), like.stride(), like.dtype)
    return functools.partial(torch.empty, *like.shape, dtype=like.dtype, device=like.device)


class Repeat:
    """`tensors` are the inputs, in the kernel's order, and then the outputs."""

    def __init__(
        self, op: Operator, sizes: Sequence[int], tensors: Mapping[str, Tensor], inputs: int, records: Folder
    ) -> None:
        torch, first = sys.modules["torch"], next(iter(tensors.values()))
        self.op: Any = op
        self._kernel = compiled(op, first.device, records)
        self._device, self._is_cpu = first.device.number, first.device.kind == "cpu"
        has_several = not self._is_cpu and torch.cuda.device_count() > 1
        self._current_device = torch.cuda.current_device if has_several else None
        self._makers = [maker(each.value) for each in list(tensors.values())[inputs:]]
        self._views = [
            (index, getattr(torch, view) if isinstance(view, str) else view)
            for index, (name, (shape, dtype)) in enumerate(op.operands(*sizes).items())
            for view, own in ((shape, tensors[name].shape), (dtype, tensors[name].dtype))
            if view != own
        ]

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        """Gives no outputs if it cannot run.

        It uses plain loops, since comprehensions cost measurable time.
        """
        for value in inputs:
            if value.data_ptr() % GPU_ALIGNMENT or not value.is_contiguous():
                return ()
        if self._is_cpu:
            use_all_cores()
        elif self._current_device and self._current_device() != self._device:
            return ()
        outputs = []
        for make in self._makers:
            outputs.append(make())
        arguments = inputs + outputs
        for index, view in self._views:
            arguments[index] = arguments[index].view(view)
        self._kernel(*arguments)
        return outputs


def describe(operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The start of a key, and the tensors in order, of operands that are plain, quantized or None."""
    key: list[Any] = []
    values: list[Any] = []
    for each in operands:
        if each is None:
            key.append(None)
        elif isinstance(each, QuantizedTensor):
            key.append((each._data.shape, each._data.device, each._encoding.key))
            values += each._parts
        else:
            key.append((each.shape, each.device, each.dtype))
            values.append(each)
    return tuple(key), values


def remember(
    key: Hashable,
    op: Operator,
    sizes: Sequence[int],
    tensors: Mapping[str, Tensor],
    inputs: int,
    records: Folder = None,
) -> None:
    torch = sys.modules.get("torch")
    values = [tensor.value for tensor in tensors.values()][:inputs]
    if key and torch and all(isinstance(value, torch.Tensor) and value.numel() for value in values):
        if len(known) >= MOST_KEPT:
            known.clear()
        known[key] = Repeat(op, sizes, tensors, inputs, records)
