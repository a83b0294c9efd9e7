"""From q, k and v in global memory to the 16-bit pairs that mma multiplies, with no loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics import floats, widen
from ....intrinsics.mma import CHUNK_BYTES, load_words
from ....intrinsics.ptx import assign, bind, emit, permute_bytes, register
from ....lowering.casts import decode
from ....lowering.paths import FP8_CAPABILITY
from ....numerics.exact import holds
from ....numerics.formats import BUILT_IN, NATIVE, Format
from ...core.tensors import FLOAT_DTYPES, ceil_div, item_bytes, offset

Terms = list[list[ir.Expr]]  # pairs, for each of the terms that add up to the values, the largest first


def term_count(fmt: Format | None, dtype: str) -> int:
    """How many values of the dtype add up to one of the format that lies within the dtype's range."""
    bits = 24 if fmt is None or fmt.values else fmt.mantissa_bits + 1
    return 1 if holds(BUILT_IN[dtype], fmt) else ceil_div(bits, BUILT_IN[dtype].mantissa_bits + 1)


def split(values: Sequence[ir.Expr], dtype: str, count: int) -> Terms:
    """Each term is what the ones before left over, rounded."""
    terms = [floats.pack(values, dtype)]
    for _ in range(count - 1):
        taken = [value for word in terms[-1] for value in floats.unpack(word, dtype)]
        values = [bind(value - part) for value, part in zip(values, taken, strict=True)]
        terms.append(floats.pack(values, dtype))
    return terms


@dataclass(frozen=True)
class Operand:
    """A lane reads it in runs of neighbours along a row."""

    format: Format | None  # None is float32
    width: int
    capability: int

    @property
    def item_bytes(self) -> int:
        return item_bytes(self.format.storage) if self.format else 4

    @property
    def dtype(self) -> str:
        """The dtype that it is multiplied in."""
        return "float16" if holds(BUILT_IN["float16"], self.format) else "bfloat16"

    @property
    def terms(self) -> int:
        return term_count(self.format, self.dtype)

    def registers(self, count: int) -> list[ir.Expr]:
        return [register("uint32") for _ in range(count * self.item_bytes // 4)]

    def pointer(self, buffer: ir.Var, row: Any, column: Any) -> ir.Expr:
        return buffer.ptr_to([offset(row, self.width, column)])

    def read(self, words: Sequence[ir.Expr], buffer: ir.Var, row: Any, column: Any) -> None:
        """Fills the words. Past the row's end it repeats the last elements."""
        size = self.item_bytes
        unit = math.gcd(CHUNK_BYTES, self.width * size, 4 * len(words))
        unit = unit if unit >= 4 else size
        for byte in range(0, 4 * len(words), unit):
            pointer = self.pointer(buffer, row, T.min(column + byte // size, self.width - unit // size))
            if unit >= 4:
                load_words("global", words[byte // 4 : (byte + unit) // 4], pointer)
                continue
            code, word = register("uint16"), words[byte // 4]
            emit(f"ld.global.u{8 * unit}", code, pointer)
            assign(word, (word if byte % 4 else T.uint32(0)) | (code.astype("uint32") << byte % 4 * 8))

    def values(self, words: Sequence[ir.Expr]) -> list[ir.Expr]:
        if self.format is None:
            return [T.reinterpret("float32", word) for word in words]
        if self.format.name in FLOAT_DTYPES:
            return [value for word in words for value in floats.unpack(word, self.format.name)]
        codes = (word >> 8 * byte for word in words for byte in range(0, 4, self.item_bytes))
        return [bind(decode(code.astype(self.format.storage), self.format)) for code in codes]

    def pairs(self, words: Sequence[ir.Expr]) -> Terms:
        """Makes pairs of the neighbours in a row."""
        if self.format == BUILT_IN[self.dtype]:
            return [list(words)]
        if self.format and self.format in NATIVE:
            how = self.format.name, self.dtype, self.capability >= FP8_CAPABILITY
            return [[pair for word in words for pair in widen.widen_quad(word, *how)]]
        return split(self.values(words), self.dtype, self.terms)

    def pairs_across(self, first: Sequence[ir.Expr], second: Sequence[ir.Expr]) -> Terms:
        """Pairs each element of one row with the same element of another."""
        both = list(zip(first, second, strict=True))
        if self.item_bytes == 4:
            return self.pairs([word for pair in both for word in pair])
        selectors = (0x5140, 0x7362) if self.item_bytes == 1 else (0x5410, 0x7632)
        return self.pairs([permute_bytes(*pair, selector) for pair in both for selector in selectors])
