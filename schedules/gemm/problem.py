"""What the mma kernels multiply: out[batch, row, column] = finish(a[batch, row, :] . b[batch, column, :])."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir

from ...intrinsics.mma import CHUNK_BYTES
from ...lowering.paths import Path
from ...numerics.formats import BUILT_IN, Format
from ...numerics.scaling import Encoding
from ...ops.linear import Accumulate, Linear, item_bytes
from ..core.tensors import Operands, scaled


@dataclass(frozen=True)
class Side:
    """How one operand lies in memory."""

    format: Format | None  # None is float32
    alignment: int  # in bytes, of every line of the matrix
    transposed: bool = False  # its lines run across K
    scale_span: int | None = None  # the neighbours along K that share a scale, if one is inside the sum

    @property
    def item_bytes(self) -> int:
        return item_bytes(self.format.storage) if self.format else 4


@dataclass(frozen=True)
class Problem:
    """All that decides the schedule. M is not part of it."""

    a: Side
    b: Side
    n: int
    k: int
    accumulate: Accumulate = "float32"
    cast: Path | None = None


@dataclass(frozen=True)
class Matrix:
    buffer: ir.Var  # flat
    rows: Any
    start: Callable[[Any], Any]  # of a batch
    strides: tuple[Any, Any]  # from one row to the next, and from one k to the next
    scale: Callable[[Any, Any, Any], ir.Expr]  # of a batch, row and k, if its side has a `scale_span`


@dataclass(frozen=True)
class Product:
    a: Matrix
    b: Matrix
    batches: Any
    out: ir.Var  # flat, and dense in the order batch, row, column
    finish: Callable[[Any, Any, Any, ir.Expr], ir.Expr]  # of a batch, row, column and sum


def _side(held_as: Encoding | str, k: int) -> Side:
    fmt, span = BUILT_IN.get(held_as) if isinstance(held_as, str) else held_as.format, None
    if isinstance(held_as, Encoding) and not held_as.scales_the_sum:
        span = held_as.block[1] if held_as.multiplies_unscaled else 1
    return Side(fmt, math.gcd(CHUNK_BYTES, k * Side(fmt, 1).item_bytes), scale_span=span)


def linear_problem(op: Linear) -> Problem:
    return Problem(_side(op.x, op.k), _side(op.w, op.k), op.n, op.k, op.accumulate, op.cast)


def linear_product(op: Linear, operands: Operands) -> Product:
    def matrix(name: str, rows: Any) -> Matrix:
        return Matrix(
            operands[name],
            rows,
            start=lambda _: 0,
            strides=(op.k, 1),
            scale=lambda _, row, k: operands.scale(name, row, k),
        )

    def finish(_: Any, row: Any, column: Any, total: ir.Expr) -> ir.Expr:
        return scaled(op, operands, total, row, column)

    return Product(matrix("x", operands.m), matrix("w", op.n), 1, operands["out"], finish)
