"""What a kernel computes, as frozen data. The number of rows, M, is never part of it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from tvm import ir, te, tirx

from .formats import COMPILED_FORMATS
from .lowering.casts import constant, reinterpret
from .scaling import MIN_SCALE, Scaling, scale_grid

Accumulate = Literal["float32", "fast"]

FLOAT_DTYPES = ("float32", "float16", "bfloat16")

# Kernels count rows and columns in int32, with room to round up to a tile.
MAX_EXTENT = 2**31 - 1024

MIN_SCALE_BITS = int(np.float32(MIN_SCALE).view(np.uint32))


class Operand(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


def item_bytes(dtype: str) -> int:
    return 1 if dtype in COMPILED_FORMATS else {"float32": 4, "float16": 2, "bfloat16": 2}[dtype]


def _short(dtype: str) -> str:
    return dtype.removeprefix("float8_").removesuffix("fn")


@dataclass(frozen=True)
class Quantize:
    """scale = max(max|x| / format.max, MIN_SCALE) over each block, and data = encode(x / scale)."""

    k: int
    x_dtype: str
    format: str
    scaling: Scaling

    def operands(self, m: Any) -> dict[str, Operand]:
        return {
            "x": Operand((m, self.k), self.x_dtype),
            "data": Operand((m, self.k), self.format),
            "scale": Operand(scale_grid(m, self.scaling), "float32"),
        }

    def __str__(self) -> str:
        return f"quantize K={self.k}, {self.x_dtype} to {_short(self.format)} by {self.scaling}"


@dataclass(frozen=True)
class Linear:
    """out = (x @ w.T) * x_scale * w_scale.T + bias. An operand with no scaling has no scale."""

    n: int
    k: int
    x_dtype: str
    x_scaling: Scaling | None
    w_dtype: str
    w_scaling: Scaling | None
    bias_dtype: str | None
    out_dtype: str
    accumulate: Accumulate = "float32"

    @property
    def is_weight_only(self) -> bool:
        return self.x_dtype not in COMPILED_FORMATS

    def operands(self, m: Any) -> dict[str, Operand]:
        operands = {"x": Operand((m, self.k), self.x_dtype)}
        if self.x_scaling:
            operands["x_scale"] = Operand(scale_grid(m, self.x_scaling), "float32")
        operands["w"] = Operand((self.n, self.k), self.w_dtype)
        if self.w_scaling:
            operands["w_scale"] = Operand(scale_grid(self.n, self.w_scaling), "float32")
        if self.bias_dtype:
            operands["bias"] = Operand((self.n,), self.bias_dtype)
        return operands | {"out": Operand((m, self.n), self.out_dtype)}

    def __str__(self) -> str:
        return f"linear N={self.n} K={self.k}, {_short(self.x_dtype)} by {_short(self.w_dtype)}"


Operator = Quantize | Linear


def magnitude_bits(value: ir.Expr) -> ir.Expr:
    """|value| as an integer. The maximum of these keeps a NaN, which a float maximum may drop."""
    return reinterpret("uint32", value) & constant(0x7FFFFFFF, "uint32", value)


def scale_for(largest_bits: ir.Expr, op: Quantize) -> ir.Expr:
    """The bits of the scale of a block whose largest `magnitude_bits` is given."""
    scale = reinterpret("float32", largest_bits) / tirx.const(COMPILED_FORMATS[op.format].max, "float32")
    return tirx.max(magnitude_bits(scale), tirx.const(MIN_SCALE_BITS, "uint32"))


def dequantize(k: int, format: str, scaling: Scaling) -> tirx.PrimFunc:
    """data * scale as float32, unscheduled."""
    m = tirx.Var("m", "int64")
    data = te.placeholder((m, tirx.const(k, "int64")), format, "data")
    scale = te.placeholder(scale_grid(m, scaling), "float32", "scale")

    def value(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return data[row, column].astype("float32") * scale[row if scaling == "row" else 0, 0]

    return te.create_prim_func([data, scale, te.compute(data.shape, value, "value")])
