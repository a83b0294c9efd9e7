"""An operator's schedules: those of a user's tuning records, then the shipped ones, then the default."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Union

from tvm.target import Target

from ...lowering.targets import is_cuda
from .operator import Operator
from .selection import Choice, choices_among, sm_count
from .trials import DEFAULT, Trial, architecture, read_trials
from .variant import Range, Ranges, Variant

SHIPPED = Path(__file__).parents[1] / "tuned"
# A smaller gain may be noise, and is not worth one more kernel to compile.
_WORTHWHILE = 0.98

Folder = Union[str, Path, None, "Records"]


class Pick(NamedTuple):
    kernel: str
    ranges: Ranges
    config: str


def slowest_times(trials: Sequence[Trial]) -> dict[str, tuple[float, ...]]:
    """The times of each config of one task.

    A config counts as its worst trial at each size, and is left out if any trial failed.
    """
    times: dict[str, list[tuple[float, ...]]] = {}
    for trial in trials:
        times.setdefault(trial.config, []).append(trial.seconds)
    return {config: tuple(map(max, zip(*each, strict=False))) for config, each in times.items() if all(each)}


def winner(trials: Sequence[Trial]) -> str:
    """The fastest config of one task, among those that beat the default and lose to it at no size."""
    times = slowest_times(trials)
    ratios = {
        config: [own / default for own, default in zip(each, times[DEFAULT], strict=False)]
        for config, each in (times.items() if DEFAULT in times else ())
    }
    means = {config: statistics.geometric_mean(each) for config, each in ratios.items() if max(each) <= 1}
    return min((each for each in means if means[each] <= _WORTHWHILE), key=means.__getitem__, default=DEFAULT)


def _picks_in(folder: Path, target: Target, is_shipped: bool = False) -> list[Pick]:
    """The pick that covers the fewest sizes comes first."""
    tasks: dict[tuple[str, Ranges], list[Trial]] = {}
    for trial in read_trials(folder, target, is_shipped):
        tasks.setdefault((trial.kernel, trial.ranges), []).append(trial)
    # A task with the default alone says nothing, and must not hide what was shipped.
    picks = [Pick(*task, winner(trials)) for task, trials in tasks.items() if len(slowest_times(trials)) > 1]
    return sorted(picks, key=lambda pick: (math.prod(high - low + 1 for low, high in pick.ranges), pick))


def _disjoint(picks: Sequence[tuple[Ranges, str]]) -> list[tuple[Ranges, str]]:
    """Cuts the first size into slabs in which no pick starts or ends, and each slab likewise by the rest."""
    if not picks or not picks[0][0]:
        return [pick for pick in picks[:1] if pick[1] != DEFAULT]
    edges = sorted({edge for ranges, _ in picks for edge in (ranges[0][0], ranges[0][1] + 1)})
    slabs: list[tuple[Range, list[tuple[Ranges, str]]]] = []
    for low, end in itertools.pairwise(edges):
        inside = _disjoint(
            [(ranges[1:], config) for ranges, config in picks if ranges[0][0] <= low <= ranges[0][1]]
        )
        if slabs and slabs[-1][1] == inside:
            low = slabs.pop()[0][0]
        slabs.append(((low, end - 1), inside))
    return [((first, *rest), config) for first, inside in slabs for rest, config in inside]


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

    def ranges(self, op: Operator) -> list[tuple[Ranges, str]]:
        """Where a config replaces the default, with no overlaps."""
        wanted = op.key, len(op.sizes)
        return _disjoint(
            [(ranges, config) for key, ranges, config in self.picks if (key, len(ranges)) == wanted]
        )

    def for_compiling(self, op: Operator, target: Target, static: Sequence[int | None]) -> list[Variant]:
        """The tuner overrides this, to learn which operators a program has, and their static sizes."""
        return self.variants(op, target)

    def variants(self, op: Operator, target: Target) -> list[Variant]:
        picked, tuned = self.ranges(op), []
        legal = {each.config: each for each in op.candidates(target)} if picked else {}
        for ranges, config in picked:
            if config in legal and legal[config].takes(ranges):
                schedule = f"{legal[config].schedule}, tuned"
                tuned.append(dataclasses.replace(legal[config], schedule=schedule, limits=ranges))
            else:
                warnings.warn(f"{op.title} cannot use its record {config!r}: tune it again", stacklevel=1)
        return tuned + op.variants(target)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Applies the records to what is compiled inside. TVM's passes would not hand on an argument."""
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
    return tuple(_picks_in(folder, Target(target), is_shipped=True))


def _current(target: Target) -> Records:
    return _in_use.get() or Records.open(None, target)


def variants(op: Operator, target: Target, static: Sequence[int | None]) -> list[Variant]:
    """The variants of a kernel that is being compiled.

    `static` holds each free size, or None where it is symbolic.
    """
    return _current(target).for_compiling(op, target, static)


def choices(op: Operator, target: Target, *static: int | None) -> list[Choice]:
    return choices_among(str(op), op, _current(target).variants(op, target), static, target)
