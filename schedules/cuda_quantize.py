"""Quantization on any GPU: one block for each row, with 16-byte loads where K allows."""

from typing import Literal

from tvm import ir, tirx
from tvm.script import tirx as T

from ..formats import COMPILED_FORMATS
from ..intrinsics.ptx import WARP, emit
from ..lowering.casts import encode
from ..ops import MIN_SCALE_BITS, Quantize, item_bytes, magnitude_bits, scale_for
from .kernel import Operands, Variant, ceil_div, offset

Phase = Literal["measure", "encode", "both"]


def variant(op: Quantize) -> Variant:
    wide = 16 // item_bytes(op.x_dtype)
    lanes = wide if op.k % wide == 0 else 1
    threads = min(512, max(WARP, ceil_div(op.k // lanes, 2 * WARP) * WARP))

    def build(operands: Operands) -> tirx.PrimFunc:
        if op.scaling == "row":
            return _rows(op, "both", lanes, threads, operands)
        # The scale is its own workspace: a larger row gives a larger scale, so rows take the maximum.
        passes = [_rows(op, phase, lanes, threads, operands).body for phase in ("measure", "encode")]
        body = [_reset_scale(operands).body, tirx.IfThenElse(operands.m > 0, tirx.SeqStmt(passes), None)]
        return tirx.PrimFunc([], tirx.SeqStmt(body))

    return Variant(
        f"cuda_quantize, {threads} threads x {lanes} values",
        "cvt.rn.satfinite",
        build,
        declined="" if lanes > 1 else f"16-byte loads need K to be a multiple of {wide}",
    )


def _reset_scale(operands: Operands) -> tirx.PrimFunc:
    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([WARP])
        if thread == 0:
            operands["scale"][0] = T.reinterpret("float32", T.uint32(MIN_SCALE_BITS))

    return kernel


def _rows(op: Quantize, phase: Phase, lanes: int, threads: int, operands: Operands) -> tirx.PrimFunc:
    x, data, scales = operands["x"], operands["data"], operands["scale"]
    steps = ceil_div(op.k // lanes, threads)

    @T.inline
    def load(values: ir.Var, row: ir.Expr, vector: ir.Expr) -> None:
        for lane in T.vectorized(lanes):
            values[lane] = x[offset(row, op.k, vector * lanes) + lane]

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        T.device_entry()
        row = T.cta_id([operands.m])
        thread = T.thread_id([threads])
        values = T.alloc_local((lanes,), op.x_dtype)
        scale: T.float32
        if phase == "encode":
            scale = scales[0]
        else:
            of_warps = T.alloc_shared((threads // WARP,), "uint32")
            largest: T.uint32 = T.uint32(0)
            for step in range(steps):
                if step * threads + thread < op.k // lanes:
                    load(values, row, step * threads + thread)
                    for lane in T.unroll(lanes):
                        largest = T.max(largest, magnitude_bits(T.Cast("float32", values[lane])))
            emit("redux_sync.max.u32", largest, largest, T.uint32(0xFFFFFFFF))
            if thread % WARP == 0:
                of_warps[thread // WARP] = largest
            T.cuda.cta_sync()
            for warp in T.unroll(threads // WARP):
                largest = T.max(largest, of_warps[warp])
            scale = T.reinterpret("float32", scale_for(largest, op))
            if thread == 0:
                if phase == "both":
                    scales[row] = scale
                else:
                    emit("red.global.max.u32", scales.ptr_to([0]), T.reinterpret("uint32", scale))

        if phase != "measure":
            codes = T.alloc_local((lanes,), "uint8")
            for step in range(steps):
                vector = T.meta_var(step * threads + thread)
                if vector < op.k // lanes:
                    load(values, row, vector)
                    for lane in T.unroll(lanes):
                        codes[lane] = encode(
                            T.Cast("float32", values[lane]) / scale, COMPILED_FORMATS[op.format]
                        )
                    for lane in T.vectorized(lanes):
                        data[offset(row, op.k, vector * lanes) + lane] = codes[lane]

    return kernel
