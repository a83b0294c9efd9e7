"""Gives a kernel its schedules: those of a user's tuning records, then the shipped ones, then the default."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Union

from tvm.target import Target

from ...lowering.targets import is_cuda
from ...ops.linear import Operator
from .operator import Tunable, TunableOperator
from .selection import Choice, choices_among, sm_count
from .trials import DEFAULT, Rows, Trial, architecture, read_trials
from .variant import Variant

SHIPPED = Path(__file__).parents[1] / "tuned"
# A smaller gain may be noise, and is not worth one more kernel to compile.
_WORTHWHILE = 0.98

Folder = Union[str, Path, None, "Records"]


class Pick(NamedTuple):
    kernel: str
    rows: Rows
    config: str


def slowest_times(trials: Sequence[Trial]) -> dict[str, tuple[float, ...]]:
    """Of one task. A config counts as its worst trial at each M, and not at all if one failed."""
    times: dict[str, list[tuple[float, ...]]] = {}
    for trial in trials:
        times.setdefault(trial.config, []).append(trial.seconds)
    return {config: tuple(map(max, zip(*each, strict=False))) for config, each in times.items() if all(each)}


def winner(trials: Sequence[Trial]) -> str:
    """The fastest config of one task, among those that beat the default and lose to it at no M."""
    times = slowest_times(trials)
    ratios = {
        config: [own / default for own, default in zip(each, times[DEFAULT], strict=False)]
        for config, each in (times.items() if DEFAULT in times else ())
    }
    means = {config: statistics.geometric_mean(each) for config, each in ratios.items() if max(each) <= 1}
    return min((each for each in means if means[each] <= _WORTHWHILE), key=means.__getitem__, default=DEFAULT)


def _picks_in(folder: Path, target: Target) -> list[Pick]:
    """The narrowest range of M comes first."""
    tasks: dict[tuple[str, Rows], list[Trial]] = {}
    for trial in read_trials(folder, target):
        tasks.setdefault((trial.kernel, trial.rows), []).append(trial)
    # A task with the default alone says nothing, and must not hide what was shipped.
    picks = [Pick(*task, winner(trials)) for task, trials in tasks.items() if len(slowest_times(trials)) > 1]
    return sorted(picks, key=lambda pick: (pick.rows[1] - pick.rows[0], pick))


@dataclasses.dataclass(frozen=True)
class Records:
    picks: tuple[Pick, ...]  # where they overlap, the first counts

    @staticmethod
    def open(folder: Folder, target: Target) -> "Records":
        if isinstance(folder, Records):
            return folder
        shipped = _shipped(shipped_folder(target), str(target))
        if folder is None:
            return Records(shipped)
        if not isinstance(folder, str | Path):
            raise TypeError(f"records must be the path of a folder, not {type(folder).__name__}")
        if not Path(folder).is_dir():
            raise NotADirectoryError(f"{folder} is not a folder: records takes the work_dir of a tuning run")
        own = _picks_in(Path(folder), target)
        if not own:
            warnings.warn(f"{folder} holds no tuning records for {architecture(target)}", stacklevel=1)
        return Records((*own, *shipped))

    def ranges(self, kernel: str) -> list[tuple[Rows, str]]:
        """Where a config replaces the default, with no overlaps."""
        picks = [pick for pick in self.picks if pick.kernel == kernel]
        edges = sorted({edge for pick in picks for edge in (pick.rows[0], pick.rows[1] + 1)})
        found: list[tuple[Rows, str]] = []
        for low, end in itertools.pairwise(edges):
            config = next((pick.config for pick in picks if pick.rows[0] <= low <= pick.rows[1]), DEFAULT)
            if found and found[-1][1] == config:
                low = found.pop()[0][0]
            found.append(((low, end - 1), config))
        return [each for each in found if each[1] != DEFAULT]

    def for_compiling(self, kernel: Tunable, target: Target, m: int | None) -> list[Variant]:
        """The tuner overrides this, to learn which kernels a program has, and any static M."""
        return self.variants(kernel, target)

    def variants(self, kernel: Tunable, target: Target) -> list[Variant]:
        ranges, tuned = self.ranges(kernel.name), []
        legal = {each.config: each for each in kernel.candidates(target)} if ranges else {}
        for (low, high), config in ranges:
            if config in legal:
                schedule = f"{legal[config].schedule}, tuned"
                tuned.append(dataclasses.replace(legal[config], schedule=schedule, min_m=low, max_m=high))
            else:
                warnings.warn(f"{kernel.name} cannot use its record {config!r}: tune it again", stacklevel=1)
        return tuned + kernel.default(target)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """For what is compiled inside. TVM's passes lie between, and would not hand on an argument."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


UNTUNED = Records(())  # for benchmarks of the default pick
_in_use: contextvars.ContextVar[Records | None] = contextvars.ContextVar("records", default=None)


def shipped_folder(target: Target) -> Path:
    """Cards of one architecture differ in their SMs, and a tile that fills one leaves another idle."""
    return SHIPPED / f"{sm_count()}-sms" if is_cuda(target) else SHIPPED


@functools.cache
def _shipped(folder: Path, target: str) -> tuple[Pick, ...]:
    return tuple(_picks_in(folder, Target(target)))


def _current(target: Target) -> Records:
    return _in_use.get() or Records.open(None, target)


def variants(kernel: Tunable, target: Target, m: int | None = None) -> list[Variant]:
    return _current(target).for_compiling(kernel, target, m)


def choices(op: Operator, target: Target, m: int | None = None) -> list[Choice]:
    return choices_among(str(op), _current(target).variants(TunableOperator(op), target), m)
