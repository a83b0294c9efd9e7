"""Says which variant runs for which sizes, as `explain` shows it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import tvm
from tvm import tirx
from tvm.target import Target

from ...lowering.targets import is_cuda
from .operator import Operator
from .resources import Resources, resources_of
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
    config: str = ""  # as `tune` spells it, for a kernel of ours

    @functools.cached_property
    def _resources(self) -> Resources | None:
        if (kernel := vars(self).get("_kernel")) is None:
            return None
        return resources_of(kernel[0] if isinstance(kernel[0], tirx.PrimFunc) else kernel[0](), kernel[1])

    @property
    def registers(self) -> int | None:
        return self._resources and self._resources.registers

    @property
    def spilled_bytes(self) -> int | None:
        return self._resources and self._resources.spilled_bytes

    @property
    def shared_bytes(self) -> int | None:
        return self._resources and self._resources.shared_bytes

    def __reduce__(self) -> tuple:
        return Choice, astuple(self)


def with_kernel(choice: Choice, func: tirx.PrimFunc | Callable[[], tirx.PrimFunc], target: Target) -> Choice:
    """Tells a choice what to compile if it is asked for its resources."""
    vars(choice)["_kernel"] = (func, target) if is_cuda(target) else None
    return choice


@functools.cache
def sm_count() -> int:
    """The SMs of this machine's GPU. They decide speed alone: a kernel is right with any number."""
    device = tvm.cuda()
    return device.multi_processor_count if device.exist else _H100_SMS


def describe_range(low: int, high: int, name: str = "M") -> str:
    return f"{name} = {low}" if low == high else f"{low} <= {name} <= {high}"


def describe_ranges(names: Sequence[str], ranges: Sequence[Range]) -> list[str]:
    return [describe_range(*each, name) for name, each in zip(names, ranges, strict=False) if each != ANY]


def choices_among(
    kernel: str,
    op: Operator,
    variants: Sequence[Variant],
    static: Sequence[int | None],
    target: Target,
    function: Callable[[Sequence[Variant]], tirx.PrimFunc] | None = None,
) -> list[Choice]:
    """The variants that can run. `static` holds each free size, or None where it is symbolic.

    `function` makes their kernels, where the operator's own does not.
    """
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
            choice = Choice(
                kernel, where, variant.schedule, variant.instruction, variant.declined, variant.config
            )
            found.append(with_kernel(choice, functools.partial(function or op.function, [variant]), target))
    return found
