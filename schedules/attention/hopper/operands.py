"""The operands that the wgmma kernel takes, and the form in which each reaches the tensor cores."""

from ....intrinsics.wgmma import TILE_K
from ....numerics.formats import NATIVE
from ...core.tensors import item_bytes
from ..problem import AttentionProblem

_MOST_WIDTH, _16_BITS = 256, ("float16", "bfloat16")


def _are_native(problem: AttentionProblem, names: str) -> bool:
    return all(name in problem.encodings and problem.format(name) in NATIVE for name in names)


def in_fp8(problem: AttentionProblem) -> bool:
    return _are_native(problem, "qkv")


def is_widened(problem: AttentionProblem) -> bool:
    """Whether k and v go from FP8 to 16 bits, to meet a plain q."""
    return problem.q in _16_BITS and _are_native(problem, "kv")


def decline(problem: AttentionProblem) -> str:
    if not (in_fp8(problem) or is_widened(problem) or problem.q == problem.k == problem.v in _16_BITS):
        return "wgmma needs q, k and v in e4m3, e5m2 or 16 bits"
    if problem.width > _MOST_WIDTH or problem.width % (16 if in_fp8(problem) else 8):
        return f"TMA and wgmma need a width of a multiple of 16 bytes, up to {_MOST_WIDTH}"
    return "" if problem.scale > 0 else "the wgmma kernel needs a positive scale"


def staged(problem: AttentionProblem) -> str:
    """The names of the operands that a kernel before this one rewrites."""
    return "kv" if problem.page_tokens or is_widened(problem) else "v" if in_fp8(problem) else ""


def dtype_of(problem: AttentionProblem, name: str) -> str:
    """The dtype in shared memory. A widened v is bfloat16, so that the weights can carry its row scales."""
    if is_widened(problem):
        return "bfloat16" if name == "v" else str(problem.q)
    return problem.encodings[name].format.name if problem.encodings else str(problem.q)


def element_bytes(problem: AttentionProblem) -> int:
    return item_bytes(dtype_of(problem, "q"))


def padded_width(problem: AttentionProblem) -> int:
    return max(64, 1 << (problem.width - 1).bit_length())


def tile_keys(problem: AttentionProblem) -> int:
    return TILE_K if in_fp8(problem) or problem.width <= 128 else TILE_K // 2


def has_row_scales(problem: AttentionProblem) -> bool:
    return "row" in (problem.scaling("k"), problem.scaling("v"))
