"""`tensor_intrins`: which TensorIntrins, dtypes and layouts make up each path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..lowering.paths import FP8_CAPABILITY, Path, check_path
from ..lowering.targets import TargetLike, compute_capability, is_cuda, resolve_target
from ..numerics.formats import NATIVE, get_format
from . import tensorize, tensorize_wgmma, wgmma
from .layouts import PAIRS, QUADS, Fragment
from .mma import DEPTH, ROWS

_FP8 = [fmt.name for fmt in NATIVE]
_SIXTEEN = ("float16", "bfloat16")


@dataclass(frozen=True)
class Intrinsics:
    """The names of the intrinsics of one path, for C[M, N] += A[M, K] @ B[N, K].T."""

    load_a: str | None  # None for an operand that wgmma reads from shared memory
    load_b: str | None
    fill: str
    multiply: str
    store: str
    stage_a: str | None  # on the shared path, for an FP8 operand
    stage_b: str | None
    a_dtype: str  # the dtype of A's fragments
    b_dtype: str
    # For `transform_layout`: from a row and column to a tile's row and column, a lane and an element.
    operand_layout: Callable[[Any, Any], tuple]
    accumulator_layout: Callable[[Any, Any], tuple]
    shape: tuple[int, int, int] = (ROWS, ROWS, DEPTH)  # M, N and K
    shared_layout: Callable[[Any, Any], tuple] | None = None  # for wgmma's tiles in shared memory


def _tiled(fragment: Fragment, columns: int) -> Callable[[Any, Any], tuple]:
    return lambda i, j: (i // ROWS, j // columns, *fragment.owner(i % ROWS, j % columns))


def _on_wgmma(cast: Path, names: list[str], wide: str, scope: str) -> Intrinsics:
    """Only A can come from registers. B is always read from shared memory, in the dtype of the product."""
    held, holds_a = names if cast == "native" else [wide, wide], cast in ("register", "direct")
    source, depth = "global" if cast == "direct" else scope, tensorize_wgmma.depth_of(held[1])
    stage_a, stage_b = (
        None if name == dtype else tensorize.register_stage(name, dtype, scope, True)
        for name, dtype in zip(names, held, strict=True)
    )
    return Intrinsics(
        load_a=tensorize_wgmma.register_load(names[0], wide, source) if holds_a else None,
        load_b=None,
        fill=tensorize.register_fill("float32", wgmma.ROWS, tensorize_wgmma.COLUMNS),
        multiply=tensorize_wgmma.register_multiply(held[0], held[1], scope, holds_a),
        store=tensorize.register_store("float32", wgmma.ROWS, tensorize_wgmma.COLUMNS),
        stage_a=None if holds_a else stage_a,
        stage_b=stage_b,
        a_dtype=held[0],
        b_dtype=held[1],
        operand_layout=tensorize_wgmma.fragment_layout(depth),
        accumulator_layout=tensorize_wgmma.fragment_layout(tensorize_wgmma.COLUMNS),
        shape=(wgmma.ROWS, tensorize_wgmma.COLUMNS, depth),
        shared_layout=tensorize_wgmma.shared_layout(held[1]),
    )


def tensor_intrins(
    cast: Path,
    a: str = "e4m3",
    b: str = "e4m3",
    *,
    multiply_in: str | None = None,
    accumulate: str = "float32",
    scope: str = "shared.dyn",
    target: TargetLike = None,
    instruction: Literal["mma", "wgmma"] = "mma",
) -> Intrinsics:
    """Registers the TensorIntrins of one path, and gives their names and layouts.

    `a` and `b` are e4m3, e5m2, float16 or bfloat16. FP8 is widened to `multiply_in`: by default the other
    operand's 16-bit dtype, or else float16. `scope` is that of the tiles in shared memory.
    """
    resolved, names = resolve_target(target or "cuda"), [get_format(each).name for each in (a, b)]
    check_path(
        cast,
        [get_format(each) for each in (a, b)],
        compute_capability(resolved) if is_cuda(resolved) else None,
    )
    if scope not in ("shared", "shared.dyn"):
        raise ValueError(f"scope must be 'shared' or 'shared.dyn', not {scope!r}")
    wide = multiply_in or next((name for name in names if name in _SIXTEEN), "float16")
    if wide not in _SIXTEEN or not set(names) <= {*_FP8, wide} or (cast == "native" and multiply_in):
        raise ValueError(f"the {cast} path cannot multiply {names[0]} by {names[1]} in {wide}")
    if accumulate not in ("float32", "float16") or (accumulate, wide) == ("float16", "bfloat16"):
        raise ValueError(f"accumulate must be 'float32', or 'float16' with no bfloat16, not {accumulate!r}")

    if instruction not in ("mma", "wgmma"):
        raise ValueError(f"instruction must be 'mma' or 'wgmma', not {instruction!r}")
    if instruction == "wgmma":
        if (arch := resolved.attrs["arch"]) != "sm_90a":
            raise ValueError(f"wgmma needs the arch sm_90a (Hopper), not {arch}")
        if accumulate != "float32":
            raise ValueError("the wgmma intrinsics accumulate in float32 alone")
        return _on_wgmma(cast, names, wide, scope)

    has_cvt, layout = compute_capability(resolved) >= FP8_CAPABILITY, PAIRS if cast == "shared" else QUADS
    held = names if cast == "native" else [wide, wide]
    sources, source_scope = held if cast == "shared" else names, "global" if cast == "direct" else scope
    loads = [
        tensorize.register_load(sources[is_b], held[is_b], layout, source_scope, has_cvt, is_b)
        for is_b in (False, True)
    ]
    stages = [
        tensorize.register_stage(name, wide, scope, has_cvt) if cast == "shared" and name != wide else None
        for name in names
    ]
    return Intrinsics(
        load_a=loads[0],
        load_b=loads[1],
        fill=tensorize.register_fill(accumulate, ROWS, ROWS),
        multiply=tensorize.register_multiply(held[0], held[1], accumulate, layout),
        store=tensorize.register_store(accumulate, ROWS, ROWS),
        stage_a=stages[0],
        stage_b=stages[1],
        a_dtype=held[0],
        b_dtype=held[1],
        operand_layout=_tiled(layout, DEPTH),
        accumulator_layout=_tiled(PAIRS, ROWS),
    )
