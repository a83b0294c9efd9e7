"""A model's calls on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..compat.alignment import BUFFER_ALIGNMENT
from ..compat.thread_pool import use_all_cores
from ..importers.signature import Signature
from ..runtime.memory import allocating
from ..runtime.tensors import Tensor, wrap
from ..support.locks import lock_that_delays_forks


class CpuRunner:
    """`is_constant` says of each result whether it comes from constants alone."""

    def __init__(
        self,
        library: tvm.runtime.Module,
        signature: Signature,
        weights: Sequence[tvm.runtime.Tensor],
        is_constant: Sequence[bool],
    ) -> None:
        self._main = relax.VirtualMachine(library, tvm.cpu(), "naive")["main"]
        self._signature, self._weights, self._is_constant = signature, weights, is_constant
        self._running = lock_that_delays_forks()

    def outputs(self, inputs: Mapping[str, Tensor], like: Tensor, main_only: bool) -> list[Any]:
        """All outputs, or else the main one as float32, as tensors of the same kind as `like`."""
        arrays = self._signature.checked_inputs({name: tensor.numpy() for name, tensor in inputs.items()})
        given = [*map(_argument, arrays), *self._weights]
        use_all_cores()
        with self._running, allocating("the activations of this call", tvm.cpu()):
            results = list(self._signature.named_outputs(self._main(*given)).values())
        if main_only:
            results = results[:1]
            if str(results[0].dtype) != "float32":
                return [like.adopt(tvm.runtime.tensor(results[0].numpy().astype(np.float32)))]
        # An output may be a view of a weight, an input or a constant, which writing to it must not change.
        shared = {each.data_ptr() for each in given}
        return [
            like.adopt(each.copyto(each.device) if each.data_ptr() in shared or is_constant else each)
            for each, is_constant in zip(results, self._is_constant, strict=False)
        ]


def _argument(array: np.ndarray) -> tvm.runtime.Tensor:
    tensor = wrap(array, "array")
    if tensor.is_dense_at(BUFFER_ALIGNMENT):
        return tensor.argument(array.shape, array.dtype.name)
    return tvm.runtime.tensor(array)
