"""A kernel that copies a tensor with its axes in another order."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import ptx
from ...intrinsics.mma import CHUNK_BYTES
from ...lowering.datatypes import format_of
from .tensors import ceil_div, item_bytes, offset, parameter, spaced
from .variant import function

_THREADS = 256


def _as_bits(tensor: ir.Var) -> ir.Var:
    size = item_bytes(fmt.storage if (fmt := format_of(tensor.ty.dtype)) else str(tensor.dtype))
    flat = parameter([math.prod(offset(0, 0, each) for each in tensor.shape)], f"uint{8 * size}", tensor.name)
    T.add_to_parent(tirx.DeclBuffer(flat, data=tensor.data))
    return flat


def transpose(source: ir.Var, into: ir.Var, order: Sequence[int], on_gpu: bool) -> tirx.PrimFunc:
    """Axis i of `into` is axis order[i] of the source.

    A thread writes one vector, and threads follow the source's order, so that neighbours read neighbours.
    """
    sizes, last = [offset(0, 0, each) for each in source.shape], order[-1]

    def emit() -> None:
        old, new = _as_bits(source), _as_bits(into)
        is_static = isinstance(sizes[last], tirx.IntImm)
        lanes = math.gcd(sizes[last].value, CHUNK_BYTES // item_bytes(str(old.dtype)), 8) if is_static else 1
        counts = [size // lanes if axis == last else size for axis, size in enumerate(sizes)]

        def copy(number: ir.Expr) -> None:
            at: list[Any] = [
                number // math.prod(counts[axis + 1 :]) % size for axis, size in enumerate(counts)
            ]
            at[last] *= lanes
            read, written = offset(0, 0), offset(0, 0)
            for axis, other in enumerate(order):
                read, written = offset(read, sizes[axis], at[axis]), offset(written, sizes[other], at[other])
            values = (
                T.alloc_local((lanes,), old.dtype)
                if on_gpu
                else T.alloc_buffer((lanes,), old.dtype, layout=None)
            )
            for lane in range(lanes):
                ptx.assign(values[lane], old[read + lane * math.prod(sizes[last + 1 :])])
            ptx.assign(new[spaced(written, lanes)], values[tirx.Ramp(0, 1, lanes) if lanes > 1 else 0])

        total = math.prod(counts)
        if not on_gpu:
            with T.parallel(total) as number:
                copy(number)
            return
        ptx.enter_device()
        block = ptx.named("block", T.cta_id([T.Cast("int32", T.max(ceil_div(total, _THREADS), 1))]))
        with ptx.when(
            (number := offset(block, _THREADS, ptx.named("thread", T.thread_id([_THREADS])))) < total
        ):
            copy(number)

    return function(emit)
