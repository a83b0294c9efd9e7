"""What the CPU schedules need to know about the instruction set, and vectors to go with it."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.target import Target, codegen

from ...lowering.lanes import ON_THE_STACK


@dataclass(frozen=True)
class Vectors:
    name: str
    lanes: int  # of float32
    registers: int
    has_pairs: bool = False  # AVX-512's dot products of bfloat16
    has_tiles: bool = False  # AMX's

    def at(self, start: ir.Expr) -> ir.Expr:
        """The index of one vector."""
        return tirx.Ramp(start, tirx.const(1, start.ty.dtype), self.lanes)

    def splat(self, scalar: ir.Expr) -> ir.Expr:
        return tirx.Broadcast(scalar, self.lanes)

    def fold(self, combine: Any, vector: ir.Expr) -> ir.Expr:
        """Reduces a vector to a scalar, half against half."""
        width = self.lanes
        while width > 1:
            width //= 2
            halves = [tirx.Shuffle([vector], list(range(start, start + width))) for start in (0, width)]
            vector = combine(*halves)
        return vector

    def transpose(
        self, source: ir.Var, start: Any, pitch: int, into: ir.Var, at: Any, its_pitch: int
    ) -> None:
        """Copies a square of words, with one shuffle for each row in each of log2(lanes) rounds."""
        lanes, rows = self.lanes, [variable(source[self.at(start + i * pitch)]) for i in range(self.lanes)]
        for apart in (1 << power for power in range(lanes.bit_length() - 1)):
            low = [lanes + j - apart if j & apart else j for j in range(lanes)]
            high = [lanes + j if j & apart else j + apart for j in range(lanes)]
            rows = [
                variable(tirx.Shuffle([rows[i & ~apart], rows[i | apart]], high if i & apart else low))
                for i in range(lanes)
            ]
        for i, row in enumerate(rows):
            T.buffer_store(into, row, [self.at(at + i * its_pitch)])

    def variables(self, shape: tuple[int, ...], dtype: str = "float32") -> ir.Var:
        """Allocates vectors that LLVM keeps in registers, as long as only constants index them."""
        return T.alloc_buffer(shape, f"{dtype}x{self.lanes}", layout=None, annotations=ON_THE_STACK)

    def zeros(self, rows: int, columns: int) -> ir.Var:
        sums = self.variables((rows, columns))
        with T.unroll(rows) as i, T.unroll(columns) as j:
            T.buffer_store(sums, self.splat(T.float32(0)), [i, j])
        return sums


def vectors_of(target: Target) -> Vectors:
    if "aarch64" in target.attrs["mtriple"] or "arm64" in target.attrs["mtriple"]:
        return Vectors("NEON", 4, 32)
    for name, feature, lanes, registers in (("AVX-512", "avx512bw", 16, 32), ("AVX2", "avx2", 8, 16)):
        if codegen.target_has_features(feature, target):
            has_pairs, has_tiles = (
                codegen.target_has_features(x, target) for x in ("avx512bf16", "amx-bf16")
            )
            return Vectors(name, lanes, registers, bool(has_pairs), bool(has_tiles))
    return Vectors("128-bit vector", 4, 16)


def scratch(size: Any, dtype: str = "float32") -> ir.Var:
    """Allocates from TVM's workspace pool, of which each thread has its own."""
    return T.alloc_buffer((size,), dtype, layout=None)


def prefetch(buffer: ir.Var, index: ir.Expr) -> None:
    """Asks for data that is soon to be read. An index past the end does no harm."""
    for_reading, into_every_cache, is_data = (tirx.const(each, "int32") for each in (0, 3, 1))
    address = T.address_of(buffer[index])
    T.evaluate(
        tirx.call_llvm_intrin("void", "llvm.prefetch", address, for_reading, into_every_cache, is_data)
    )


def variable(value: ir.Expr) -> ir.Expr:
    """Evaluates once, here. TVM's simplifier would copy a plain binding to each of its uses."""
    buffer = T.alloc_buffer((1,), str(value.ty.dtype), layout=None, annotations=ON_THE_STACK)
    T.buffer_store(buffer, value, [0])
    return buffer[0]
