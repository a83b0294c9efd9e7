"""How a kernel reads its tensors: flat buffers, 64-bit offsets, scales, and what follows a sum."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from ...intrinsics import floats
from ...lowering.casts import decode
from ...lowering.datatypes import format_of
from ...lowering.lanes import convert, reinterpret, splat
from ...numerics.scaling import Scaling
from ...ops.linear import Linear, Operator, scale_value
from .formula import OPERATIONS, Source

GPU_OPERATIONS = {**OPERATIONS, "sigmoid": floats.sigmoid}


class Tensors:
    """A kernel's tensors by name, flat, and its run-time M."""

    def __init__(self, rows: ir.Expr, params: Mapping[str, ir.Var], as_codes: Container[str]) -> None:
        self.m, self.rows = tirx.Var("m", "int32"), rows
        # Of a row, a column and their sum.
        self.epilogue: Callable[[Any, Any, ir.Expr], ir.Expr] | None = None
        self.buffers: dict[str, ir.Var] = {}
        self.declarations: list[tirx.Stmt] = []
        for name, param in params.items():
            fmt, size = format_of(param.ty.dtype), math.prod(param.shape, start=tirx.const(1, "int64"))
            self.buffers[name] = parameter(
                (size,), fmt.storage if fmt and name in as_codes else param.dtype, name
            )
            self.declarations.append(tirx.DeclBuffer(self.buffers[name], data=param.data))

    def __getitem__(self, name: str) -> ir.Var:
        """The flat buffer. Index it with `offset`."""
        return self.buffers[name]


class Operands(Tensors):
    """An operator's tensors, with quantized ones as codes."""

    def __init__(self, op: Operator, params: Mapping[str, ir.Var]) -> None:
        result = params["out" if isinstance(op, Linear) else "data"]
        super().__init__(math.prod(result.shape[:-1], start=tirx.const(1, "int64")), params, op.encodings)
        self._k, self._encodings = op.k, op.encodings

    def scale(self, name: str, row: Any, column: Any) -> ir.Expr:
        encoding = self._encodings[name]
        down, across = encoding.block_of(row, column)
        return scale_value(
            self[f"{name}_scale"][offset(down, encoding.grid(1, self._k)[1], across)], encoding
        )

    def load(self, name: str, row: Any, column: Any, lanes: int = 1) -> ir.Expr:
        """Elements of x or w as float32, with any scale that `scaled` does not apply to the sum.

        A vector must start at a multiple of its lanes.
        """
        stored = self[name][spaced(offset(row, self._k, column), lanes)]
        encoding = self._encodings.get(name)
        if encoding is None:
            return convert("float32", stored)
        value = decode(stored, encoding.format)
        return value if encoding.scales_the_sum else value * self._scales(name, row, column, value)

    def _scales(self, name: str, row: Any, column: Any, like: ir.Expr) -> ir.Expr:
        encoding, lanes = self._encodings[name], like.ty.dtype.lanes
        width = encoding.block[1]
        if width is None or width % lanes == 0:
            return splat(self.scale(name, row, column), like)
        start = offset(encoding.block_of(row, column)[0], encoding.grid(1, self._k)[1])
        blocks = spaced(offset(0, 0, column), lanes) // width
        return scale_value(self[f"{name}_scale"][splat(start, like) + blocks], encoding)


def spaced(start: ir.Expr, lanes: int, step: Any = 1) -> ir.Expr:
    """The index of a vector."""
    return tirx.Ramp(start, offset(0, 0, step), lanes) if lanes > 1 else start


def offset(row: Any, width: Any, column: Any = 0) -> ir.Expr:
    """A flat index in 64 bits, since a matrix may pass 2^31 elements."""
    row, width, column = (
        tirx.const(part, "int64") if isinstance(part, int) else part.astype("int64")
        for part in (row, width, column)
    )
    return row * width + column


def source_index(source: Source, row: Any, column: Any) -> ir.Expr:
    return offset(0 if source.is_shared else row, source.width, column if source.width > 1 else 0)


def scale_index(scaling: Scaling | None, row: Any) -> Any:
    return row if scaling == "row" else 0


def scaled(op: Linear, operands: Operands, total: ir.Expr, row: Any, column: Any) -> ir.Expr:
    """An element of a linear layer's output, from its sum of products."""
    if operands.epilogue:
        return operands.epilogue(row, column, total)
    for name, index in (("x", row), ("w", column)):
        encoding = op.encodings.get(name)
        if encoding and encoding.scales_the_sum:
            total = total * operands[f"{name}_scale"][scale_index(encoding.scaling, index)]
    if op.bias_dtype:
        total = total + operands["bias"][column].astype("float32")
    if op.epilogue:
        total = op.epilogue.evaluate(
            total, lambda source: operands[source.name][source_index(source, row, column)].astype("float32")
        )
    if op.out_dtype == "bfloat16":  # TVM's rounding carries a NaN's payload over into its sign
        total = tirx.Select(
            tirx.isnan(total), reinterpret("float32", tirx.const(0x7FC00000, "uint32")), total
        )
    return total.astype(op.out_dtype)


def parameter(shape: Sequence[Any], dtype: str, name: str) -> ir.Var:
    return tirx.decl_buffer(shape, dtype, name, data_alignment=1, layout=None)
