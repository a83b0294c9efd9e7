"""What a kernel computes, as frozen data. The number of rows, M, is never part of it."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tvm import ir, te, tirx

from ..lowering.casts import decode
from ..lowering.lanes import constant, float_bits, reinterpret
from ..lowering.paths import Path
from ..numerics.formats import E8M0
from ..numerics.scaling import MIN_SCALE, Encoding, Scaling
from ..schedules.core.formula import Formula

Accumulate = Literal["float32", "fast"]

FLOAT_DTYPES = ("float32", "float16", "bfloat16")

# Kernels count rows, columns and blocks in int32, with room to round up to a tile.
MAX_EXTENT = 2**31 - 2**16


class Operand(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


def item_bytes(dtype: str) -> int:
    return ir.PrimType(dtype).dtype.bits // 8


def _operands(name: str, held_as: Encoding | str, rows: Any, columns: int) -> dict[str, Operand]:
    if isinstance(held_as, str):
        return {name: Operand((rows, columns), held_as)}
    scale = Operand(held_as.grid(rows, columns), held_as.scale_dtype)
    return {name: Operand((rows, columns), held_as.data_dtype), f"{name}_scale": scale}


def _sources(formula: Formula | None, m: Any) -> dict[str, Operand]:
    return {
        source.name: Operand((1 if source.is_shared else m, source.width), source.dtype)
        for source in (formula.sources if formula else ())
    }


@dataclass(frozen=True)
class Quantize:
    """A scale for each block, from its largest magnitude, and data = encode(x / scale).

    With a prologue it quantizes that formula's values, which are of `x_dtype`.
    """

    k: int
    x_dtype: str
    encoding: Encoding
    prologue: Formula | None = None
    keeps_values: bool = False  # as a further output

    @property
    def encodings(self) -> dict[str, Encoding]:
        return {"data": self.encoding}

    def operands(self, m: Any) -> dict[str, Operand]:
        inputs = _sources(self.prologue, m) or _operands("x", self.x_dtype, m, self.k)
        kept = _operands("values", self.x_dtype, m, self.k) if self.keeps_values else {}
        return inputs | _operands("data", self.encoding, m, self.k) | kept

    def magnitude_bits(self, value: ir.Expr) -> ir.Expr:
        """|value| as an integer. The maximum of these keeps a NaN, which a float maximum may drop.

        A negative value, in a format with no sign, counts as NaN, so that it cannot pass unseen.
        """
        bits, all_but_sign = reinterpret("uint32", value), constant(0x7FFFFFFF, "uint32", value)
        if self.encoding.format.signed:
            return bits & all_but_sign
        return tirx.Select(bits > constant(0x80000000, "uint32", value), all_but_sign, bits & all_but_sign)

    def stored_scale(self, largest_bits: ir.Expr) -> ir.Expr:
        """The scale of a block whose largest `magnitude_bits` is given. It never falls as they rise."""
        limit = self.encoding.format.max
        if self.encoding.scaling == "mx":  # 2 ^ (floor(log2(largest)) - the format's top exponent)
            exponent = (largest_bits >> 23).astype("int32")
            code = tirx.min(tirx.max(exponent - (math.frexp(limit)[1] - 1), 0), E8M0._max_code)
            return tirx.Select(exponent > 254, E8M0._nan_code, code).astype("uint8")
        scale = reinterpret("uint32", reinterpret("float32", largest_bits) / tirx.const(limit, "float32"))
        floored = tirx.max(
            scale & tirx.const(0x7FFFFFFF, "uint32"), tirx.const(float_bits(MIN_SCALE), "uint32")
        )
        return reinterpret("float32", floored)

    def __str__(self) -> str:
        before = f", after {self.prologue}" if self.prologue else ""
        return f"quantize K={self.k}, {self.x_dtype} to {self.encoding}{before}"


@dataclass(frozen=True)
class Linear:
    """out = epilogue(x @ w.T + bias). Each operand is quantized, or unscaled in the dtype given."""

    n: int
    k: int
    x: Encoding | str
    w: Encoding | str
    bias_dtype: str | None
    out_dtype: str
    accumulate: Accumulate = "float32"
    cast: Path | None = None
    epilogue: Formula | None = None

    @property
    def encodings(self) -> dict[str, Encoding]:
        return {
            name: held_as for name, held_as in (("x", self.x), ("w", self.w)) if not isinstance(held_as, str)
        }

    @property
    def is_weight_only(self) -> bool:
        return self.x in FLOAT_DTYPES

    @property
    def x_dtype(self) -> str:
        return self.x if isinstance(self.x, str) else self.x.data_dtype

    @property
    def w_dtype(self) -> str:
        return self.w if isinstance(self.w, str) else self.w.data_dtype

    @property
    def x_scaling(self) -> Scaling | None:
        return None if isinstance(self.x, str) else self.x.scaling

    @property
    def w_scaling(self) -> Scaling | None:
        return None if isinstance(self.w, str) else self.w.scaling

    def operands(self, m: Any) -> dict[str, Operand]:
        operands = _operands("x", self.x, m, self.k) | _operands("w", self.w, self.n, self.k)
        if self.bias_dtype:
            operands["bias"] = Operand((self.n,), self.bias_dtype)
        return operands | _sources(self.epilogue, m) | {"out": Operand((m, self.n), self.out_dtype)}

    def __str__(self) -> str:
        after = f", then {self.epilogue}" if self.epilogue else ""
        return f"linear N={self.n} K={self.k}, {self.x} x {self.w}{after}"


Operator = Quantize | Linear


def scale_value(stored: ir.Expr, encoding: Encoding) -> ir.Expr:
    return decode(stored, E8M0) if encoding.scaling == "mx" else stored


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
