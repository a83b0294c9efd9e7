"""Quantization on any GPU: a team of threads for each block, with 16-byte loads where the sizes allow."""

from dataclasses import dataclass
from typing import Literal

from tvm import ir, tirx
from tvm.script import tirx as T

from ...compat.script_parser import script
from ...intrinsics.ptx import WARP, emit, exchange, reduce_in_warp
from ...lowering.casts import encode
from ...lowering.lanes import float_bits
from ...numerics.formats import NATIVE
from ...numerics.scaling import MIN_SCALE
from ..core.tensors import Tensors, ceil_div, item_bytes, offset
from ..core.variant import Variant
from .problem import Quantization

Phase = Literal["measure", "encode", "both"]


@dataclass(frozen=True)
class _Layout:
    height: int
    width: int
    lanes: int

    @property
    def vectors(self) -> int:
        return self.height * (self.width // self.lanes)

    @property
    def team(self) -> int:
        """A power of two within a warp, or whole warps."""
        if self.vectors <= WARP:
            return 1 << max(0, self.vectors - 1).bit_length()
        return min(512, ceil_div(self.vectors, 2 * WARP) * WARP)

    @property
    def teams(self) -> int:
        """The teams that share a CUDA block."""
        return 128 // self.team if self.team <= WARP else 1


def variant(op: Quantization) -> Variant:
    height, width = op.encoding.block[0] or 1, min(op.encoding.block[1] or op.k, op.k)
    wide = 16 // max(item_bytes(op.x_dtype), item_bytes(op.encoding.format.storage))
    layout = _Layout(height, width, wide if op.k % wide == width % wide == 0 else 1 + op.encoding.packed)

    def build(tensors: Tensors) -> tirx.PrimFunc:
        if not op.has_one_scale:
            return _blocks(op, "both", layout, tensors)
        # The scale is its own workspace: a larger row gives a larger scale, so rows take the maximum.
        passes = [_blocks(op, phase, layout, tensors).body for phase in ("measure", "encode")]
        body = [_reset_scale(tensors).body, tirx.IfThenElse(tensors.m > 0, tirx.SeqStmt(passes), None)]
        return tirx.PrimFunc([], tirx.SeqStmt(body))

    return Variant(
        f"cuda_quantize, {layout.team} threads x {layout.lanes} values",
        "cvt.rn.satfinite" if op.encoding.format in NATIVE else "integer arithmetic",
        build,
        family="cuda_quantize",
        declined=""
        if layout.lanes == wide
        else f"16-byte loads need K and a block to be multiples of {wide}",
    )


def _reset_scale(tensors: Tensors) -> tirx.PrimFunc:
    @script
    def kernel() -> None:
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([WARP])
        if thread == 0:
            tensors["data_scale"][0] = T.reinterpret("float32", T.uint32(float_bits(MIN_SCALE)))

    return kernel


def _blocks(op: Quantization, phase: Phase, layout: _Layout, tensors: Tensors) -> tirx.PrimFunc:
    m, x, data, scales = tensors.m, tensors["x"], tensors["data"], tensors["data_scale"]
    lanes, team, fmt = layout.lanes, layout.team, op.encoding.format
    steps, row_vectors = ceil_div(layout.vectors, team), max(1, layout.width // lanes)
    across = max(1, op.encoding.grid(1, op.k)[1])
    blocks, per_byte = offset(ceil_div(m, layout.height), across), 1 + op.encoding.packed

    def position(block: ir.Expr, vector: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The offset of one vector of a block, and whether there is such a vector."""
        row = block // across * layout.height + vector // row_vectors
        column = block % across * layout.width + vector % row_vectors * lanes
        return offset(row, op.k, column), tirx.all(vector < layout.vectors, row < m, column < op.k)

    @script
    def kernel() -> None:
        T.device_entry()
        group = T.cta_id([T.Cast("int32", ceil_div(blocks, layout.teams))])
        thread = T.thread_id([layout.teams * team])
        block, member = T.meta_var((offset(group, layout.teams, thread // team), thread % team))
        values = T.alloc_local((lanes,), op.x_dtype)
        scale: T.float32
        if phase == "encode":
            scale = scales[0]
        else:
            largest: T.uint32 = T.uint32(0)
            for step in range(steps):
                start, exists = T.meta_var(position(block, step * team + member))
                if exists:
                    for lane in T.vectorized(lanes):
                        values[lane] = x[start + lane]
                    for lane in T.unroll(lanes):
                        largest = T.max(largest, op.magnitude_bits(T.Cast("float32", values[lane])))
            if team < WARP:
                for power in T.unroll(team.bit_length() - 1):
                    largest = T.max(largest, exchange(largest, 1 << power))
            else:
                largest = reduce_in_warp("max", largest)
            if team > WARP:
                of_warps = T.alloc_shared((team // WARP,), "uint32")
                if thread % WARP == 0:
                    of_warps[thread // WARP] = largest
                T.cuda.cta_sync()
                for warp in T.unroll(team // WARP):
                    largest = T.max(largest, of_warps[warp])
            stored = T.meta_var(T.Bind(op.stored_scale(largest, tensors)))
            scale = op.divisor(stored, tensors)
            if member == 0 and block < offset(ceil_div(m, layout.height), op.encoding.grid(1, op.k)[1]):
                if phase == "both":
                    scales[block] = stored
                else:
                    emit("red.global.max.u32", scales.ptr_to([0]), T.reinterpret("uint32", scale))

        if phase != "measure":
            codes = T.alloc_local((lanes,), fmt.storage)
            for step in range(steps):
                start, exists = T.meta_var(position(block, step * team + member))
                if exists:
                    for lane in T.vectorized(lanes):
                        values[lane] = x[start + lane]
                    for lane in T.unroll(lanes):
                        codes[lane] = encode(T.Cast("float32", values[lane]) / scale, fmt)
                    if per_byte > 1:
                        for lane in T.unroll(lanes // 2):
                            codes[lane] = codes[2 * lane] | codes[2 * lane + 1] << T.uint8(4)
                    for lane in T.vectorized(lanes // per_byte):
                        data[start // per_byte + lane] = codes[lane]

    return kernel
