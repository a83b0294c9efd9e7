"""Casts in CUDA code: CUTLASS's types for e4m3 and e5m2, and one lane at a time for every format."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from ..compat.cuda_compiler import MARKER
from ..numerics.formats import E4M3, E5M2, Format
from . import casts
from .expand import has_cast

_TYPES = {E4M3: "cutlass::float_e4m3_t", E5M2: "cutlass::float_e5m2_t"}
_OPERATORS = {
    tirx.Add: ("add", "+"),
    tirx.Sub: ("subtract", "-"),
    tirx.Mul: ("multiply", "*"),
    tirx.Div: ("divide", "/"),
}
_C_TYPES = {"uint8": "unsigned char", "float32": "float"}


def _helper(verb: str, fmt: Format, dtype: str, body: str, *args: ir.Expr) -> ir.Expr:
    name = f"{verb}_{fmt.name}"
    parameters = ", ".join(
        f"{_C_TYPES[str(arg.ty.dtype)]} {letter}" for arg, letter in zip(args, "ab", strict=False)
    )
    source = (
        "\n#include <cutlass/float8.h>\n"
        f"__device__ __forceinline__ {_C_TYPES[dtype]} {name}({parameters}) {{\n"
        f"  using Float = {_TYPES[fmt]};\n  return {body};\n}}\n"
    )
    return cuda_func_call(name, *args, source_code=source, return_type=dtype)


def _lower_cast(call: ir.Call, mutator: Any) -> ir.Expr:
    cast = casts.cast_of(call)
    if cast is None:
        return mutator.default_mutate(call)
    if call.ty.dtype.lanes > 1:
        raise ValueError(
            f"{cast.format.name} is used through a vector type, which cannot be lowered for CUDA: "
            "give the buffer a scalar type, and index it with a Ramp or in a vectorized loop"
        )
    fmt, arg = cast.format, call.args[0]
    if fmt not in _TYPES:  # CUDA lacks most vector types, so TVM's vectorizer must leave this cast scalar
        return casts.call(cast._replace(vectorizes=False), mutator.mutate(arg))
    if not cast.encodes:
        return _helper("decode", fmt, "float32", "float(Float::bitcast(a))", mutator.mutate(arg))
    if type(arg) in _OPERATORS and casts.cast_of(arg.a) == casts.cast_of(arg.b) == casts.Cast(
        fmt, encodes=False
    ):
        verb, symbol = _OPERATORS[type(arg)]
        codes = (mutator.mutate(operand.args[0]) for operand in (arg.a, arg.b))
        return _helper(verb, fmt, "uint8", f"(Float::bitcast(a) {symbol} Float::bitcast(b)).raw()", *codes)
    return _helper("encode", fmt, "uint8", "Float(a).raw()", mutator.mutate(arg))


def _one_lane_at_a_time(store: tirx.BufferStore, _: Any) -> tirx.Stmt:
    """Turns a store that is written with Ramp indices into a loop."""
    lanes = store.value.ty.dtype.lanes
    if lanes == 1 or store.buffer.dtype.lanes > 1 or not has_cast(store):
        return store
    lane = tirx.Var("lane", "int32")

    def scalar(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr.ty, ir.PrimType) or expr.ty.dtype.lanes == 1:
            return expr
        dtype = str(expr.ty.dtype).rpartition("x")[0]
        if isinstance(expr, tirx.Ramp):
            return expr.base + lane.astype(dtype) * expr.stride
        if isinstance(expr, tirx.Broadcast):
            return expr.value
        if isinstance(expr, ir.TensorLoad) and expr.source.dtype.lanes == 1:
            return tirx.BufferLoad(expr.source, [scalar(index) for index in expr.indices])
        if isinstance(expr, tirx.Cast):
            return tirx.Cast(dtype, scalar(expr.value))
        if isinstance(expr, tirx.Select):
            return tirx.Select(scalar(expr.condition), scalar(expr.true_value), scalar(expr.false_value))
        if isinstance(expr, ir.Call):
            return tirx.call_intrin(dtype, expr.op.name, *map(scalar, expr.args))
        if hasattr(expr, "b"):
            return type(expr)(scalar(expr.a), scalar(expr.b))
        raise ValueError(f"{type(expr).__name__} on vectors of small floats cannot be lowered for CUDA")

    body = tirx.BufferStore(store.buffer, scalar(store.value), [scalar(index) for index in store.indices])
    return tirx.For(lane, 0, lanes, tirx.ForKind.UNROLLED, body)


def lower_cuda_casts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Runs before vectorization."""
    func = tvm_ffi.structural_mutate(func, (tirx.BufferStore, _one_lane_at_a_time))
    return tvm_ffi.structural_mutate(func, (ir.Call, _lower_cast))


def mark_for_exact_compilation(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Puts a line in the kernel's source by which it comes to our compiler, even in plain `tvm.compile`."""
    source = f"\n{MARKER}{kernel.attrs['target'].attrs['arch']}\n__device__ inline void exact_math() {{}}\n"
    mark = tirx.Evaluate(cuda_func_call("exact_math", source_code=source))
    return kernel.with_body(tirx.SeqStmt([mark, kernel.body]))
