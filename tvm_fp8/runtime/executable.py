"""A compiled TIR function that takes small floats as their users hold them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.runtime import Executable, Module

from ..compat.alignment import BUFFER_ALIGNMENT, aligned_copy
from ..compat.narrow_indices import check_elements, may_overflow
from ..lowering.datatypes import format_of, travels_as_codes
from ..numerics.formats import Format
from .tensors import Tensor, wrap


class CheckedExecutable(Executable):
    """TVM's own crashes on a tensor that is too large for its indices, or less aligned than it assumes."""

    def __init__(self, mod: Module, source: ir.IRModule) -> None:
        super().__init__(mod)
        self._signatures = {
            str(func.attrs.get("global_symbol", name.name_hint)): (func.params, may_overflow(func))
            for name, func in source.functions_items()
        }

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_call, super().__getitem__(name), *self._signatures.get(name, ((), [])))

    def __call__(self, *args: Any) -> Any:
        only = next(iter(self._signatures)) if len(self._signatures) == 1 else "main"
        return self[only](*args)


def _call(function: Callable[..., Any], params: Sequence[ir.Var], narrow: list[ir.Var], *args: Any) -> Any:
    if narrow:
        shapes = (
            zip(param.shape, getattr(value, "shape", ()), strict=False)
            for param, value in zip(params, args, strict=False)
            if isinstance(param.ty, tirx.BufferType)
        )
        check_elements(narrow, dict(itertools.chain(*shapes)))
    arguments, copies = list(args), []
    for index, (param, value) in enumerate(zip(params, args, strict=False)):
        if not isinstance(param.ty, tirx.BufferType):
            continue
        tensor = wrap(value, str(param.name))
        if not tensor.is_dense_at(BUFFER_ALIGNMENT):
            if not isinstance(value, np.ndarray):
                raise ValueError(f"{tensor.name} is a strided or misaligned view: pass a contiguous copy")
            tensor = wrap(aligned_copy(tensor.numpy()), tensor.name)
            copies.append((value, tensor.value))
        fmt = format_of(param.ty.dtype) if param.ty.dtype.dtype.lanes == 1 else None
        arguments[index] = tensor.argument(
            tensor.shape, _compiled_dtype(tensor, fmt) if fmt else tensor.dtype
        )
    result = function(*arguments)
    # All are compared first, since one array may be both an input and the output.
    for array, copy in [
        pair for pair in copies if pair[1].tobytes() != pair[0].astype(pair[1].dtype).tobytes()
    ]:
        array[...] = copy
    return result


def _compiled_dtype(tensor: Tensor, fmt: Format) -> str:
    is_custom = tensor.dtype == f"custom[{fmt.name}]" and f"uint{tensor.value.dtype.bits}" == fmt.storage
    if tensor.dtype == fmt.name != tensor.dtype_for(fmt):
        raise TypeError(f"{tensor.name} packs its {fmt.name} codes: pass them as uint8, one in each byte")
    if not is_custom:
        tensor.require_dtype(list(dict.fromkeys([tensor.dtype_for(fmt), fmt.storage])))
    return fmt.storage if travels_as_codes(fmt) else fmt.name
