"""The tuning loop: time the default, then build, check and time batches of candidates."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from tvm.target import Target

from ..compat.thread_pool import cpu_threads
from ..schedules.core.records import Records, slowest_times, winner
from ..schedules.core.trials import DEFAULT, Trial
from ..schedules.core.variant import Range, variant_for
from .database import Database
from .search import propose
from .tasks import Task
from .timing import Tracker
from .workers import Outcome, Workers

# The cost model learns between batches, and builds are parallel within one.
_LEAST_BATCH, _MOST_BATCH = 4, 8


@dataclasses.dataclass(frozen=True)
class Result:
    """How one kernel fared for one range of M. A time is the geometric mean over the sizes timed."""

    kernel: str
    rows: Range
    default_microseconds: float
    tuned_microseconds: float
    config: str  # "default" where nothing beat it
    trials: dict[str, float | None]  # microseconds by config, in the order tried; None where it failed
    errors: dict[str, str]


class _Run:
    """The tuning of one task."""

    def __init__(self, task: Task, target: Target, database: Database, workers: Workers) -> None:
        self.task, self.target, self.database, self.workers = task, target, database, workers
        self.key, self.space = task.op.key, task.space(target)
        defaults = task.op.variants(target)
        shipped = [config for _, config in Records.open(None, target).ranges(task.op)]
        self.likely = list(dict.fromkeys([*shipped, *(each.config for each in defaults)]))
        if len(own := {variant_for(sizes, defaults).config for sizes in task.points}) == 1:
            self.space.pop(own.pop(), None)

    @property
    def trials(self) -> list[Trial]:
        return [
            each
            for each in self.database.trials
            if (each.kernel, each.ranges) == (self.key, self.task.ranges)
        ]

    @property
    def times(self) -> dict[str, float | None]:
        slowest = slowest_times(self.trials)
        means = {config: 1e6 * statistics.geometric_mean(each) for config, each in slowest.items()}
        return {trial.config: means.get(trial.config) for trial in self.trials}

    def _keep(self, outcome: Outcome) -> None:
        config, seconds, error = outcome
        if config != DEFAULT:  # a ratio from one race outlasts a change of clock, load or server
            default = slowest_times(self.trials)[DEFAULT]
            seconds = tuple(map(math.prod, zip(seconds, default, strict=False)))
        elif error:
            raise RuntimeError(f"the default kernel of {self.task} could not be timed: {error}")
        self.database.add(Trial(self.key, self.task.ranges, config, seconds, error))

    def _try(self, configs: Sequence[str], advance: Callable[[], None]) -> None:
        unbuilt = self.workers.build(self.task, [DEFAULT, *configs])
        for outcome in sorted(unbuilt, key=lambda each: each.config != DEFAULT):
            self._keep(outcome)
        for outcome in self.workers.race(self.task, _without(configs, (each.config for each in unbuilt))):
            self._keep(outcome)
            advance()

    def tune(self, max_trials: int, show: Callable[[int, int], None]) -> Result:
        total = min(max_trials, len({DEFAULT, *self.space, *self.times}))

        def advance() -> None:
            show(min(len(self.times), total), total)

        advance()
        if not self.times.get(DEFAULT):
            self._try([DEFAULT], advance)
        while (left := total - len(self.times)) > 0:
            count = min(left, max(_LEAST_BATCH, min(_MOST_BATCH, cpu_threads())))
            batch = [each for each in _without(self.likely, self.times) if each in self.space][:count]
            if len(batch) < count:
                rest = {config: self.space[config] for config in _without(self.space, batch)}
                batch += propose(rest, self.times, count - len(batch), self.target)
            self._try(batch, advance)
        # The best of many noisy times is too good, so a winner must win twice.
        while (best := winner(self.trials)) in self.space and [t.config for t in self.trials].count(best) < 2:
            self._try([best], advance)
        times, errors = self.times, {each.config: each.error for each in self.trials if each.error}
        return Result(
            self.task.title, self.task.ranges[0], times[DEFAULT] or 0, times[best] or 0, best, times, errors
        )


def _without(configs: Iterable[str], unwanted: Iterable[str]) -> list[str]:
    dropped = set(unwanted)
    return [config for config in configs if config not in dropped]


def tune_tasks(
    tasks: Sequence[Task],
    target: Target,
    work_dir: Path,
    max_trials: int,
    *,
    tracker: Tracker | None,
    timeout: float,
    progress: bool,
) -> list[Result]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bars = Progress(*columns, console=Console(stderr=True), disable=not progress, transient=True)
    with Workers(target, tracker, timeout) as workers, Database(work_dir, target) as database, bars:
        bar, results = bars.add_task(""), []
        for number, task in enumerate(tasks, start=1):
            bars.update(bar, description=f"{number} of {len(tasks)}: {task}")
            run = _Run(task, target, database, workers)
            results.append(
                run.tune(max_trials, lambda done, total: bars.update(bar, completed=done, total=total))
            )
    return results
