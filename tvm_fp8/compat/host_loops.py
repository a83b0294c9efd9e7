"""Some of TVM's GPU operators, such as scatter_nd, keep a stage with no threads beside their kernels.

The host would run that stage on the GPU's memory, and crash.
"""

from typing import Any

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
    """The stores outside any kernel that touch a parameter or a buffer that a kernel uses."""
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


def _in_blocks(schedule: s_tir.Schedule, loops: list[Any]) -> list[Any]:
    """TVM cannot always split a loop that is fused from several free sizes, so the last is split first."""
    if sum(not isinstance(schedule.get(each).extent, tirx.IntImm) for each in loops) < 2:
        return schedule.split(schedule.fuse(*loops), [None, _THREADS])
    rest, threads = schedule.split(loops[-1], [None, _THREADS])
    return [schedule.fuse(*loops[:-1], rest), threads]


def bind_host_loops(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a kernel of each such stage, with a thread for each element of its result."""
    stores = host_stores(func) if isinstance(func.body, s_tir.SBlockRealize) else []
    seen = set[ir.Var]()
    # Each new kernel brings more buffers to the device, and with them the stages that touch those.
    while written := {store.buffer for store in stores} - seen:
        seen |= written
        stores = host_stores(func := _bound(func, set(stores)))
    return func


def _loops_over_elements(schedule: s_tir.Schedule, block: Any) -> list[Any] | None:
    """All of an elementwise stage's loops, or those around a reduction that is still as TE wrote it."""
    loops, stage = schedule.get_loops(block), schedule.get(block)
    kinds = [axis.iter_type for axis in stage.iter_vars]
    if (count := kinds.count(tirx.IterVar.DataPar)) == len(kinds):
        return loops
    if stage.init is None or len(loops) != len(kinds) or set(kinds[count:]) != {tirx.IterVar.CommReduce}:
        return None
    realized = find(schedule.get(loops[0]), s_tir.SBlockRealize)
    pairs = zip(loops, realized[0].iter_values, strict=False)
    is_plain = len(realized) == 1 and all(schedule.get(loop).loop_var.same_as(value) for loop, value in pairs)
    return loops[:count] if is_plain else None


def _bound(func: tirx.PrimFunc, stores: set[tirx.BufferStore]) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(func)
    stages = schedule.get_child_blocks(get_root_block(schedule))

    def is_on_host(stage: s_tir.SBlock) -> bool:
        """A reduction whose length depends on the element is a block within the element's."""
        return stage.body in stores or bool(stage.iter_vars and set(find(stage, tirx.BufferStore)) <= stores)

    for block in [each for each in stages if is_on_host(schedule.get(each))]:
        if (loops := _loops_over_elements(schedule, block)) is not None:
            blocks, threads = _in_blocks(schedule, loops or [schedule.add_unit_loop(block)])
            schedule.bind(blocks, "blockIdx.x")
            schedule.bind(threads, "threadIdx.x")
    return schedule.mod["main"]
