"""A dlight rule for any unscheduled function on a CPU: inline, then thread and order each loop nest."""

import contextlib

from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import SBlockInfo, normalize_prim_func
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ...support.search import find

# A block of outputs that stays in the L1 cache while a matrix product adds to it.
_ROWS, _COLUMNS = 8, 256


def _is_contiguous(block: s_tir.SBlock, axis: ir.Var) -> bool:
    """Whether stepping along `axis` moves only along the last dimension of what the block reads."""
    return not any(
        axis in set(find(span.min, ir.Var)) for read in block.reads for span in list(read.region)[:-1]
    )


def _schedule_block(schedule: s_tir.Schedule, info: SBlockInfo) -> None:
    spatial = [axis for axis in info.iters if axis.kind == "S"]
    reduced = [axis.loop_rv for axis in info.iters if axis.kind == "R"]
    if not spatial or len(spatial) + len(reduced) < len(info.iters):
        return
    *outer, last = (axis.loop_rv for axis in spatial)
    width = spatial[-1].dom
    if reduced and not _is_contiguous(schedule.get(info.block_rv), spatial[-1].var):
        outer, inner = [*outer, last], reduced
    else:
        rows, columns = [], last
        if reduced and outer:
            outer[-1], *rows = schedule.split(outer[-1], [None, _ROWS])
        if not outer or (isinstance(width, int) and width > _COLUMNS and width % _COLUMNS == 0):
            strips, columns = schedule.split(last, [None, _COLUMNS])
            outer.append(strips)
        inner = [*reduced, *rows, columns]  # LLVM vectorizes the last of these
    schedule.reorder(*outer, *inner)
    schedule.parallel(schedule.fuse(*outer))
    if reduced:
        schedule.decompose_reduction(info.block_rv, inner[0])


class CpuLoops(ScheduleRule):
    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        schedule = s_tir.Schedule(func)
        blocks = normalize_prim_func(schedule)
        if blocks is None:
            return None
        for info in dlight.try_inline(schedule, blocks):
            # TVM refuses a step that would change the result, and the steps before it stay valid.
            with contextlib.suppress(s_tir.ScheduleError):
                _schedule_block(schedule, info)
        return schedule
