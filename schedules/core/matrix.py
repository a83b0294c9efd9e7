"""One operand of a matrix product: how it lies in memory, and the scales that lie inside the sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...lowering.casts import decode
from ...lowering.lanes import constant, convert, splat
from ...numerics.exact import bfloat16_terms
from ...numerics.formats import Format
from ...numerics.scaling import Encoding
from .tensors import Tensors, item_bytes, offset, spaced, unravel


def scale_value(stored: ir.Expr, encoding: Encoding) -> ir.Expr:
    return decode(stored, encoding.scale_format) if encoding.scale_format else stored


def nibble(byte: ir.Expr, k: Any) -> ir.Expr:
    """The code of column k, from the byte that it is packed in."""
    return byte >> (offset(0, 0, k) % 2 * 4).astype("uint8") & tirx.const(15, "uint8")


def _nibbles(packed: ir.Expr) -> ir.Expr:
    """The codes of a vector of such bytes, in their order."""
    wide = convert("uint16", packed)
    apart = (wide | wide << constant(4, "uint16", wide)) & constant(0x0F0F, "uint16", wide)
    return tirx.reinterpret(f"uint8x{2 * wide.ty.dtype.lanes}", apart)


@dataclass(frozen=True)
class ScaleGrid:
    """A tensor with one scale for each block of a matrix that has `k` columns."""

    name: str
    encoding: Encoding
    k: int
    batch_rows: int = 0  # the matrices of a batch lie one after another, and a block may span two
    row_alignment: int = 0  # tiles start at multiples of their height, and if it is given, of this instead

    @property
    def span(self) -> int:
        """The neighbours along K whose products may be summed before they are scaled."""
        return (self.encoding.block[1] if self.encoding.multiplies_unscaled else None) or 1

    def index(self, row: Any, k: Any) -> ir.Expr:
        down, across = self.encoding.block_of(row, k)
        return offset(down, self.encoding.grid(1, self.k)[1], across)

    def at(self, tensors: Tensors, batch: Any, row: Any, k: Any) -> ir.Expr:
        return scale_value(tensors[self.name][self.index(batch * self.batch_rows + row, k)], self.encoding)

    def along_k(self, tensors: Tensors, row: Any, k: Any, like: ir.Expr) -> ir.Expr:
        """The scales of a vector of neighbours, which starts at a multiple of its lanes."""
        width, lanes = self.encoding.block[1], like.ty.dtype.lanes
        if width is None or width % lanes == 0:
            return splat(self.at(tensors, 0, row, k), like)
        if lanes == 2 * width > 2:  # a few scales, each for a part of the vector
            few = [self.at(tensors, 0, row, k + start) for start in range(0, lanes, width)]
            return tirx.Shuffle([tirx.Broadcast(each, width) for each in few], list(range(lanes)))
        blocks = spaced(offset(0, 0, k), lanes) // width
        return scale_value(tensors[self.name][splat(self.index(row, 0), like) + blocks], self.encoding)


@dataclass(frozen=True)
class ComputedScales:
    """Any expression that a user's program multiplies the elements by."""

    span: int
    at: Callable[[Tensors, Any, Any, Any], ir.Expr]  # takes a batch, a row and k


class BatchAxis(NamedTuple):
    extent: Any
    stride: Any

    @property
    def is_broadcast(self) -> bool:
        return isinstance(self.stride, int) and self.stride == 0


@dataclass(frozen=True, eq=False)
class Matrix:
    """Its rows are those of the output for A, and the output's columns for B."""

    name: str  # of its tensor
    format: Format | None  # None is float32
    strides: tuple[Any, Any]  # from one row to the next, and from one k to the next
    alignment: int  # the bytes to which each contiguous line is aligned
    scales: ScaleGrid | ComputedScales | None = None
    batch: tuple[BatchAxis, ...] = ()
    first_row: Any = 0  # where `index` and `load` start, in its tensor and in its scales
    packed: bool = False  # two neighbours along K share a byte, and the strides count bytes
    factor: float = 1  # a power of two that multiplies its values. A GPU applies A's to B, as it widens that.

    @property
    def dtype(self) -> str:
        return self.format.name if self.format else "float32"

    @property
    def item_bytes(self) -> int:
        return item_bytes(self.format.storage) if self.format else 4

    @property
    def bits(self) -> int:
        """The bits that an element takes in memory."""
        return 4 if self.packed else 8 * self.item_bytes

    def stored(self, k: Any) -> Any:
        """Where column k lies in a row of the tensor."""
        return k // 2 if self.packed else k

    @property
    def transposed(self) -> bool:
        """Whether its lines run across K. If not, it is K-major."""
        return not (isinstance(self.strides[1], int) and self.strides[1] == 1)

    @property
    def scale_span(self) -> int | None:
        return self.scales.span if self.scales else None

    @property
    def scaled_terms(self) -> int:
        """How many bfloat16 values add up to an element times its scale."""
        scale_format = self.scales.encoding.scale_format if isinstance(self.scales, ScaleGrid) else None
        return bfloat16_terms(self.format, *[scale_format] * bool(self.scales))

    @property
    def own_batch_axes(self) -> list[BatchAxis]:
        return [axis for axis in self.batch if not axis.is_broadcast]

    def coordinates(self, batch: Any) -> list[ir.Expr]:
        """Where a batch lies on each of the matrix's own axes."""
        every = unravel(batch, [axis.extent for axis in self.batch])
        return [at for at, axis in zip(every, self.batch, strict=True) if not axis.is_broadcast]

    def index(self, batch: Any, row: Any, k: Any) -> ir.Expr:
        start = sum(map(offset, self.coordinates(batch), (axis.stride for axis in self.own_batch_axes)))
        return offset(self.first_row + row, self.strides[0], offset(self.stored(k), self.strides[1], start))

    def load(self, tensors: Tensors, row: Any, k: Any, lanes: int = 1, along_k: bool = True) -> ir.Expr:
        """Loads neighbours in the first batch as float32, times their scales. See `ScaleGrid.along_k`."""
        stored = tensors[self.name][spaced(self.index(0, row, k), self.stored(lanes), self.strides[along_k])]
        if self.packed:
            stored = _nibbles(stored) if lanes > 1 else nibble(stored, k)
        if self.format and str(stored.ty.dtype).startswith("uint"):
            value = decode(stored, self.format)
        else:
            value = convert("float32", stored)
        if self.factor != 1:
            value = value * constant(self.factor, "float32", value)
        if self.scales is None:
            return value
        assert isinstance(self.scales, ScaleGrid) and along_k
        return value * self.scales.along_k(tensors, self.first_row + row, k, value)
