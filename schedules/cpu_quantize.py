"""Quantization on a CPU: rows in parallel, vectors along each row."""

from tvm import ir, tirx
from tvm.script import tirx as T

from ..formats import COMPILED_FORMATS
from ..lowering.casts import encode
from ..ops import MIN_SCALE_BITS, Quantize, magnitude_bits, scale_for
from .cpu_vectors import Vectors, scratch
from .kernel import Operands, Variant, offset


def variant(op: Quantize, vectors: Vectors) -> Variant:
    return Variant("cpu_quantize", vectors.name, lambda operands: _kernel(op, vectors, operands))


def _kernel(op: Quantize, vectors: Vectors, operands: Operands) -> tirx.PrimFunc:
    m, k, lanes, fmt = operands.m, op.k, vectors.lanes, COMPILED_FORMATS[op.format]
    data, scales, whole = operands["data"], operands["scale"], k // lanes * lanes

    @T.inline
    def measure(row: ir.Expr, result: ir.Var, index: ir.Expr) -> None:
        largest = vectors.variables((1,), "uint32")
        largest[0] = vectors.splat(T.uint32(0))
        for step in range(k // lanes):
            values = T.meta_var(operands.load("x", vectors.at(offset(row, k, step * lanes))))
            largest[0] = T.max(largest[0], magnitude_bits(values))
        for column in range(whole, k):
            largest[0] = T.max(
                largest[0], vectors.splat(magnitude_bits(operands.load("x", offset(row, k, column))))
            )
        result[index] = T.reinterpret("float32", scale_for(vectors.fold(T.max, largest[0]), op))

    @T.inline
    def encode_row(row: ir.Expr, scale: ir.Expr) -> None:
        for step in range(k // lanes):
            at = T.meta_var(vectors.at(offset(row, k, step * lanes)))
            data[at] = encode(operands.load("x", at) / vectors.splat(scale), fmt)
        for column in range(whole, k):
            data[offset(row, k, column)] = encode(operands.load("x", offset(row, k, column)) / scale, fmt)

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        if op.scaling == "row":
            for row in T.parallel(m):
                measure(row, scales, row)
                encode_row(row, scales[row])
        else:
            of_rows = scratch(m + 1)
            for row in T.parallel(m):
                measure(row, of_rows, row)
            scales[0] = T.reinterpret("float32", T.uint32(MIN_SCALE_BITS))
            for row in range(m):
                scales[0] = T.reinterpret(
                    "float32", T.max(magnitude_bits(scales[0]), magnitude_bits(of_rows[row]))
                )
            for row in T.parallel(m):
                encode_row(row, scales[0])

    return kernel
