"""`compile` for TE, TIR and Relax, and `explain`, which says what schedules came of it."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from tvm import ir, relax, te, tirx
from tvm.runtime import Executable

from .compat import te_simplifier
from .compat.narrow_indices import check_elements, may_overflow
from .compat.thread_pool import use_all_cores
from .lowering.datatypes import format_of
from .lowering.paths import Path
from .lowering.pipeline import build, uses_small_floats
from .lowering.targets import TargetLike, as_written, check_cast, is_cuda, resolve_target
from .relax.lower import lower
from .runtime.executable import CheckedExecutable
from .runtime.kernels import planners, target_of
from .schedules.core.records import Folder, Records
from .schedules.core.records import choices as choices_of
from .schedules.core.selection import Choice
from .schedules.rules.apply import schedule_functions

# Kept apart from the executables, which are TVM's own objects.
_choices: weakref.WeakKeyDictionary[Any, Callable[[], list[Choice]]] = weakref.WeakKeyDictionary()


def remember_choices(subject: object, choices: Callable[[], list[Choice]]) -> None:
    _choices[subject] = choices


def as_module(program: Any, takes: str = "compile takes") -> ir.IRModule:
    if isinstance(program, list | tuple) and program and all(isinstance(t, te.Tensor) for t in program):
        create = functools.partial(te_simplifier.as_written, program, format_of)
        program = create("int64") if may_overflow(func := create()) else func
    if isinstance(program, tirx.PrimFunc | relax.Function):
        has_symbol = "global_symbol" in program.attrs
        return ir.IRModule.from_expr(program if has_symbol else program.with_attr("global_symbol", "main"))
    if not isinstance(program, ir.IRModule):
        raise TypeError(
            f"{takes} a PrimFunc, an IRModule, or a list of TE tensors with the inputs first, "
            f"not {type(program).__name__}"
        )
    return program


def _require_path(cast: Path | None, choices: list[Choice]) -> None:
    if cast and not any(choice.schedule.startswith(f"mma_{cast}") for choice in choices):
        reasons = "".join(f" In {choice.kernel}, {choice.declined}." for choice in choices if choice.declined)
        raise ValueError(
            f"cast={cast!r} needs an unscheduled matmul on small floats, and there is none.{reasons}"
        )


def compile(
    program: Any, target: TargetLike = None, *, cast: Path | None = None, records: Folder = None
) -> Executable:
    """`tvm.compile`, with exact small floats, our kernels, and a schedule for each function that has none.

    A bare "llvm" or "cuda" means this machine's CPU or GPU, and None the GPU if there is one.
    TIR with no small floats is compiled for a CPU just as `tvm.compile` would. `cast` forces
    every FP8 matmul onto one path to a GPU's tensor cores. `records` is the `work_dir` of a tuning run.
    """
    mod, resolved = as_module(program), resolve_target(target)
    check_cast(cast, resolved)
    tuned = Records.open(records, resolved)
    for func in mod.functions.values():
        if isinstance(func, tirx.PrimFunc):
            check_elements(may_overflow(func), {})
    if any(isinstance(func, relax.Function) for func in mod.functions.values()):
        with tuned.in_use():
            lowered, choices = lower(mod, resolved, cast)
        _require_path(cast, choices)
        executable = build(lowered, resolved)
    elif is_cuda(resolved) or any(map(uses_small_floats, mod.functions.values())):
        with tuned.in_use():
            scheduled, choices = schedule_functions(mod, resolved, cast)
        _require_path(cast, choices)
        executable = CheckedExecutable(build(scheduled, resolved).mod, mod)
    else:
        choices = [Choice(name.name_hint, "any size", "its own", "as written") for name in mod.functions]
        executable = CheckedExecutable(build(mod, as_written(target)).mod, mod)
    remember_choices(executable, lambda: choices)
    if not is_cuda(resolved):
        use_all_cores()
    return executable


def explain(subject: Any, *args: Any, **kwargs: Any) -> list[Choice]:
    """The schedule and instruction of each kernel, and why a faster one was declined.

    `subject` is a result of `compile`, `compile_model` or `load_model`. It may also be `linear`,
    `grouped_linear`, `quantize` or `attention`, followed by the arguments of a call, which is not run.
    """
    if isinstance(subject, types.FunctionType) and subject in planners:
        records = kwargs.pop("records", None)
        op, *sizes, inputs = planners[subject](*args, **kwargs)
        target = target_of(next(iter(inputs.values())).device)
        with Records.open(records, target).in_use():
            return choices_of(op, target, *sizes)
    if subject not in _choices:
        raise TypeError(
            "explain takes what tvm_fp8 compiled, or linear, grouped_linear, quantize or attention "
            "and its arguments"
        )
    return list(_choices[subject]())
