"""What follows a sum. An epilogue lists what it loads, and each family of kernels loads that its own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tvm import ir, tirx

from ...lowering.casts import encode
from ...lowering.lanes import reinterpret
from ...numerics.formats import BUILT_IN
from .formula import OPERATIONS, Operations
from .tensors import FLOAT_DTYPES, Tensors


@dataclass(frozen=True, eq=False)
class Load:
    """A tensor of floats that an epilogue reads, within its bounds for every element of the output.

    A "row" or "column" vector, such as a scale or a bias, has one value for each row or column of the
    output, and a kernel may fetch it while it multiplies. An "auxiliary" tensor, such as a residual, is
    read when its element is finished.
    """

    name: str  # of the tensor
    kind: Literal["row", "column", "auxiliary"]
    index: Callable[[Any, Any, Any], Any]  # takes a batch, a row and a column
    # Whether an auxiliary tensor changes down a column, and along a row. Along a row it is contiguous.
    by_row: bool = True
    by_column: bool = True
    is_dense: bool = False  # it has the output's shape and order, and is as well aligned


class Element(NamedTuple):
    """One element of the output, as an epilogue gets it."""

    tensors: Tensors
    batch: Any
    row: Any
    column: Any
    total: ir.Expr
    loaded: Mapping[Load, ir.Expr]  # as float32
    operations: Operations
    second_total: ir.Expr | None = None  # in a gated GEMM, the sum from the second half of B


@dataclass(frozen=True)
class Epilogue:
    """It writes the tensor "out", which is dense in the order batch, row, column."""

    dtype: str
    loads: tuple[Load, ...]
    compute: Callable[[Element], ir.Expr]  # gives float32, which the store rounds, or else `dtype`
    is_affine: bool = False  # it only scales and shifts, and so needs few registers
    stores_codes: bool = False  # `dtype` is e4m3 or e5m2, and the store encodes float32 to it
    divisor: Load | None = None  # one of its row vectors: the one scale that the store then divides by

    def of_kind(self, kind: str) -> list[Load]:
        return [each for each in self.loads if each.kind == kind]

    @property
    def stores_floats(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    def evaluate(self, tensors: Tensors, batch: Any, row: Any, column: Any, total: ir.Expr) -> ir.Expr:
        """The value to store, by plain loads."""
        loaded = {
            each: tensors[each.name][each.index(batch, row, column)].astype("float32") for each in self.loads
        }
        value = self.compute(Element(tensors, batch, row, column, total, loaded, OPERATIONS))
        if self.stores_codes:
            return encode(value / loaded[self.divisor] if self.divisor else value, BUILT_IN[self.dtype])
        return rounded(value, self.dtype) if str(value.ty.dtype) == "float32" else value


def rounded(value: ir.Expr, dtype: str) -> ir.Expr:
    if dtype == "bfloat16":  # TVM's rounding carries a NaN's payload over into its sign
        nan = reinterpret("float32", tirx.const(0x7FC00000, "uint32"))
        value = tirx.Select(tirx.isnan(value), nan, value)
    return value.astype(dtype)
