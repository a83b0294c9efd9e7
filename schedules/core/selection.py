"""Says which variant runs for which sizes, as `explain` shows it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from .operator import Operator
from .tensors import MAX_EXTENT
from .variant import ANY, Range, Variant, reachable

_H100_SMS = 132


@dataclass(frozen=True)
class Choice:
    """The schedule that one kernel got for some values of M, and of any other free size."""

    kernel: str
    rows: str
    schedule: str
    instruction: str
    declined: str = ""  # why a faster schedule was not used


@functools.cache
def sm_count() -> int:
    """Of this machine's GPU. It decides speed alone: a kernel is right on a card with any number."""
    device = tvm.cuda()
    return device.multi_processor_count if device.exist else _H100_SMS


def describe_range(low: int, high: int, name: str = "M") -> str:
    return f"{name} = {low}" if low == high else f"{low} <= {name} <= {high}"


def describe_ranges(names: Sequence[str], ranges: Sequence[Range]) -> list[str]:
    return [describe_range(*each, name) for name, each in zip(names, ranges, strict=False) if each != ANY]


def choices_among(
    kernel: str, op: Operator, variants: Sequence[Variant], static: Sequence[int | None]
) -> list[Choice]:
    """The variants that can run. `static` holds each free size, or None where it is symbolic."""
    sizes = [tirx.Var("size", "int64") if size is None else size for size in static]
    can_run = [variant for variant, _ in reachable(variants, sizes)]
    found, least, name = [], 1, op.sizes[0]
    for variant in variants:
        (low, high), *others = variant.limits or [ANY]
        rest = describe_ranges(op.sizes[1:], others)
        if low > 1 or rest:
            rows = describe_range(low, high, name)
        elif high < least:
            continue  # a tuned one comes first
        elif high < MAX_EXTENT:
            rows = f"{name} <= {high}" if least == 1 else f"{least} <= {name} <= {high}"
            least = high + 1
        elif static[0] and variant.cost:
            rows = describe_range(static[0], static[0], name)
        else:
            rows = f"any {name}" if least == 1 else f"{'some ' if variant.cost else ''}{name} >= {least}"
        if any(variant is each for each in can_run):
            where = ", ".join([rows, *rest])
            found.append(Choice(kernel, where, variant.schedule, variant.instruction, variant.declined))
    return found
