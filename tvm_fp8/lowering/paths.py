"""The paths by which FP8 reaches a warp's tensor cores, and what each of them needs."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from ..numerics.formats import NATIVE, Format

Path = Literal["register", "shared", "direct", "native"]

# The first GPUs with cvt and mma for FP8.
FP8_CAPABILITY = 89


def check_path(cast: Any, formats: Sequence[Format | None], capability: int | None) -> None:
    """Refuses a path that the operands or the target lack. None stands for float32, and for a CPU."""
    if cast not in get_args(Path):
        raise ValueError(f"cast must be one of {', '.join(map(repr, get_args(Path)))}, not {cast!r}")
    if capability is None:
        raise ValueError(f"cast={cast!r} chooses a path to a GPU's tensor cores, and this is for a CPU")
    if cast == "native" and capability < FP8_CAPABILITY:
        raise ValueError(f"the native path needs sm_89 (Ada) or later, not sm_{capability}: use 'register'")
    if formats and (reason := why_not_for(cast, formats)):
        operands = " by ".join(fmt.name if fmt else "float32" for fmt in formats)
        raise ValueError(f"{reason}, not {operands}: use 'shared'")


def why_not_for(cast: Path, formats: Sequence[Format | None]) -> str:
    if cast == "native" and not all(fmt in NATIVE for fmt in formats):
        return "the native path needs e4m3 or e5m2 on both sides"
    if cast == "register" and not any(fmt in NATIVE for fmt in formats):
        return "the register path needs an operand in e4m3 or e5m2"
    return ""
