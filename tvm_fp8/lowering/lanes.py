"""Building expressions that have as many lanes as their operand."""

import numpy as np
from tvm import ir, tirx

# An allocation with this annotation never goes through TVM's workspace allocator.
ON_THE_STACK = {"disable_lower_builtin": tirx.const(True)}


def same_lanes(dtype: str, like: ir.Expr) -> str:
    """The scalar type `dtype`, widened to as many lanes as `like` has."""
    lanes = like.ty.dtype.lanes
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def reinterpret(dtype: str, value: ir.Expr) -> ir.Expr:
    return tirx.reinterpret(same_lanes(dtype, value), value)


def convert(dtype: str, value: ir.Expr) -> ir.Expr:
    return value.astype(same_lanes(dtype, value))


def splat(scalar: ir.Expr, like: ir.Expr) -> ir.Expr:
    lanes = like.ty.dtype.lanes
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def constant(value: float, dtype: str, like: ir.Expr) -> ir.Expr:
    return splat(tirx.const(value, dtype), like)


def float_bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32))
