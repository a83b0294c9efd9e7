"""dlight inlines what follows a reduction of one element into its start and its step, so it acts twice."""

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..support.search import find


def _is_unit_reduction(block: s_tir.SBlock) -> bool:
    extents = [axis.dom.extent for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    return block.init is not None and all(
        isinstance(each, tirx.IntImm) and each.value == 1 for each in extents
    )


def _in_one_step(block: s_tir.SBlock) -> s_tir.SBlock:
    if not _is_unit_reduction(block):
        return block
    starts = {store.buffer: store.value for store in find(block.init, tirx.BufferStore)}
    body = tvm_ffi.structural_map(block.body, (ir.TensorLoad, lambda load: starts.get(load.source, load)))
    parts = block.iter_vars, block.reads, block.writes, block.name_hint, body
    return s_tir.SBlock(*parts, None, block.alloc_buffers, block.match_buffers, block.annotations)


def without_unit_reductions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not any(map(_is_unit_reduction, find(func.body, s_tir.SBlock))):
        return func
    return func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, _in_one_step)))
