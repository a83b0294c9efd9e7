"""A short way for a call on torch tensors that repeats an earlier one, and so has passed its checks."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..ops import Operator
from .kernels import compiled
from .tensors import GPU_ALIGNMENT, Tensor
from .threads import use_all_cores

_MOST_KEPT = 4096

known: dict[Hashable, "Repeat"] = {}


def signature(values: Sequence[Any], *options: Any) -> Hashable:
    """All that the checks depend on, or None if a value is not a torch tensor that a kernel can take."""
    torch, parts = sys.modules.get("torch"), [*options]
    if torch is None:
        return None
    for value in values:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
            return None
        if not value.is_contiguous() or value.data_ptr() % GPU_ALIGNMENT:
            return None
        parts += value.shape, value.dtype, value.device
    if values[0].is_cuda and values[0].get_device() != torch.cuda.current_device():
        return None
    try:
        hash(key := tuple(parts))
    except TypeError:  # a bad option, which the checks will name
        return None
    return key


class Repeat:
    """`tensors` are the inputs, in the kernel's order, and then the outputs."""

    def __init__(self, op: Operator, m: int, tensors: Mapping[str, Tensor], inputs: int) -> None:
        self._torch, first = sys.modules["torch"], tensors["x"]
        self._kernel, self._device = compiled(op, first.device), first.value.device
        self._is_cpu = first.device.kind == "cpu"
        self._outputs = [(each.shape, each.value.dtype) for each in list(tensors.values())[inputs:]]
        self._views = [
            (index, view)
            for index, (name, (shape, dtype)) in enumerate(op.operands(m).items())
            for view, own in ((shape, tensors[name].shape), (dtype, tensors[name].dtype))
            if view != own
        ]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        outputs = [
            self._torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._outputs
        ]
        arguments = [value.detach() if value.requires_grad else value for value in values] + outputs
        for index, view in self._views:
            arguments[index] = arguments[index].view(
                getattr(self._torch, view) if isinstance(view, str) else view
            )
        if self._is_cpu:
            use_all_cores()
        self._kernel(*arguments)
        return outputs


def remember(key: Hashable, op: Operator, m: int, tensors: Mapping[str, Tensor], inputs: int) -> None:
    if key is not None and all(tensor.value.numel() for tensor in tensors.values()):
        if len(known) >= _MOST_KEPT:
            known.clear()
        known[key] = Repeat(op, m, tensors, inputs)
