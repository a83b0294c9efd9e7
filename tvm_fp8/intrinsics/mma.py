"""A warp's matrix multiply, and the instructions that feed it.

A step is the four registers of an operand that one instruction takes, in ldmatrix's order: the first
half of its K in rows 0 to 7, the same in rows 8 to 15, and then the second half in each.
"""

from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from .ptx import PTX_TYPES, emit, register

ROWS = 16
# The K of one FP8 instruction, or of two 16-bit ones.
DEPTH = 32
CHUNK_BYTES = 16

Step = Sequence[ir.Expr]


def instruction(a_dtype: str, b_dtype: str, sums: str = "f32") -> str:
    depth = DEPTH if a_dtype.startswith("float8") else DEPTH // 2
    return f"mma.sync.aligned.m16n8k{depth}.row.col.{sums}.{PTX_TYPES[a_dtype]}.{PTX_TYPES[b_dtype]}.{sums}"


def short_name(name: str) -> str:
    return name.replace("sync.aligned.", "").replace("row.col.", "").rpartition(".")[0]


def multiply(name: str, sums: Sequence[ir.Expr], a: Step, b: Step) -> None:
    """Adds a @ b.T to a 16 x 16 tile, in place. `sums` is eight float32, or four pairs of float16."""
    size = len(sums) // 2
    for half in range(2):
        mine = sums[half * size : (half + 1) * size]
        emit(name, *mine, *a, b[half], b[half + 2], *mine)


def steps_from_rows(upper: Sequence[ir.Expr], lower: Sequence[ir.Expr]) -> list[Step]:
    """Makes steps of the registers that a lane holds of its two rows, each in the order of K."""
    return [[upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in range(0, len(upper), 2)]


def ldmatrix_source(lane: Any, is_b: bool) -> tuple[Any, Any]:
    """The row and byte of a tile, 16 by 32 bytes, whose address this lane gives.

    Both instructions use consecutive registers, so B is loaded in its own order, which saves moving them.
    """
    lower, second = (lane // ROWS, lane // 8 % 2) if is_b else (lane // 8 % 2, lane // ROWS)
    return lower * 8 + lane % 8, second * CHUNK_BYTES


def ldmatrix(pointer: ir.Expr, is_b: bool, transposes: bool = False) -> list[ir.Expr]:
    words = [register("uint32") for _ in range(4)]
    emit(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposes else ''}.shared.b16", *words, pointer)
    return words[0::2] + words[1::2] if is_b else words


def _access(verb: str, space: str, count: int) -> str:
    return f"{verb}.{space}{f'.v{count}' if count > 1 else ''}.b32"


def load_words(space: str, words: Sequence[ir.Expr], pointer: ir.Expr) -> None:
    emit(_access("ld", space, len(words)), *words, pointer)


def store_words(space: str, pointer: ir.Expr, words: Sequence[ir.Expr]) -> None:
    emit(_access("st", space, len(words)), pointer, *words)


def copy_async(into: ir.Expr, source: ir.Expr, size: int, exists: ir.Expr) -> None:
    """Starts a copy of 4, 8 or 16 bytes to shared memory, or of zeros if the source does not exist."""
    cache = "cg" if size == CHUNK_BYTES else "ca"
    emit(f"cp.async.{cache}.shared.global", into, source, size, T.Select(exists, T.uint32(size), T.uint32(0)))
