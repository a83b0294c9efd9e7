"""Casts with scales that are given. They are plain TE programs, which the rules schedule."""

from tvm import ir, te, tirx

from ..lowering.casts import decode
from ..lowering.lanes import float_bits
from ..numerics.scaling import MIN_SCALE, Encoding
from ..schedules.core.matrix import nibble, scale_value


def dequantize(k: int, encoding: Encoding) -> tirx.PrimFunc:
    """data * scale as float32, unscheduled. The data comes as codes."""
    m = tirx.Var("m", "int64")
    data = te.placeholder((m, tirx.const(*encoding.data_shape(k), "int64")), encoding.format.storage, "data")
    scale = te.placeholder(encoding.grid(m, k), encoding.scale_dtype, "scale")
    second = te.placeholder(encoding.tensor_scale_shape(m), "float32", "tensor_scale")

    def value(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        code = nibble(data(row, column // 2), column) if encoding.packed else data(row, column)
        factor = scale_value(scale(*encoding.block_of(row, column)), encoding)
        if encoding.has_tensor_scale:
            factor = factor * second(row if encoding.block_format.is_joined else 0, 0)
        return decode(code, encoding.format) * factor

    values = te.compute((m, tirx.const(k, "int64")), value, "value")
    return te.create_prim_func([*(data, scale, second)[: len(encoding.parts)], values])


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


def quantize_by(k: int, dtype: str, encoding: Encoding) -> tirx.PrimFunc:
    """x / scale in e4m3 or e5m2, unscheduled, for one scale that is given."""
    x = te.placeholder((tirx.Var("m", "int64"), tirx.const(k, "int64")), dtype, "x")
    scale = te.placeholder((1, 1), "float32", "scale")

    def code(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return tirx.Cast(encoding.data_dtype, tirx.Cast("float32", x(row, column)) / scale(0, 0))

    return te.create_prim_func([x, scale, te.compute(x.shape, code, "data")])
