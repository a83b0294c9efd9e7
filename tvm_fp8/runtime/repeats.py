"""A short way for a call on torch tensors that repeats an earlier one, and so has passed its checks."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..ops import Operator
from ..schedules.records import Folder
from .kernels import compiled
from .tensors import GPU_ALIGNMENT, Tensor
from .threads import use_all_cores

_MOST_KEPT = 4096

known: dict[Hashable, "Repeat"] = {}


def find(values: Sequence[Any], options: list[Any]) -> tuple[Hashable, "Repeat | None"]:
    """A key of all that the checks depend on, and its short way if the call has been made before.

    The key is None if a value is not a torch tensor that a kernel can take as it is.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return None, None
    tensor_type = torch.Tensor
    try:
        for value in values:
            if not (isinstance(value, tensor_type) and value.is_contiguous()):
                return None, None
            if value.data_ptr() % GPU_ALIGNMENT:
                return None, None
            options += value.shape, value.dtype, value.device
        if value.is_cuda and value.get_device() != torch.cuda.current_device():
            return None, None
        key = tuple(options)
        return key, known.get(key)
    except (RuntimeError, TypeError):  # a sparse or nested tensor, or a bad option: the checks name it
        return None, None


class Repeat:
    """`tensors` are the inputs, in the kernel's order, and then the outputs."""

    def __init__(
        self, op: Operator, m: int, tensors: Mapping[str, Tensor], inputs: int, records: Folder
    ) -> None:
        self._torch, first = sys.modules["torch"], tensors["x"]
        self._kernel, self._device = compiled(op, first.device, records), first.value.device
        self._is_cpu = first.device.kind == "cpu"
        self._outputs = [(each.shape, each.value.dtype) for each in list(tensors.values())[inputs:]]
        self._views = [
            (index, view)
            for index, (name, (shape, dtype)) in enumerate(op.operands(m).items())
            for view, own in ((shape, tensors[name].shape), (dtype, tensors[name].dtype))
            if view != own
        ]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Uses up the list of inputs. Plain loops, as each comprehension costs a share of the call."""
        for index, value in enumerate(arguments):
            if value.requires_grad:
                arguments[index] = value.detach()
        outputs = []
        for shape, dtype in self._outputs:
            outputs.append(self._torch.empty(*shape, dtype=dtype, device=self._device))
        arguments += outputs
        for index, view in self._views:
            arguments[index] = arguments[index].view(
                getattr(self._torch, view) if isinstance(view, str) else view
            )
        if self._is_cpu:
            use_all_cores()
        self._kernel(*arguments)
        return outputs


def remember(
    key: Hashable, op: Operator, m: int, tensors: Mapping[str, Tensor], inputs: int, records: Folder = None
) -> None:
    if key is not None and all(tensor.value.numel() for tensor in tensors.values()):
        if len(known) >= _MOST_KEPT:
            known.clear()
        known[key] = Repeat(op, m, tensors, inputs, records)
