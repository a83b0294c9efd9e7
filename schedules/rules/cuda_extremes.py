"""A dlight rule for the largest or least of long rows, which dlight's own rules leave to a thread each.

A model's checks of its indices, and the lengths that it finds in its masks, have this form.
"""

from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import normalize_prim_func
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ...intrinsics.ptx import WARP
from ...support.search import find

_THREADS = 1024


def _is_extreme_of_rows(block: s_tir.SBlock) -> bool:
    if not (isinstance(block.body, tirx.BufferStore) and isinstance(block.body.value, tirx.Max | tirx.Min)):
        return False
    reduced = [axis for axis in block.iter_vars if axis.iter_type == axis.CommReduce]
    ends = {var for read in block.reads if read.region for var in find(read.region[-1].min, ir.Var)}
    return str(block.body.buffer.dtype) in ("int32", "float32") and any(
        axis.var in ends and not (isinstance(axis.dom.extent, tirx.IntImm) and axis.dom.extent.value < WARP)
        for axis in reduced
    )


class CudaExtremes(ScheduleRule):
    """A warp takes each row, and so needs no barrier. A single result gets a whole block."""

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        schedule = s_tir.Schedule(func)
        blocks = dlight.try_inline(schedule, normalize_prim_func(schedule) or [])
        if len(blocks) != 1 or not _is_extreme_of_rows(schedule.get(blocks[0].block_rv)):
            return None
        block = blocks[0].block_rv
        kinds = list(zip(schedule.get_loops(block), blocks[0].dom_kind(), strict=True))
        rows, columns = ([loop for loop, own in kinds if own == kind] for kind in "SR")
        is_single = all(
            isinstance(size, tirx.IntImm) and size.value == 1
            for size in schedule.get(block).body.buffer.shape
        )
        schedule.reorder(*rows, *columns)
        _, thread = schedule.split(schedule.fuse(*columns), [None, _THREADS if is_single else WARP])
        schedule.bind(thread, "threadIdx.x")
        schedule.bind(
            schedule.fuse(*rows) if rows else schedule.add_unit_loop(schedule.get_loops(block)[0]),
            "blockIdx.x",
        )
        return schedule
