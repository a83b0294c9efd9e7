"""dlight takes what follows a reduction to read all of it.

After a slice, the blocks that hold the other elements write the same outputs too, with values that they never
computed.
"""

from tvm import ir, s_tir, sym, tirx

from ..support.search import find


def _reads_all(block: s_tir.SBlock, load: ir.TensorLoad) -> bool:
    extents, analyzer = {axis.var: axis.dom.extent for axis in block.iter_vars}, sym.Analyzer()
    for index, size in zip(load.indices, load.source.shape, strict=True):
        if not (index in extents or isinstance(index, tirx.IntImm)):
            return False
        if not analyzer.can_prove_equal(extents.get(index, tirx.const(1, "int64")), size):
            return False
    return True


def slices_a_reduction(func: tirx.PrimFunc) -> bool:
    """Whether a stage after a reduction may read only a part of what that led to."""
    blocks = [block for block in find(func.body, s_tir.SBlock) if block.iter_vars]
    reduced = {store.buffer for block in blocks if block.init for store in find(block, tirx.BufferStore)}
    for block in blocks:  # producers come before their consumers
        loads = [load for load in find(block.body, ir.TensorLoad) if load.source in reduced]
        if not block.init and not all(_reads_all(block, load) for load in loads):
            return True
        reduced.update(store.buffer for store in find(block.body, tirx.BufferStore) if loads)
    return False
