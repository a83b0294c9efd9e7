"""TVM's CUDA code reads and writes a vector of booleans with two bytes for each, though each takes one.

A mask in a vectorized loop then has the wrong values, or its address is misaligned.
"""

import tvm_ffi
from tvm import ir, tirx

from ..support.search import find


def _touches_booleans(loop: tirx.For) -> bool:
    buffers = [load.source for load in find(loop.body, ir.TensorLoad)]
    buffers += [store.buffer for store in find(loop.body, tirx.BufferStore)]
    return any(str(each.dtype) == "bool" for each in buffers)


def without_bool_vectors(func: tirx.PrimFunc) -> tirx.PrimFunc:
    loops = [each for each in find(func.body, tirx.For) if each.kind == tirx.ForKind.VECTORIZED]
    if not any(map(_touches_booleans, loops)):
        return func

    def unrolled(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.VECTORIZED or not _touches_booleans(loop):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, unrolled)))
