"""Schedules for functions that have none, such as the operators of a model that are not quantized."""

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ...compat.dlight_arch import for_dlight
from ...compat.free_windows import fails_to_lower
from ...compat.gemv_axes import keeps_axis_order
from ...compat.grid_axes import fold_grids, skip_empty_grids
from ...compat.host_loops import bind_host_loops, host_stores
from ...compat.inlining import limit_inlining
from ...compat.sliced_epilogues import slices_a_reduction
from ...compat.unit_reductions import without_unit_reductions
from ...lowering.datatypes import format_of
from ...lowering.paths import Path
from ...lowering.pipeline import build, uses_small_floats
from ...lowering.targets import is_cuda
from ...support.search import find
from ..core.selection import Choice, with_kernel
from .cpu_loops import CpuLoops
from .cuda_elementwise import CudaElementwise
from .cuda_extremes import CudaExtremes
from .matmul import schedule_matmul
from .sums import NotAMatmul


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


def _reductions(func: tirx.PrimFunc) -> list[s_tir.SBlock]:
    return [block for block in find(func.body, s_tir.SBlock) if block.init]


def _may_be_a_convolution(func: tirx.PrimFunc) -> bool:
    """Whether it sums products over several axes."""
    return any(
        sum(axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars) > 1
        and len(block.reads) > 1
        for block in _reductions(func)
    )


def _reduces_small_floats(func: tirx.PrimFunc) -> bool:
    return any(
        format_of(each.value.ty) for block in _reductions(func) for each in find(block, tirx.BufferStore)
    )


def _writes_nothing(func: tirx.PrimFunc) -> bool:
    shapes = [store.buffer.shape for store in find(func.body, tirx.BufferStore)]
    is_empty = (any(isinstance(size, tirx.IntImm) and not size.value for size in shape) for shape in shapes)
    return bool(shapes) and all(is_empty)


def _rules(func: tirx.PrimFunc, target: Target) -> dict[str, ScheduleRule]:
    if not is_cuda(target):
        return {"cpu_loops": CpuLoops()}
    gpu = dlight.gpu
    # Where each step rounds, the order decides the result, and only the fallback keeps it.
    needs_fallback = _reduces_small_floats(func) or slices_a_reduction(func)
    reordering = [] if needs_fallback else [gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.GeneralReduction]
    stock = {f"dlight {rule.__name__}": rule() for rule in (*reordering, gpu.Fallback)}
    own: dict[str, ScheduleRule] = {} if needs_fallback else {"cuda_extremes": CudaExtremes()}
    return ({"cuda_elementwise": CudaElementwise()} if uses_small_floats(func) else {}) | own | stock


def _uses_tensor_cores(func: tirx.PrimFunc) -> bool:
    return any("mma" in getattr(call.op, "name", "") for call in find(func.body, ir.Call))


def _on_its_device(func: tirx.PrimFunc, target: Target, name: str) -> tirx.PrimFunc:
    """A function that keeps its own loops must not touch a GPU's memory from the host."""
    if not is_cuda(target) or not func.attrs.get("s_tir") or func.attrs.get("tirx.is_host_func"):
        return func
    func = bind_host_loops(func)
    if stores := host_stores(func):
        raise ValueError(
            f"{name} writes {stores[0].buffer.name} outside any GPU kernel: bind its loops to threads"
        )
    return func


def _refuse_host_routines(func: tirx.PrimFunc, target: Target, name: str) -> None:
    """TOPI's sort, argsort and topk call C++ that reads only the CPU's memory, and only its usual dtypes."""
    for call in find(func.body, ir.Call):
        routine = str(getattr(call.args[0], "value", "")) if call.args else ""
        if routine.startswith("tvm.contrib.sort."):
            operator, dtypes = routine.rpartition(".")[2], [x.ty for x in find(call, tirx.FloatImm)]
            if is_cuda(target):
                raise ValueError(f"{operator} in {name} runs on the CPU alone: use topi.gpu.{operator}")
            if fmt := next(filter(None, map(format_of, dtypes)), None):
                raise ValueError(
                    f"{operator} in {name} cannot read {fmt.name}: call it through tvm_fp8.apply"
                )


def apply_rules(
    func: tirx.PrimFunc, target: Target, name: str = "main", cast: Path | None = None
) -> tuple[tirx.PrimFunc, list[Choice]]:
    """Schedules `func` by the first rule that takes it. A function that has a schedule keeps it."""
    if _is_scheduled(func):
        own = _on_its_device(func, target, name)
        return own, [with_kernel(Choice(name, "any size", "its own", "as written"), own, target)]
    _refuse_host_routines(func, target, name)
    if _writes_nothing(func):
        return func.with_body(tirx.Evaluate(0)), [Choice(name, "any size", "none", "none")]
    func, declined = limit_inlining(func), []
    if _reductions(func) and (uses_small_floats(func) or (is_cuda(target) and _may_be_a_convolution(func))):
        try:
            return schedule_matmul(func, target, cast, name)
        except NotAMatmul as reason:
            kind = "convolution" if _may_be_a_convolution(func) else "FP8 matmul"
            declined.append(f"no {kind} kernel fits: {reason}")
    func = without_unit_reductions(func)
    for rule_name, rule in _rules(func, target).items():
        try:
            if isinstance(rule, dlight.gpu.GEMV) and _reductions(func) and not keeps_axis_order(func):
                continue
            schedule = rule.apply(func, for_dlight(target), False)
        except (s_tir.ScheduleError, AssertionError, ValueError, TypeError, RuntimeError):
            declined.append(f"{rule_name} could not schedule it")
            continue
        if schedule is not None:
            scheduled = fold_grids(schedule.mod["main"]).with_attr("tirx.is_scheduled", True)
            if isinstance(rule, dlight.gpu.Fallback | CudaElementwise | CudaExtremes):
                scheduled = skip_empty_grids(scheduled)
            if is_cuda(target) and fails_to_lower(func, scheduled, lambda each: build(each, target)):
                declined.append(f"TVM could not lower the schedule of {rule_name}")
                continue
            instruction = "wmma" if _uses_tensor_cores(scheduled) else "general-purpose"
            choice = Choice(name, "any size", rule_name, instruction, "; ".join(declined))
            return scheduled, [with_kernel(choice, scheduled, target)]
    declined.append("no rule takes a function of this form")
    if is_cuda(target) and host_stores(func):
        if not host_stores(bound := bind_host_loops(func)):
            scheduled = skip_empty_grids(fold_grids(bound).with_attr("tirx.is_scheduled", True))
            choice = Choice(name, "any size", "a thread for each element", "general-purpose")
            return scheduled, [with_kernel(choice, scheduled, target)]
        raise ValueError(
            f"{name} has no schedule for a GPU, so bind its loops to threads: {'; '.join(declined)}"
        )
    return func, [Choice(name, "any size", "none", "as written", "; ".join(declined))]


def schedule_functions(
    mod: ir.IRModule, target: Target, cast: Path | None
) -> tuple[ir.IRModule, list[Choice]]:
    scheduled, choices = mod.clone(), []
    for name, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc):
            scheduled[name], its_choices = apply_rules(func, target, name.name_hint, cast)
            choices += its_choices
    return scheduled, choices
