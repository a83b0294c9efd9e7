"""What there is to tune in a program: each operator that has a choice, for each range of its free sizes."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from tvm import ir, relax, tirx
from tvm.target import Target

from ..lowering.paths import Path
from ..relax.lower import lower
from ..schedules.core.operator import Operator
from ..schedules.core.records import Records
from ..schedules.core.selection import describe_range
from ..schedules.core.tensors import MAX_EXTENT
from ..schedules.core.variant import Range, Ranges, Variant
from ..schedules.rules.apply import schedule_functions

Wanted = tuple[Operator, Sequence[int | None]]  # with each free size, or None where it is symbolic


@dataclasses.dataclass(frozen=True)
class Task:
    op: Operator
    ranges: Ranges

    @property
    def points(self) -> list[tuple[int, ...]]:
        """The sizes that are timed: the least of every range, the middle, and the greatest."""
        return sorted(set(zip(*((low, (low + high) // 2, high) for low, high in self.ranges), strict=True)))

    def describe(self, point: Sequence[int]) -> str:
        return ", ".join(map(describe_range, point, point, self.op.sizes))

    @property
    def title(self) -> str:
        """Names the operator and every range but that of the rows."""
        others = zip(self.ranges[1:], self.op.sizes[1:], strict=True)
        return ", ".join([self.op.title, *(describe_range(*each, name) for each, name in others)])

    def space(self, target: Target) -> dict[str, Variant]:
        """Leaves out tiles that would be mostly empty, or that would read the weights over and over."""
        every = [each for each in self.op.candidates(target) if each.takes(self.ranges)]
        low, high = self.ranges[0]
        tiles = [each.tile_m for each in every]
        return {
            each.config: each
            for each in every
            if min(low / 16, max(tiles) / 2) <= each.tile_m <= max(4 * high, min(tiles))
        }

    def __str__(self) -> str:
        return f"{self.title}, {describe_range(*self.ranges[0], self.op.sizes[0])}"


def check_rows(rows: Any) -> list[Range]:
    ranges = []
    for each in rows if isinstance(rows, Iterable) else [rows]:
        ends = tuple(each) if isinstance(each, tuple | list) else (each, each)
        are_numbers = len(ends) == 2 and all(isinstance(end, numbers.Integral) for end in ends)
        if not (are_numbers and 1 <= ends[0] <= ends[1] <= MAX_EXTENT):
            raise ValueError(
                f"rows takes values of M from 1 to {MAX_EXTENT}, or pairs (low, high), not {each!r}"
            )
        ranges.append((int(ends[0]), int(ends[1])))
    if not ranges:
        raise ValueError("rows is empty: leave it out to tune the usual ranges of M")
    return ranges


@dataclasses.dataclass(frozen=True)
class _Collector(Records):
    """Notes each operator that a compilation asks for, and gives it an empty kernel, which builds at once."""

    wanted: list[Wanted]

    def for_compiling(self, op: Operator, target: Target, static: Sequence[int | None]) -> list[Variant]:
        op.variants(target)  # which refuses what no kernel of ours takes
        self.wanted.append((op, static))
        return [Variant("none", "none", lambda _: tirx.PrimFunc([], tirx.Evaluate(0)))]


def kernels_in(mod: ir.IRModule, target: Target, cast: Path | None) -> list[Wanted]:
    collector = _Collector((), [])
    is_relax = any(isinstance(func, relax.Function) for func in mod.functions.values())
    with collector.in_use():
        (lower if is_relax else schedule_functions)(mod, target, cast)
    return collector.wanted


def tasks_for(wanted: Iterable[Wanted], target: Target, rows: list[Range] | None) -> list[Task]:
    """Operators with one key are tuned once. `rows` replaces the ranges of their first free size."""
    tasks: dict[tuple[str, Ranges], Task] = {}
    for op, static in wanted:
        is_empty = 0 in static or any(0 in shape for shape, _ in op.unit_operands.values())
        if is_empty or len(op.candidates(target)) < 2:
            continue
        first, *others = op.tuning_ranges(target)
        buckets = zip(static, [rows or first, *others], strict=True)
        for ranges in itertools.product(*([(size, size)] if size else each for size, each in buckets)):
            tasks[op.key, ranges] = Task(op, ranges)
    return [tasks[key] for key in sorted(tasks)]
