"""TVM indexes a buffer in the integer type of its sizes, and an int32 wraps around unchecked."""

import math
from collections.abc import Mapping

from tvm import ir, s_tir, tirx

from ..support.search import find

_MOST_ELEMENTS = 2**31 - 1


def _least_elements(buffer: ir.Var, sizes: Mapping[ir.Expr, int]) -> int:
    return math.prod(
        size.value if isinstance(size, tirx.IntImm) else sizes.get(size, 1) for size in buffer.shape
    )


def may_overflow(func: tirx.PrimFunc) -> list[ir.Var]:
    """The buffers whose sizes are all int32, and either symbolic or too large."""
    buffers = [param for param in func.params if isinstance(param.ty, tirx.BufferType)]
    buffers += [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    return [
        buffer
        for buffer in buffers
        if all(size.ty.dtype.bits == 32 for size in buffer.shape)
        and (
            not all(isinstance(size, tirx.IntImm) for size in buffer.shape)
            or _least_elements(buffer, {}) > _MOST_ELEMENTS
        )
    ]


def check_elements(buffers: list[ir.Var], sizes: Mapping[ir.Expr, int]) -> None:
    """`sizes` has the values of the symbolic ones that are known."""
    for buffer in buffers:
        if (count := _least_elements(buffer, sizes)) > _MOST_ELEMENTS:
            raise ValueError(
                f"{buffer.name} has {count} elements, and with int32 sizes the limit is {_MOST_ELEMENTS}: "
                "declare its sizes as int64"
            )
