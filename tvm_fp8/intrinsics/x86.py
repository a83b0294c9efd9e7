"""x86's byte shuffle, and its products of bfloat16 pairs: AVX-512's on vectors, and AMX's on tiles.

A pair is one 32-bit word, which is handled as a float32 so that TVM never sees a bfloat16.
"""

from contextlib import AbstractContextManager
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ..lowering.lanes import ON_THE_STACK

TILE = 16  # rows, and words in each
_TILES, _WORD_BYTES = 8, 4
_ARCH_PRCTL, _ASK_FOR_STATE, _TILE_DATA = 158, 0x1023, 18
_DOT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @tvm_fp8_dot(<16 x float> %sums, <16 x float> %a, <16 x float> %b) {
  %x = bitcast <16 x float> %a to <32 x bfloat>
  %y = bitcast <16 x float> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}
"""


def with_dots() -> AbstractContextManager:
    """`dot` works inside this."""
    return T.attr(0, "pragma_import_llvm", _DOT)


def dot(sums: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tirx.call_pure_extern("float32x16", "tvm_fp8_dot", sums, a, b)


def look_up(table: ir.Expr, indices: ir.Expr) -> ir.Expr:
    """AVX2's shuffle of 32 bytes. Each half of the indices reads its own half of the table."""
    return tirx.call_llvm_pure_intrin("uint8x32", "llvm.x86.avx2.pshuf.b", table, indices)


def may_use_tiles() -> ir.Expr:
    """Linux kills a process that uses them without having asked, and some sandboxes refuse."""
    arguments = (tirx.const(each, "int64") for each in (_ARCH_PRCTL, _ASK_FOR_STATE, _TILE_DATA))
    return tirx.call_extern("int64", "syscall", *arguments) == 0


def _emit(name: str, *operands: Any) -> None:
    """An operand that is a Python integer is the number of a tile."""
    arguments = (tirx.const(each, "int8") if isinstance(each, int) else each for each in operands)
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments))


def configure_tiles() -> None:
    """Sets the shape of this thread's tiles, which another library may have changed."""
    fields = [1, *[0] * 15, *[TILE * _WORD_BYTES, 0] * _TILES, *[0] * 16, *[TILE] * _TILES, *[0] * 8]
    config = T.alloc_buffer((len(fields),), "uint8", layout=None, annotations=ON_THE_STACK)
    for index, value in enumerate(fields):
        T.buffer_store(config, T.uint8(value), [index])
    _emit("ldtilecfg", T.address_of(config[0]))


def release_tiles() -> None:
    _emit("tilerelease")


def _rows(buffer: ir.Var, index: Any, pitch: int) -> tuple[ir.Expr, ir.Expr]:
    return T.address_of(buffer[index]), tirx.const(pitch * _WORD_BYTES, "int64")


def load_tile(tile: int, buffer: ir.Var, index: Any, pitch: int, is_reused: bool = True) -> None:
    _emit("tileloadd64" if is_reused else "tileloaddt164", tile, *_rows(buffer, index, pitch))


def store_tile(tile: int, buffer: ir.Var, index: Any, pitch: int) -> None:
    _emit("tilestored64", tile, *_rows(buffer, index, pitch))


def multiply_tiles(sums: int, a: int, b: int) -> None:
    """sums[i, j] gains the product of the pairs a[i, k] and b[k, j], for each k."""
    _emit("tdpbf16ps", sums, a, b)
