"""Quantization on a CPU: bands of rows in parallel, vectors along each row."""

from tvm import ir, tirx
from tvm.script import tirx as T

from ...compat.script_parser import inline, script
from ...lowering.casts import encode
from ...lowering.lanes import constant, convert, splat
from ..core.tensors import Tensors, ceil_div, offset, spaced
from ..core.variant import Variant
from ..core.vectors import Vectors, scratch, variable
from .cpu_formula import RowFormula
from .problem import Quantization


def variant(op: Quantization, vectors: Vectors) -> Variant:
    return Variant(
        "cpu_quantize", vectors.name, lambda tensors: _kernel(op, vectors, tensors), "cpu_quantize"
    )


def _kernel(op: Quantization, vectors: Vectors, tensors: Tensors) -> tirx.PrimFunc:
    m, k, lanes, fmt = tensors.m, op.k, vectors.lanes, op.encoding.format
    data, scales, per_byte = tensors["data"], tensors["data_scale"], 1 + op.encoding.packed
    height, width, across = op.encoding.block[0], op.encoding.block[1] or k, op.encoding.grid(1, k)[1]

    computed: list[ir.Var] = []  # the prologue's values for the row at hand

    def compute(row: ir.Expr) -> None:
        assert op.prologue
        computed.append(scratch(k))

        def store(column: ir.Expr, values: ir.Expr) -> None:
            count = values.ty.dtype.lanes
            T.buffer_store(computed[0], values, [spaced(offset(0, 0, column), count)])
            if op.keeps_values:
                kept = convert(op.x_dtype, values)
                T.buffer_store(tensors["values"], kept, [spaced(offset(row, k, column), count)])

        RowFormula(op.prologue, k, vectors, tensors, row).emit(store)

    def load(row: ir.Expr, column: ir.Expr, count: int = 1) -> ir.Expr:
        buffer, start = (computed[0], 0) if computed else (tensors["x"], row)
        return convert("float32", buffer[spaced(offset(start, k, column), count)])

    @inline
    def measure(largest: ir.Var, row: ir.Expr, left: ir.Expr, count: ir.Expr) -> None:
        for step in range(count // lanes):
            values = T.meta_var(load(row, left + step * lanes, lanes))
            largest[0] = T.max(largest[0], op.magnitude_bits(values))
        for column in range(count // lanes * lanes, count):
            value = T.meta_var(load(row, left + column))
            largest[0] = T.max(largest[0], vectors.splat(op.magnitude_bits(value)))

    def put(scale: ir.Expr, row: ir.Expr, column: ir.Expr, count: int) -> None:
        values = load(row, column, count)
        codes, at = encode(values / splat(scale, values), fmt), offset(row, k, column)
        if op.encoding.packed:
            pairs = T.reinterpret(f"uint16x{count // 2}" if count > 2 else "uint16", variable(codes))
            codes, at = convert("uint8", pairs | pairs >> constant(4, "uint16", pairs)), at // 2
        T.buffer_store(data, codes, [spaced(at, count // per_byte)])

    @inline
    def encode_row(scale: ir.Expr, row: ir.Expr, left: ir.Expr, count: ir.Expr) -> None:
        for step in range(count // lanes):
            put(scale, row, left + step * lanes, lanes)
        for step in range(count // lanes * (lanes // per_byte), count // per_byte):
            put(scale, row, left + step * per_byte, per_byte)

    @script
    def kernel() -> None:
        if height is None:
            of_rows = scratch(m + 1, "uint32")
            for row in T.parallel(m):
                largest = vectors.variables((1,), "uint32")
                largest[0] = vectors.splat(T.uint32(0))
                measure(largest, row, 0, k)
                of_rows[row] = vectors.fold(T.max, largest[0])
            of_rows[m] = T.uint32(0)
            for row in range(m):
                of_rows[m] = T.max(of_rows[m], of_rows[row])
            scales[0] = op.stored_scale(of_rows[m])
            for row in T.parallel(m):
                encode_row(scales[0], row, 0, k)
        else:
            for band in T.parallel(ceil_div(m, height)):
                if op.prologue is not None:
                    compute(band)
                for block in range(across):
                    rows = T.meta_var(T.min(height, m - band * height))
                    left, count = T.meta_var((block * width, T.min(width, k - block * width)))
                    largest = vectors.variables((1,), "uint32")
                    largest[0] = vectors.splat(T.uint32(0))
                    for i in range(rows):
                        measure(largest, band * height + i, left, count)
                    at = T.meta_var(offset(band, across, block))
                    scales[at] = op.stored_scale(vectors.fold(T.max, largest[0]), tensors)
                    scale = T.meta_var(T.Bind(op.divisor(scales[at], tensors)))
                    for i in range(rows):
                        encode_row(scale, band * height + i, left, count)

    return kernel
