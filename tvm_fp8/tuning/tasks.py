"""What there is to tune in a program: each kernel that has a choice, for each range of M."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

from tvm import ir, relax, tirx
from tvm.target import Target

from ..lowering.paths import Path
from ..lowering.targets import is_cuda
from ..ops.linear import MAX_EXTENT
from ..relax.lower import lower, schedule_functions
from ..schedules.core.operator import Tunable
from ..schedules.core.records import Records
from ..schedules.core.selection import describe_rows
from ..schedules.core.trials import Rows
from ..schedules.core.variant import Variant

Wanted = tuple[Tunable, int | None]  # with its M, if that is static

_CPU_BUCKETS = ((1, 1), (2, 16), (17, 64), (65, 128), (129, 256), (257, 512))
_GPU_BUCKETS = (*_CPU_BUCKETS, (513, 1024), (1025, 2048), (2049, 4096))


@dataclasses.dataclass(frozen=True)
class Task:
    kernel: Tunable
    rows: Rows

    @property
    def sizes(self) -> list[int]:
        """The values of M that are timed."""
        return sorted({*self.rows, sum(self.rows) // 2})

    def space(self, target: Target) -> dict[str, Variant]:
        """Leaves out tiles that would be mostly empty, or that would read the weights over and over."""
        every, (low, high) = self.kernel.candidates(target), self.rows
        tiles = [each.tile_m for each in every]
        return {
            each.config: each
            for each in every
            if min(low / 16, max(tiles) / 2) <= each.tile_m <= max(4 * high, min(tiles))
        }

    def __str__(self) -> str:
        return f"{self.kernel.name}, {describe_rows(*self.rows)}"


def check_rows(rows: Any) -> list[Rows]:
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
    """Notes each kernel that a compilation asks for, and gives it an empty one, which builds at once."""

    wanted: list[Wanted]

    def for_compiling(self, kernel: Tunable, target: Target, m: int | None) -> list[Variant]:
        kernel.default(target)  # which refuses what no kernel of ours takes
        self.wanted.append((kernel, m))
        return [Variant("none", "none", lambda _: tirx.PrimFunc([], tirx.Evaluate(0)))]


def kernels_in(mod: ir.IRModule, target: Target, cast: Path | None) -> list[Wanted]:
    collector = _Collector((), [])
    is_relax = any(isinstance(func, relax.Function) for func in mod.functions.values())
    with collector.in_use():
        (lower if is_relax else schedule_functions)(mod, target, cast)
    return collector.wanted


def tasks_for(wanted: Iterable[Wanted], target: Target, rows: list[Rows] | None) -> list[Task]:
    """Kernels of the same name are tuned once."""
    buckets = rows or (_GPU_BUCKETS if is_cuda(target) else _CPU_BUCKETS)
    tasks: dict[tuple[str, Rows], Task] = {}
    for kernel, m in wanted:
        if m != 0 and all(map(all, kernel.shapes(1))) and len(kernel.candidates(target)) > 1:
            tasks |= {(kernel.name, each): Task(kernel, each) for each in ([(m, m)] if m else buckets)}
    return [tasks[key] for key in sorted(tasks)]
