"""Decides how a GEMM's operands reach the tensor cores, exactly, on one path."""

import functools
import math
from dataclasses import dataclass

from ....intrinsics import mma
from ....lowering.paths import FP8_CAPABILITY, Path, check_path, why_not_for
from ....numerics.exact import bfloat16_terms, holds
from ....numerics.formats import BUILT_IN, NATIVE
from ...core.matrix import Matrix
from ..problem import Gemm

TILE_K = 2 * mma.DEPTH
# Here an FP8 mma becomes a cast in registers and a 16-bit mma, which the register path does better.
_CAST_BY_THE_ASSEMBLER = range(90, 120)


def folds_scale(matrix: Matrix) -> bool:
    """Whether the scale changes within one instruction, so that each value must be multiplied by it."""
    return bool(matrix.scale_span and matrix.scale_span % mma.DEPTH)


def is_plain_fp8(matrix: Matrix) -> bool:
    return matrix.format in NATIVE and not folds_scale(matrix)


@dataclass(frozen=True)
class Plan:
    gemm: Gemm
    path: Path
    capability: int
    declined: str = ""  # why not a faster path

    @property
    def matrices(self) -> tuple[Matrix, Matrix]:
        return self.gemm.a, self.gemm.b

    @functools.cached_property
    def wide_dtype(self) -> str:
        fits = all(
            not folds_scale(matrix) and holds(BUILT_IN["float16"], matrix.format) for matrix in self.matrices
        )
        return "float16" if fits else "bfloat16"

    @property
    def instruction(self) -> str:
        if self.path == "native":
            return mma.instruction(*(matrix.format.name for matrix in self.matrices if matrix.format))
        return mma.instruction(self.wide_dtype, self.wide_dtype)

    def terms(self, matrix: Matrix) -> int:
        """How many 16-bit values add up to each value of the matrix."""
        if folds_scale(matrix):
            return matrix.scaled_terms
        return 1 if holds(BUILT_IN[self.wide_dtype], matrix.format) else max(2, bfloat16_terms(matrix.format))

    def is_wide(self, matrix: Matrix) -> bool:
        """Whether it is already what the 16-bit instruction takes."""
        return matrix.format == BUILT_IN[self.wide_dtype] and not folds_scale(matrix)

    def is_decoded(self, matrix: Matrix) -> bool:
        """Whether it goes through float32."""
        return not self.is_wide(matrix) and not is_plain_fp8(matrix)

    def shared_item_bytes(self, matrix: Matrix) -> int:
        return 1 if is_plain_fp8(matrix) and self.path != "shared" else 2

    def is_copied_as_is(self, matrix: Matrix) -> bool:
        """Whether shared memory holds the same bits as global memory."""
        return self.shared_item_bytes(matrix) == 1 or self.is_wide(matrix)

    @property
    def period(self) -> int | None:
        """The K after which the tensor core's sums are scaled and added in float32. None is never.

        Its additions truncate: a little for 16-bit operands, and to about 14 bits for FP8 on Ada.
        """
        spans = [
            matrix.scale_span for matrix in self.matrices if matrix.scale_span and not folds_scale(matrix)
        ]
        loses_bits = self.path == "native" or any(map(self.is_decoded, self.matrices))
        return (
            math.gcd(TILE_K, *spans) if spans or (loses_bits and self.gemm.accumulate == "float32") else None
        )


def _why_not(path: Path, matrices: tuple[Matrix, Matrix]) -> str:
    if reason := why_not_for(path, [matrix.format for matrix in matrices]):
        return reason
    if path in ("native", "register") and not (all if path == "native" else any)(map(is_plain_fp8, matrices)):
        return f"the {path} path needs each scale to span a multiple of {mma.DEPTH} along K"
    return ""


def plan_for(gemm: Gemm, capability: int) -> Plan:
    """The path that was asked for, or else the best for large M."""
    matrices = gemm.a, gemm.b
    if gemm.cast:
        check_path(gemm.cast, [matrix.format for matrix in matrices], capability)
        if reason := _why_not(gemm.cast, matrices):
            raise ValueError(f"{reason}: use 'shared'")
        return Plan(gemm, gemm.cast, capability)
    if reason := _why_not("register", matrices):
        return Plan(gemm, "shared", capability, reason)
    lacks_fp8_mma = capability < FP8_CAPABILITY or capability in _CAST_BY_THE_ASSEMBLER
    if (
        reason := f"sm_{capability} has no FP8 mma of its own"
        if lacks_fp8_mma
        else _why_not("native", matrices)
    ):
        return Plan(gemm, "register", capability, reason)
    return Plan(gemm, "native", capability)
