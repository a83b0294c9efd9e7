"""Gives a matmul or a convolution the best of our kernels for the target, also as a dlight rule."""

import zlib

from tvm import s_tir, tirx
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ...lowering.paths import Path
from ...lowering.targets import is_cuda, resolve_target
from ..core import records
from ..core.selection import Choice, choices_among
from ..core.variant import Variant
from .sums import NotAMatmul, read_sum
from .user_convolution import UserConvolution
from .user_matmul import UserMatmul

# On the root block of a function whose config a MetaSchedule trace has chosen.
CHOSEN = "tvm_fp8.config_number"


def config_number(variant: Variant) -> int:
    """A trace can sample only numbers. Unlike a place in a list, this one outlasts a release."""
    return zlib.crc32(variant.config.encode()) >> 1


def recognised(func: tirx.PrimFunc, cast: Path | None) -> UserMatmul:
    """Raises NotAMatmul for a function that is neither a matmul nor a convolution."""
    found = read_sum(func)
    return (UserMatmul if len(found.reduced) == 1 else UserConvolution)(func, found, cast)


def schedule_matmul(
    func: tirx.PrimFunc, target: Target, cast: Path | None, name: str
) -> tuple[tirx.PrimFunc, list[Choice]]:
    """Raises NotAMatmul for any other function."""
    matmul = recognised(func, cast)
    number = func.body.block.annotations.get(CHOSEN)
    if number is None:
        variants = records.variants(matmul, target, matmul.static_sizes)
    elif not (variants := [each for each in matmul.candidates(target) if config_number(each) == int(number)]):
        raise ValueError(
            f"{name} was tuned to a config that this target or cast does not have: tune it again"
        )
    return matmul.function(variants), choices_among(name, matmul, variants, matmul.static_sizes, target)


class MatmulRule(ScheduleRule):
    """For `dlight.ApplyDefaultSchedule`. Build its result with `tvm_fp8.compile` or our pipeline."""

    def __init__(self, cast: Path | None = None) -> None:
        self._cast = cast

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        if not is_cuda(target) or not func.attrs.get("s_tir"):
            return None
        try:
            return s_tir.Schedule(schedule_matmul(func, resolve_target(target), self._cast, "main")[0])
        except NotAMatmul:
            return None
