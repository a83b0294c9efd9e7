"""Some of TVM's GPU operators, such as scatter_nd, keep a stage with no threads beside their kernels.

The host would run that stage on the GPU's memory, and crash.
"""

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight.analysis import get_root_block

from ..support.search import find

_THREADS = 256


def _is_launch(statement: tirx.Stmt) -> bool:
    if isinstance(statement, tirx.For):
        return statement.kind == tirx.ForKind.THREAD_BINDING
    return statement.attr_key == "thread_extent"


def host_stores(func: tirx.PrimFunc) -> list[tirx.BufferStore]:
    """Those outside any kernel that touch a parameter or a buffer that a kernel uses."""
    kinds = tirx.For, tirx.AttrStmt
    launches = [each for kind in kinds for each in find(func.body, kind) if _is_launch(each)]
    on_device = {*func.params, *(load.source for load in find(launches, ir.TensorLoad))}
    host = tvm_ffi.structural_map(
        func.body, (kinds, lambda each: tirx.Evaluate(0) if _is_launch(each) else each)
    )
    return [
        store
        for store in find(host, tirx.BufferStore)
        if on_device & {store.buffer, *(load.source for load in find(store, ir.TensorLoad))}
    ]


def bind_host_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a kernel of each such stage, with a thread for each element."""
    if not (stores := set(host_stores(func))) or not isinstance(func.body, s_tir.SBlockRealize):
        return func
    schedule = s_tir.Schedule(func)
    blocks = schedule.get_child_blocks(get_root_block(schedule))
    for block in [each for each in blocks if schedule.get(each).body in stores]:
        axes, loops = schedule.get(block).iter_vars, list(schedule.get_loops(block))
        spatial = [loop for loop, axis in zip(loops, axes, strict=False) if axis.iter_type == axis.DataPar]
        if spatial:
            schedule.reorder(*spatial, *(loop for loop in loops if loop not in spatial))
        outermost = (
            schedule.fuse(*spatial) if spatial else schedule.add_unit_loop(loops[0] if loops else block)
        )
        for loop, tag in zip(
            schedule.split(outermost, [None, _THREADS]), ("blockIdx.x", "threadIdx.x"), strict=True
        ):
            schedule.bind(loop, tag)
    return schedule.mod["main"]
