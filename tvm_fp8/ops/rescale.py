"""Casts with scales that are given. They are plain TE programs, which the rules schedule."""

from tvm import ir, te, tirx

from ..lowering.casts import decode
from ..numerics.scaling import Encoding
from ..schedules.core.matrix import scale_value


def dequantize(k: int, encoding: Encoding) -> tirx.PrimFunc:
    """data * scale as float32, unscheduled. The data comes as codes."""
    m = tirx.Var("m", "int64")
    data = te.placeholder((m, tirx.const(k, "int64")), encoding.format.storage, "data")
    scale = te.placeholder(encoding.grid(m, k), encoding.scale_dtype, "scale")

    def value(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        stored = scale(*encoding.block_of(row, column))
        return decode(data(row, column), encoding.format) * scale_value(stored, encoding)

    return te.create_prim_func([data, scale, te.compute(data.shape, value, "value")])


def quantize_by(k: int, dtype: str, encoding: Encoding) -> tirx.PrimFunc:
    """x / scale in e4m3 or e5m2, unscheduled, for one scale that is given."""
    x = te.placeholder((tirx.Var("m", "int64"), tirx.const(k, "int64")), dtype, "x")
    scale = te.placeholder((1, 1), "float32", "scale")

    def code(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return tirx.Cast(encoding.data_dtype, tirx.Cast("float32", x(row, column)) / scale(0, 0))

    return te.create_prim_func([x, scale, te.compute(x.shape, code, "data")])
