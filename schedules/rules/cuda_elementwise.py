"""A dlight rule for elementwise functions on a GPU, such as casts: each thread moves whole vectors."""

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import normalize_prim_func
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ...lowering.datatypes import format_of
from ...support.search import find

_THREADS, _STEPS = 256, 2
# Past this, arithmetic is the cost, and a copy of it for each lane would take minutes to compile.
_MAX_ROUNDINGS = 6


def _is_elementwise(block: s_tir.SBlock) -> bool:
    """Whether every access is to a whole tensor, in the order of the loops."""
    axes, shape = [axis.var for axis in block.iter_vars], block.writes[0].source.shape
    return isinstance(block.body, tirx.BufferStore) and all(
        tvm_ffi.structural_equal([span.min for span in access.region], axes)
        and tvm_ffi.structural_equal(access.source.shape, shape)
        for access in (*block.reads, *block.writes)
    )


def _roundings(block: s_tir.SBlock) -> int:
    """The operations whose result is a small float."""
    nodes = find(block.body, ir.Expr)
    return sum(
        bool(format_of(node.ty)) for node in nodes if not isinstance(node, ir.TensorLoad | tirx.FloatImm)
    )


class CudaElementwise(ScheduleRule):
    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        schedule = s_tir.Schedule(func)
        blocks = dlight.try_inline(schedule, normalize_prim_func(schedule) or [])
        if len(blocks) != 1 or not blocks[0].is_injective():
            return None
        compute, block = blocks[0].block_rv, schedule.get(blocks[0].block_rv)
        buffers: list[ir.Var] = [access.source for access in (*block.reads, *block.writes)]
        lanes = 128 // max(8, *(buffer.dtype.bits for buffer in buffers))
        last = buffers[-1].shape[-1] if buffers[-1].shape else None
        if not _is_elementwise(block) or not isinstance(last, tirx.IntImm) or last.value % lanes:
            return None
        if _roundings(block) > _MAX_ROUNDINGS:
            return None

        loads = [schedule.cache_read(compute, index, "local") for index in range(len(block.reads))]
        store = schedule.cache_write(compute, 0, "local")
        *outer, columns = schedule.get_loops(store)
        vectors, lane = schedule.split(columns, [None, lanes])
        group, step, thread = schedule.split(schedule.fuse(*outer, vectors), [None, _STEPS, _THREADS])
        schedule.reorder(thread, step)
        for producer in (compute, *loads):
            schedule.compute_at(producer, step, preserve_unit_loops=True)
        for load in loads:
            schedule.vectorize(schedule.get_loops(load)[-1])
        schedule.vectorize(lane)
        schedule.unroll(schedule.get_loops(compute)[-1])
        schedule.unroll(step)
        schedule.bind(group, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        return schedule
