"""Decides how a problem's operands reach the tensor cores, exactly, on one path."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ....intrinsics import mma
from ....lowering.paths import FP8_CAPABILITY, Path, check_path, why_not_for
from ....numerics import codec
from ....numerics.formats import BUILT_IN, NATIVE, Format
from ..problem import Problem, Side

TILE_K = 2 * mma.DEPTH
# Here an FP8 mma becomes a cast in registers and a 16-bit mma, which the register path does better.
_CAST_BY_THE_ASSEMBLER = range(90, 120)


def _numbers(fmt: Format) -> np.ndarray:
    values = codec.decode(np.arange(len(fmt.values) or 1 << fmt.bits), fmt)
    return values[np.isfinite(values)]


@functools.cache
def holds(wide: Format | None, fmt: Format | None) -> bool:
    """Whether a cast from `fmt` to `wide` is exact. None stands for float32."""
    if wide is None or fmt is None:
        return wide is None
    return wide == fmt or (
        wide.special == "ieee" and wide.bits >= 16 and bool(np.isin(_numbers(fmt), _numbers(wide)).all())
    )


@functools.cache
def _terms_of(fmt: Format | None, dtype: str) -> int:
    """How many values of a 16-bit dtype add up to each of the format's. Three bfloat16 hold any float32."""
    if holds(BUILT_IN[dtype], fmt):
        return 1
    return 3 if fmt is None or (_numbers(fmt).view(np.uint32) & 0xFF).any() else 2


def folds_scale(side: Side) -> bool:
    """Whether the scale changes within one instruction, so that each value must be multiplied by it."""
    return bool(side.scale_span and side.scale_span % mma.DEPTH)


def is_plain_fp8(side: Side) -> bool:
    return side.format in NATIVE and not folds_scale(side)


@dataclass(frozen=True)
class Plan:
    problem: Problem
    path: Path
    capability: int
    declined: str = ""  # why not a faster path

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.problem.a, self.problem.b

    @functools.cached_property
    def wide_dtype(self) -> str:
        fits = all(not folds_scale(side) and holds(BUILT_IN["float16"], side.format) for side in self.sides)
        return "float16" if fits else "bfloat16"

    @property
    def instruction(self) -> str:
        if self.path == "native":
            return mma.instruction(*(side.format.name for side in self.sides if side.format))
        return mma.instruction(self.wide_dtype, self.wide_dtype)

    def terms(self, side: Side) -> int:
        return 3 if folds_scale(side) else _terms_of(side.format, self.wide_dtype)

    def is_wide(self, side: Side) -> bool:
        """Whether it is already what the 16-bit instruction takes."""
        return side.format == BUILT_IN[self.wide_dtype] and not folds_scale(side)

    def is_decoded(self, side: Side) -> bool:
        """Whether it goes through float32."""
        return not self.is_wide(side) and not is_plain_fp8(side)

    def shared_item_bytes(self, side: Side) -> int:
        return 1 if is_plain_fp8(side) and self.path != "shared" else 2

    def is_copied_as_is(self, side: Side) -> bool:
        """Whether shared memory holds the same bits as global memory."""
        return self.shared_item_bytes(side) == 1 or self.is_wide(side)

    @property
    def period(self) -> int | None:
        """The K after which the tensor core's sums are scaled and added in float32. None is never.

        Its additions truncate: a little for 16-bit operands, and to about 14 bits for FP8 on Ada.
        """
        spans = [side.scale_span for side in self.sides if side.scale_span and not folds_scale(side)]
        loses_bits = self.path == "native" or any(map(self.is_decoded, self.sides))
        return (
            math.gcd(TILE_K, *spans)
            if spans or (loses_bits and self.problem.accumulate == "float32")
            else None
        )


def _why_not(path: Path, sides: tuple[Side, Side]) -> str:
    if reason := why_not_for(path, [side.format for side in sides]):
        return reason
    if path in ("native", "register") and not (all if path == "native" else any)(map(is_plain_fp8, sides)):
        return f"the {path} path needs each scale to span a multiple of {mma.DEPTH} along K"
    return ""


def plan_for(problem: Problem, capability: int) -> Plan:
    """The path that was asked for, or else the best for large M."""
    sides = problem.a, problem.b
    if problem.cast:
        check_path(problem.cast, [side.format for side in sides], capability)
        if reason := _why_not(problem.cast, sides):
            raise ValueError(f"{reason}: use 'shared'")
        return Plan(problem, problem.cast, capability)
    if reason := _why_not("register", sides):
        return Plan(problem, "shared", capability, reason)
    lacks_fp8_mma = capability < FP8_CAPABILITY or capability in _CAST_BY_THE_ASSEMBLER
    if reason := f"sm_{capability} has no FP8 mma of its own" if lacks_fp8_mma else _why_not("native", sides):
        return Plan(problem, "register", capability, reason)
    return Plan(problem, "native", capability)
