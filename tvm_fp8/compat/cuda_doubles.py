"""TVM's CUDA code gives a float64 constant 15 decimal places, so 1e-10 loses digits and 1e-16 is zero."""

import math

import numpy as np
import tvm_ffi
from tvm import ir, tirx


def _as_bits(constant: tirx.FloatImm) -> ir.Expr:
    value = constant.value
    if str(constant.ty.dtype) != "float64" or math.isnan(value) or float(f"{value:.15f}") == value:
        return constant
    bits = tirx.const(int(np.float64(value).view(np.int64)), "int64")
    return tirx.call_intrin("float64", "tirx.reinterpret", bits)  # `tirx.reinterpret` would fold it again


def with_exact_doubles(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.FloatImm, _as_bits)))
