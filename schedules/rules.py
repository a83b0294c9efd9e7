"""Schedules for functions that have none, such as the operators of a model that are not quantized."""

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ..lowering.targets import is_cuda
from .cpu_loops import CpuLoops
from .selection import Choice


def _is_scheduled(func: tirx.PrimFunc) -> bool:
    loops: list[tirx.For] = []
    attributes: list[tirx.AttrStmt] = []
    tvm_ffi.structural_walk(func.body, [(tirx.For, loops.append), (tirx.AttrStmt, attributes.append)])
    return bool(
        func.attrs.get("tirx.is_scheduled")
        or not func.attrs.get("s_tir")
        or any(loop.kind != tirx.ForKind.SERIAL for loop in loops)
        or any(attribute.attr_key == "thread_extent" for attribute in attributes)
    )


def _rules(target: Target) -> list[ScheduleRule]:
    if not is_cuda(target):
        return [CpuLoops()]
    gpu = dlight.gpu
    return [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]


def _uses_tensor_cores(func: tirx.PrimFunc) -> bool:
    calls: list[ir.Call] = []
    tvm_ffi.structural_walk(func.body, (ir.Call, calls.append))
    return any("mma" in getattr(call.op, "name", "") for call in calls)


def apply_rules(func: tirx.PrimFunc, target: Target, name: str = "main") -> tuple[tirx.PrimFunc, Choice]:
    """Schedules `func` by the first rule that takes it. A function that has a schedule keeps it."""
    if _is_scheduled(func):
        return func, Choice(name, "any size", "its own", "as written")
    if is_cuda(target):  # dlight reads "sm_90a" as a card with no tensor cores
        target = Target({**target.export(), "arch": target.attrs["arch"].rstrip("af")})
    failed = []
    for rule in _rules(target):
        rule_name = "cpu_loops" if isinstance(rule, CpuLoops) else f"dlight {type(rule).__name__}"
        try:
            schedule = rule.apply(func, target, False)
        except (s_tir.ScheduleError, AssertionError, ValueError, TypeError, RuntimeError):
            failed.append(rule_name)
            continue
        if schedule is not None:
            scheduled = schedule.mod["main"].with_attr("tirx.is_scheduled", True)
            instruction = "wmma" if _uses_tensor_cores(scheduled) else "general-purpose"
            declined = f"{' and '.join(failed)} could not schedule it" if failed else ""
            return scheduled, Choice(name, "any size", rule_name, instruction, declined)
    return func, Choice(name, "any size", "none", "as written", "no rule takes a function of this form")
