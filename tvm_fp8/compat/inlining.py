"""Keeps dlight's inlining from doubling the code at each stage of a chain such as `t = t * t`."""

import contextlib
from collections import Counter

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight.analysis import get_root_block

from ..support.search import find

# In loads: the longest expression that inlining may make, and past that, the longest worth repeating.
_LONG, _CHEAP = 256, 4


def _loads_in(statement: tirx.Stmt) -> list[ir.Var]:
    """The buffer of each load."""
    return [load.source for load in find(statement, ir.TensorLoad)]


def _keep_costly_stages(func: tirx.PrimFunc, cheap: float) -> tuple[tirx.PrimFunc, int]:
    """Also gives the loads of the longest expression that inlining would then make."""
    reads, inlined_loads = Counter(_loads_in(func.body)), dict[ir.Var, int]()

    def visit(block: s_tir.SBlock) -> s_tir.SBlock:
        store = block.body
        if (
            block.init
            or block.match_buffers
            or block.alloc_buffers
            or not isinstance(store, tirx.BufferStore)
        ):
            return block
        count = sum(inlined_loads.get(buffer, 1) for buffer in _loads_in(store))
        if count <= cheap or reads[store.buffer] < 2:
            inlined_loads[store.buffer] = count
            return block
        # TVM inlines only a block that is a bare store.
        value = tirx.Var("value", store.value.ty)
        body = tirx.SeqStmt(
            [tirx.Bind(value, store.value), tirx.BufferStore(store.buffer, value, store.indices)]
        )
        return s_tir.SBlock(
            block.iter_vars, block.reads, block.writes, block.name_hint, body, annotations=block.annotations
        )

    limited = tvm_ffi.structural_map(func, (s_tir.SBlock, visit))
    return limited, max(inlined_loads.values(), default=0)


def limit_inlining(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if _keep_costly_stages(func, cheap=float("inf"))[1] <= _LONG:
        return func
    # dlight would inline the rest too, but it tries every block again after each success.
    schedule = s_tir.Schedule(_keep_costly_stages(func, _CHEAP)[0], error_render_level="none")
    for block in schedule.get_child_blocks(get_root_block(schedule)):
        with contextlib.suppress(s_tir.ScheduleError):
            schedule.compute_inline(block)
    return schedule.mod["main"]
