"""`tune`, for whatever users bring. xgboost is imported only once it is called."""

import functools
import numbers
import os
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import psutil
from tvm.target import Target

from ..lowering.paths import Path
from ..lowering.targets import (
    TargetLike,
    check_cast,
    describe,
    device_of,
    is_cuda,
    resolve_target,
    runnable_target,
)
from ..model.model import Model
from ..programs import as_module
from ..runtime import kernels, repeats
from ..support.extras import require_extra
from .operands import Pools
from .tasks import Task, Wanted, check_rows, kernels_in, tasks_for

if TYPE_CHECKING:
    from .tuner import Result

_TAKES = "tune takes a compiled model, a functools.partial of linear, grouped_linear or attention,"


def _wanted(program: Any, target: Target, cast: Path | None, has_rows: bool) -> list[Wanted]:
    if isinstance(program, list | tuple) and program and isinstance(program[0], functools.partial | Model):
        return [each for part in program for each in _wanted(part, target, cast, has_rows)]
    if isinstance(program, functools.partial) and program.func in kernels.planners:
        options = {name: value for name, value in program.keywords.items() if name != "records"}
        op, m, *others, _ = kernels.planners[program.func](*program.args, **options)
        return [(op if "cast" in options else op.with_cast(cast), (None if has_rows else m, *others))]
    mod = program._program.for_target(target)[0] if isinstance(program, Model) else as_module(program, _TAKES)
    return kernels_in(mod, target, cast)


def _check_memory(task: Task, target: Target, is_local: bool) -> None:
    """The host also holds what the default wrote for each M, and what a candidate did."""
    pools = Pools(task)
    limits = {"this machine's": (pools.total_bytes + 8 * pools.output_bytes, psutil.virtual_memory().total)}
    if is_local and is_cuda(target):
        limits["the GPU's"] = pools.total_bytes, device_of(target).total_global_memory
    for whose, (needed, memory) in limits.items():
        if needed > memory:
            raise ValueError(f"tuning {task} needs {needed >> 30} GiB, more than {whose} {memory >> 30}")


def run_tasks(
    tasks: Sequence[Task],
    target: Target,
    work_dir: str | os.PathLike,
    max_trials: int,
    tracker: str | None,
    timeout: float,
    progress: bool,
) -> list["Result"]:
    from .tuner import tune_tasks
    from .workers import parse_tracker

    if not tasks:
        raise ValueError(
            f"there is nothing to tune for {describe(target)}: no kernel has a choice of configs. "
            "`explain` says why a function gets none of our kernels."
        )
    for task in tasks:
        _check_memory(task, target, is_local=tracker is None)
    remote, folder = parse_tracker(tracker), pathlib.Path(work_dir)
    try:
        return tune_tasks(
            tasks, target, folder, max_trials, tracker=remote, timeout=timeout, progress=progress
        )
    finally:  # `linear` must read the new records
        kernels.compiled.cache_clear()
        repeats.known.clear()


def checked_target(target: TargetLike, max_trials: int, tracker: str | None, timeout: float) -> Target:
    require_extra("tuning", "tune", "xgboost")
    if not isinstance(max_trials, numbers.Integral) or max_trials < 2:
        raise ValueError(f"tuning needs 2 or more trials, as the default takes one, not {max_trials!r}")
    if not isinstance(timeout, numbers.Real) or not 0 < timeout <= 86400:
        raise ValueError(f"timeout must be a number of seconds, up to a day's, not {timeout!r}")
    if tracker is not None and target is None:
        raise ValueError(
            "with a tracker, name the servers' target, such as {'kind': 'cuda', 'arch': 'sm_90a'}"
        )
    return runnable_target(target) if tracker is None else resolve_target(target)


def tune(
    program: Any,
    target: TargetLike,
    work_dir: str | os.PathLike,
    max_trials: int = 64,
    *,
    rows: Any = None,
    cast: Path | None = None,
    tracker: str | None = None,
    timeout: float = 120,
    progress: bool = True,
) -> list["Result"]:
    """Searches for the fastest config of each kernel, and keeps the trials in `work_dir`, for `records=`.

    `program` is what `compile` takes, a compiled model, or calls given as `functools.partial(linear, ...)`.
    A symbolic M is tuned for each of `rows`, which holds values of M and pairs (low, high). Each kernel and
    range gets `max_trials`, counting those that `work_dir` holds. `tracker` is "HOST:PORT/KEY", to measure
    on RPC servers. A trial may run for `timeout` seconds.
    """
    resolved, ranges = (
        checked_target(target, max_trials, tracker, timeout),
        None if rows is None else check_rows(rows),
    )
    check_cast(cast, resolved)
    tasks = tasks_for(_wanted(program, resolved, cast, has_rows=bool(ranges)), resolved, ranges)
    return run_tasks(tasks, resolved, work_dir, max_trials, tracker, timeout, progress)
