"""Casts with scales that are given. They are plain TE programs, which the rules schedule."""

import functools
from collections.abc import Callable

from tvm import ir, te, tirx

from ..lowering.casts import decode, encode
from ..lowering.lanes import float_bits
from ..numerics.codec import Rounding
from ..numerics.scaling import MIN_SCALE, Encoding
from ..schedules.core.matrix import nibble, scale_value
from . import rounding


def _scales(
    m: ir.Var, k: int, encoding: Encoding
) -> tuple[list[te.Tensor], Callable[[ir.Expr, ir.Expr], ir.Expr]]:
    """The scales' tensors, and a function that gives the scale at a row and a column."""
    grid = te.placeholder(encoding.grid(m, k), encoding.scale_dtype, "scale")
    second = te.placeholder(encoding.tensor_scale_shape(m), "float32", "tensor_scale")

    def scale(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        own = scale_value(grid(*encoding.block_of(row, column)), encoding)
        return (
            own * second(row if encoding.block_format.is_joined else 0, 0)
            if encoding.has_tensor_scale
            else own
        )

    return [grid, second][: 1 + encoding.has_tensor_scale], scale


def _shape(m: ir.Var, k: int) -> tuple[ir.Var, ir.Expr]:
    return m, tirx.const(k, "int64")


def dequantize(k: int, encoding: Encoding) -> tirx.PrimFunc:
    """data * scale as float32, unscheduled. The data comes as codes."""
    scales, scale = _scales(m := tirx.Var("m", "int64"), k, encoding)
    data = te.placeholder(_shape(*encoding.data_shape(m, k)), encoding.format.storage, "data")

    def value(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        code = nibble(data(row, column // 2), column) if encoding.packed else data(row, column)
        return decode(code, encoding.format) * scale(row, column)

    return te.create_prim_func([data, *scales, te.compute(_shape(m, k), value, "value")])


def tensor_scale(k: int, dtype: str, encoding: Encoding) -> tirx.PrimFunc:
    """The second scale of x, by way of the bits of each row's largest magnitude, which keep a NaN."""
    assert encoding.scale_format
    x = te.placeholder((tirx.Var("m", "int64"), tirx.const(k, "int64")), dtype, "x")
    row, column = (te.reduce_axis((0, size)) for size in x.shape)

    def of_row(at: ir.Expr) -> ir.Expr:
        return te.max(tirx.reinterpret("int32", x(at, column).astype("float32")) & 0x7FFFFFFF, column)

    def scale(*_: ir.Expr) -> ir.Expr:
        reach = tirx.const(encoding.format.max * encoding.scale_format.max, "float32")  # type: ignore[union-attr]
        inverse = reach / tirx.reinterpret("float32", largest(0))
        bits = tirx.reinterpret("int32", tirx.const(1, "float32") / inverse) & 0x7FFFFFFF
        return tirx.reinterpret("float32", tirx.max(bits, float_bits(MIN_SCALE)))

    of_rows = te.compute(x.shape[:1], of_row, "of_rows")
    largest = te.compute((1,), lambda _: te.max(of_rows(row), row), "largest")
    return te.create_prim_func([x, of_rows, largest, te.compute((1, 1), scale, "scale")])


def quantize_by(k: int, dtype: str, encoding: Encoding, how: Rounding) -> tirx.PrimFunc:
    """The codes of x / scale, unscheduled. After the scales come any tables that `rounding.py` needs."""
    scales, scale = _scales(m := tirx.Var("m", "int64"), k, encoding)
    x, fmt = te.placeholder(_shape(m, k), dtype, "x"), encoding.format
    tables = [te.placeholder((1 << fmt.bits, 2), "int32", "neighbours")] * (how != "nearest_even")
    tables += [
        te.placeholder(_shape(rows, 2), "int64", "random") for rows in (m, k, k) if how == "stochastic"
    ]

    def code(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        value = x(row, column).astype("float32") / scale(row, column)
        random = functools.partial(rounding.uniform, tables[1:], row, column) if tables[1:] else None
        return rounding.directed(value, fmt, tables[0], random) if tables else encode(value, fmt)

    def byte(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return code(row, 2 * column) | code(row, 2 * column + 1) << tirx.const(4, "uint8")

    data = te.compute(_shape(*encoding.data_shape(m, k)), byte if encoding.packed else code, "data")
    return te.create_prim_func([x, *scales, *tables, data])
