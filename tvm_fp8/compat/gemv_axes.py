"""dlight's GEMV deals outputs to threads in the order of its operands' axes, and collects them in its own.

Where the two differ, as in a depthwise convolution of a batch, a thread reads sums that another one holds.
"""

from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import normalize_prim_func

from ..support.search import find


def _is_in_order(block: s_tir.SBlock) -> bool:
    def places(region: tirx.BufferRegion) -> list[list[int]]:
        return [[axes[var] for var in find(span.min, ir.Var) if var in axes] for span in region.region]

    spatial = [axis.var for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
    axes = {var: place for place, var in enumerate(spatial)}
    accesses = [places(each) for each in (*block.reads, *block.writes)]
    if any(len(index) > 1 for access in accesses for index in access):
        return len(spatial) == 1
    orders = [[place for index in access for place in index] for access in accesses]
    batch = set.intersection(*map(set, orders))  # which it puts first
    return all(order == sorted(order) for order in orders) and batch == set(range(len(batch)))


def keeps_axis_order(func: tirx.PrimFunc) -> bool:
    """Whether the two orders agree in each reduction, once it is inlined as the rule would."""
    schedule = s_tir.Schedule(func)
    blocks = dlight.try_inline_contiguous_spatial(schedule, normalize_prim_func(schedule) or [])
    return all(_is_in_order(schedule.get(each.block_rv)) for each in blocks if each.is_reduction())
