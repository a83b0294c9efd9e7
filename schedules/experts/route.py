"""A stable counting sort of the tokens' picks by expert.

A pick that names no expert goes last, into no group. That is how transformers marks one to be skipped.
"""

import functools
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.target import Target

from ...intrinsics import ptx
from ...intrinsics.ptx import WARP, assign, bind, reduce_in_warp, register, when
from ...lowering.targets import is_cuda
from ..core.loads import gpu_load
from ..core.tensors import Tensors, ceil_div
from ..core.variant import Variant
from ..core.vectors import scratch, variable
from . import launch

_IN_FLIGHT, _FEW_WARPS, _MANY_WARPS = 4, 4, 32
_ALL_LANES = 0xFFFFFFFF


@dataclass(frozen=True)
class RouteProblem:
    """ "picks" has `top` experts for each token in turn, and each pick gets a row.

    "places" has each pick's row, "tokens" each row's token, and "ends" the end of each expert's rows.
    """

    experts: int
    top: int
    dtype: str  # of the picks

    def group_of(self, pick: ir.Expr) -> ir.Expr:
        return T.Select(tirx.all(pick >= 0, pick < self.experts), pick.astype("int32"), self.experts)

    def place(self, tensors: Tensors, nth: ir.Expr, row: ir.Expr) -> None:
        assign(tensors["places"][nth], row)
        assign(tensors["tokens"][row], nth // self.top)


def _on_cpu(problem: RouteProblem, tensors: Tensors) -> None:
    rows, total = scratch(problem.experts + 1, "int32"), variable(T.int32(0))
    with T.serial(problem.experts + 1) as group:
        assign(rows[group], T.int32(0))
    with T.serial(tensors.m) as nth:
        count = rows[variable(problem.group_of(tensors["picks"][nth]))]
        assign(count, count + 1)
    with T.serial(problem.experts + 1) as group:
        assign(total, total + rows[group])
        assign(rows[group], total - rows[group])
        with when(group < problem.experts):
            assign(tensors["ends"][group], total)
    with T.serial(tensors.m) as nth:
        row = rows[variable(problem.group_of(tensors["picks"][nth]))]
        problem.place(tensors, nth, row)
        assign(row, row + 1)


def _on_gpu(problem: RouteProblem, warps: int, target: Target, tensors: Tensors) -> None:
    """Each group has a block, which reads all picks twice. Its warps take one stretch of them each."""
    group, thread = launch.enter(target, problem.experts + 1, warps * WARP)
    warp, lane, turns = thread // WARP, thread % WARP, bind(ceil_div(tensors.m, warps * WARP * _IN_FLIGHT))

    def groups_in(turn: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]]:
        """Each pick's number and its group. Past the last pick there is no group."""
        found = []
        for step in range(_IN_FLIGHT):
            nth = bind(((warp * turns + turn) * _IN_FLIGHT + step) * WARP + lane)
            pick = gpu_load(tensors["picks"], T.min(nth, tensors.m - 1))
            found.append((nth, bind(T.Select(nth < tensors.m, problem.group_of(pick), problem.experts + 1))))
        return found

    earlier, own = register("int32", T.int32(0)), register("int32", T.int32(0))
    with T.serial(turns, unroll=False) as turn:
        for _, each in groups_in(turn):
            assign(earlier, earlier + (each < group).astype("int32"))
            assign(own, own + (each == group).astype("int32"))
    counts, totals = (
        T.alloc_shared((2, warps), "int32"),
        (reduce_in_warp("add", earlier), reduce_in_warp("add", own)),
    )
    with when(lane == 0):
        assign(counts[0, warp], totals[0])
        assign(counts[1, warp], totals[1])
    ptx.sync()
    of_lane = [T.Select(lane < warps, counts[kind, lane % warps], 0) for kind in (0, 1)]
    row = reduce_in_warp("add", of_lane[0] + T.Select(lane < warp, of_lane[1], 0))
    with when(tirx.all(thread == (warps - 1) * WARP, group < problem.experts)):
        assign(tensors["ends"][group], row + totals[1])
    with T.serial(T.Select(totals[1] > 0, turns, 0), unroll=False) as turn:
        for nth, each in groups_in(turn):
            lanes = bind(T.cuda.ballot_sync(T.uint32(_ALL_LANES), each == group))
            with when(each == group):
                below = lanes & ((T.uint32(1) << lane.astype("uint32")) - T.uint32(1))
                problem.place(tensors, nth, bind(row + tirx.popcount(below).astype("int32")))
            assign(row, row + tirx.popcount(lanes).astype("int32"))


def variants(problem: RouteProblem, target: Target) -> list[Variant]:
    if not is_cuda(target):
        return [launch.variant("route", target, functools.partial(_on_cpu, problem))]
    few, many = (
        launch.variant(f"route_in_{warps}_warps", target, functools.partial(_on_gpu, problem, warps, target))
        for warps in (_FEW_WARPS, _MANY_WARPS)
    )
    return [few.up_to(2 * _FEW_WARPS * WARP * _IN_FLIGHT), many]
