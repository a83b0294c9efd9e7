"""Casts between float32 and FP8 codes.

`encode` and `decode` are opaque calls, so TVM's simplifier and vectorizer pass over them.
They turn into bit arithmetic on a CPU, and into NVIDIA's conversions on a GPU.
"""

from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, tirx, transform
from tvm.backend.cuda.op import cuda_func_call

from ..formats import COMPILED_FORMATS, E4M3, E5M2, Format

# An allocation with this annotation never goes through TVM's workspace allocator.
ON_THE_STACK = {"disable_lower_builtin": tirx.const(True)}

_DECODERS = {f"tirx.decode_{name}": fmt for name, fmt in COMPILED_FORMATS.items()}
_ENCODERS = {f"tirx.encode_{name}": fmt for name, fmt in COMPILED_FORMATS.items()}
_CUDA_NAMES = {E4M3: "__NV_E4M3", E5M2: "__NV_E5M2"}

for _name in (*_DECODERS, *_ENCODERS):
    ir.register_op_attr(_name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    ir.register_op_attr(_name, "TVectorizable", True)
    ir.register_op_attr(_name, "TScriptPrinterName", _name.removeprefix("tirx."))


def same_lanes(dtype: str, like: ir.Expr) -> str:
    """The scalar type `dtype`, widened to as many lanes as `like` has."""
    lanes = like.ty.dtype.lanes
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def decode(code: ir.Expr, fmt: Format) -> ir.Expr:
    """The float32 value of a uint8 code."""
    return tirx.call_intrin(same_lanes("float32", code), f"tirx.decode_{fmt.name}", code)


def encode(value: ir.Expr, fmt: Format) -> ir.Expr:
    """The uint8 code nearest to a float32, ties to even, saturating."""
    return tirx.call_intrin(same_lanes("uint8", value), f"tirx.encode_{fmt.name}", value)


def reinterpret(dtype: str, value: ir.Expr) -> ir.Expr:
    return tirx.reinterpret(same_lanes(dtype, value), value)


def convert(dtype: str, value: ir.Expr) -> ir.Expr:
    return value.astype(same_lanes(dtype, value))


def constant(value: float, dtype: str, like: ir.Expr) -> ir.Expr:
    scalar, lanes = tirx.const(value, dtype), like.ty.dtype.lanes
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _decode_bits(code: ir.Expr, fmt: Format) -> ir.Expr:
    """Goes through float16, whose hardware conversion handles subnormals at full speed."""

    def u16(value: int) -> ir.Expr:
        return constant(value, "uint16", code)

    if fmt == E5M2:
        return convert("float32", reinterpret("float16", convert("uint16", code) << u16(8)))
    # Sign extension leaves a copy of the sign in float16's top exponent bit. Adding one to
    # the code carries into that bit only for NaN, so the xor sets it for NaN and clears it otherwise.
    shifted = reinterpret("uint16", convert("int16", reinterpret("int8", code))) << u16(7)
    half = reinterpret("float16", shifted ^ ((shifted + u16(0x80)) & u16(0x4000)))
    return convert("float32", half) * constant(2.0 ** (15 - fmt.bias), "float32", code)


def _encode_bits(value: ir.Expr, fmt: Format) -> ir.Expr:
    def u32(number: int) -> ir.Expr:
        return constant(number, "uint32", value)

    def bits_of(number: float) -> ir.Expr:
        return u32(int(np.float32(number).view(np.uint32)))

    bits = reinterpret("uint32", value)
    magnitude = bits & u32(0x7FFFFFFF)
    clamped = tirx.min(magnitude, bits_of(fmt.max))
    dropped = 23 - fmt.mantissa_bits
    rounded = clamped + u32((1 << dropped - 1) - 1) + ((clamped >> u32(dropped)) & u32(1))
    normal = (rounded >> u32(dropped)) - u32((127 - fmt.bias) << fmt.mantissa_bits)
    # Next to this number, float32's own spacing is the format's least subnormal.
    anchor = fmt.min_subnormal * 2**23
    anchored = reinterpret("float32", clamped) + constant(anchor, "float32", value)
    subnormal = reinterpret("uint32", anchored) - bits_of(anchor)
    code = tirx.Select(clamped < bits_of(fmt.min_normal), subnormal, normal)
    code = tirx.Select(magnitude > bits_of(np.inf), u32(fmt.sign_bit - 1), code)
    return convert("uint8", code | ((bits >> u32(24)) & u32(fmt.sign_bit)))


def _cast_name(call: ir.Call) -> str | None:
    name = call.op.name if isinstance(call.op, ir.Op) else None
    return name if name in _DECODERS or name in _ENCODERS else None


def _has_cast(node: ir.Expr | tirx.Stmt) -> bool:
    calls: list[ir.Call] = []
    tvm_ffi.structural_walk(node, (ir.Call, calls.append))
    return any(_cast_name(call) for call in calls)


def _as_bit_arithmetic(call: ir.Call, arg: ir.Expr | None = None) -> ir.Expr:
    op = _cast_name(call)
    if op is None:
        return call
    arg = call.args[0] if arg is None else arg
    return _decode_bits(arg, _DECODERS[op]) if op in _DECODERS else _encode_bits(arg, _ENCODERS[op])


def _with_temporaries(root: Any, before: list[tirx.Stmt]) -> Any:
    """Expands the casts under `root`, and adds the statements that compute their operands to `before`.

    Through Let or repeated operands, a chain of casts takes TVM's code generator exponential time.
    """

    def temporary(like: ir.Expr) -> ir.Var:
        buffer = tirx.decl_buffer((1,), like.ty.dtype, "operand", layout=None)
        before.append(tirx.AllocBuffer(buffer, annotations=ON_THE_STACK))
        return buffer

    def expand_call(call: ir.Call, mutator: Any) -> ir.Expr:
        if _cast_name(call):
            operand = temporary(call.args[0])
            before.append(tirx.BufferStore(operand, mutator.mutate(call.args[0]), [0]))
            return _as_bit_arithmetic(call, operand[0])
        if getattr(call.op, "name", "") == "tirx.if_then_else" and _has_cast(call):
            # Only the chosen side may be evaluated: the other can read out of bounds.
            result = temporary(call)
            sides = [_expand_statement(tirx.BufferStore(result, side, [0])) for side in call.args[1:]]
            before.append(tirx.IfThenElse(mutator.mutate(call.args[0]), *sides))
            return result[0]
        return mutator.default_mutate(call)

    def expand_let(let: tirx.Let, mutator: Any) -> ir.Expr:
        if not _has_cast(let.body):
            return mutator.default_mutate(let)
        before.append(tirx.Bind(let.var, mutator.mutate(let.value)))
        return mutator.mutate(let.body)

    return tvm_ffi.structural_mutate(root, [(ir.Call, expand_call), (tirx.Let, expand_let)])


def _expand_statement(statement: tirx.Stmt, _: Any = None) -> tirx.Stmt:
    before: list[tirx.Stmt] = []
    expanded = _with_temporaries(statement, before)
    return tirx.SeqStmt([*before, expanded]) if before else expanded


@tirx.transform.prim_func_pass(opt_level=0)
def expand_cpu_casts(func: tirx.PrimFunc, _mod: ir.IRModule, _: transform.PassContext) -> tirx.PrimFunc:
    """Runs last, after vectorization."""
    if not _has_cast(func.body):
        return func
    func = tvm_ffi.structural_mutate(func, ((tirx.BufferStore, tirx.Bind), _expand_statement))
    return tvm_ffi.structural_map(func, (ir.Call, _as_bit_arithmetic))  # those in conditions and bounds


def _cuda_cast(call: ir.Call) -> ir.Expr:
    op = _cast_name(call)
    if op is None:
        return call
    name = op.removeprefix("tirx.")
    if op in _DECODERS:
        result, parameter = "float", "unsigned char"
        body = f"__half2float(__nv_cvt_fp8_to_halfraw(arg, {_CUDA_NAMES[_DECODERS[op]]}))"
    else:
        result, parameter = "unsigned char", "float"
        body = f"__nv_cvt_float_to_fp8(arg, __NV_SATFINITE, {_CUDA_NAMES[_ENCODERS[op]]})"
    source = (
        f"\n#include <cuda_fp8.h>\n"
        f"__device__ __forceinline__ {result} {name}({parameter} arg) {{ return {body}; }}\n"
    )
    lanes, element = call.ty.dtype.lanes, "float32" if op in _DECODERS else "uint8"
    if lanes > 1:
        raise ValueError(
            f"a cast of {lanes} FP8 lanes is written out in this CUDA function: "
            "write it on scalars, in a vectorized loop"
        )
    return cuda_func_call(name, call.args[0], source_code=source, return_type=element)


@tirx.transform.prim_func_pass(opt_level=0)
def expand_cuda_casts(func: tirx.PrimFunc, _mod: ir.IRModule, _: transform.PassContext) -> tirx.PrimFunc:
    """Runs before vectorization, which leaves these calls scalar."""
    if func.attrs["target"].kind.name != "cuda":
        return func
    return tvm_ffi.structural_map(func, (ir.Call, _cuda_cast))
