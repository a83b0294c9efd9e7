"""Kernels that prepare q, k or v for attention: they rotate each head and quantize it.

A Hadamard rotation of q and k changes no score, but spreads the few large channels that trained keys have.
It works on blocks whose size is the largest power of two that divides the width.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.mma import store_words
from ...intrinsics.ptx import WARP, assign, bind, emit, named, register, when
from ...lowering.casts import encode
from ...lowering.lanes import float_bits
from ...numerics.formats import NATIVE
from ...numerics.scaling import Encoding
from ..core.epilogue import rounded
from ..core.loads import gpu_load, plain_load
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, function
from ..core.vectors import scratch, variable
from ..quantize.problem import Quantization
from ..quantize.row_tile import largest_of
from .problem import View

THREADS, MOST_RUN = 4 * WARP, 16
# The prefill kernel is faster on tiles whose scales are all equal. So with `shares_scale`, the heads whose
# largest magnitude lies in this range, which e4m3 then holds as 2^-3 to 448, all get one scale.
SHARED_SCALE, _SHARING_RANGE = 0.25, (2.0**-5, 112.0)


@dataclass(frozen=True)
class StoreProblem:
    """From "x", which is (tokens, heads, width), to "data", and with row scales to "data_scale"."""

    heads: int
    width: int
    x_dtype: str
    held_as: Encoding | str
    rotates: bool = False
    view: View | None = None  # of x, which then has all its heads
    shares_scale: bool = False

    @property
    def rotated_block(self) -> int:
        return self.width & -self.width if self.rotates else 1


class HeadWriter:
    """A row is one head of one token. `names` are those of x and of the data."""

    def __init__(
        self, problem: StoreProblem, tensors: Tensors, on_gpu: bool, names: tuple[str, str] = ("x", "data")
    ) -> None:
        self.problem, self.tensors, self.on_gpu = problem, tensors, on_gpu
        self.load, self.let = (gpu_load, bind) if on_gpu else (plain_load, variable)
        self.x, self.data = (tensors[name] for name in names)
        self.scales: Any = tensors.buffers.get(f"{names[1]}_scale")
        self.rows = tensors.m * problem.heads
        self.strides = [1 << power for power in range(problem.rotated_block.bit_length() - 1)]
        self.norm, held_as = T.float32(float(np.float32(problem.rotated_block**-0.5))), problem.held_as
        self.quantization = (
            Quantization(problem.width, "float32", held_as) if isinstance(held_as, Encoding) else None
        )

    def start(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        """The flat index of an element in x."""
        if view := self.problem.view:
            row = row // self.problem.heads * view.all_heads + view.first_head + row % self.problem.heads
        return offset(row, self.problem.width, column)

    def neighbours(self, buffer: ir.Var, index: ir.Expr, count: int) -> list[ir.Expr]:
        """Loads neighbours as float32. A CPU asks for one at a time."""
        return floats.load(buffer, index, count) if self.on_gpu else [self.load(buffer, index)]

    def read(self, row: ir.Expr, column: ir.Expr, count: int) -> list[ir.Expr]:
        return self.neighbours(self.x, self.start(row, column), count)

    def read_runs(self, row: ir.Expr, columns: Sequence[ir.Expr]) -> list[list[ir.Expr]]:
        """All that one lane of a GPU holds of a row."""
        return [self.read(row, T.min(at, self.problem.width - self.run), self.run) for at in columns]

    def destination(self, row: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The row of the data, and whether there is one."""
        return row, tirx.const(True)

    def _is_shared(self, largest_bits: ir.Expr) -> ir.Expr:
        if not self.problem.shares_scale:
            return tirx.const(False)
        least, most = map(float_bits, _SHARING_RANGE)
        return tirx.all(largest_bits >= T.uint32(least), largest_bits <= T.uint32(most))

    def scale(self, largest_bits: ir.Expr) -> ir.Expr:
        assert self.quantization
        own = self.quantization.stored_scale(largest_bits)
        return T.Select(self._is_shared(largest_bits), T.float32(SHARED_SCALE), own)

    def code(self, value: ir.Expr) -> ir.Expr:
        held_as = self.problem.held_as
        return encode(value, held_as.format) if isinstance(held_as, Encoding) else rounded(value, held_as)

    def emit_for_cpu(self) -> None:
        with T.parallel(self.rows) as row:
            self.write_on_cpu(row)

    def write_on_cpu(self, row: ir.Expr) -> None:
        width = self.problem.width
        values, scale = scratch(width), None
        with T.serial(width) as column:
            assign(values[column], self.read(row, column, 1)[0] * self.norm)
        for stride in self.strides:
            with T.serial(width // (2 * stride)) as block, T.serial(stride) as nth:
                low, high = (values[(2 * block + half) * stride + nth] for half in (0, 1))
                difference = variable(low - high)
                assign(low, low + high)
                assign(high, difference)
        into, exists = self.destination(row)
        with when(exists):
            if self.quantization:
                largest = variable(T.uint32(0))
                with T.serial(width) as column:
                    assign(largest, T.max(largest, self.quantization.magnitude_bits(values[column])))
                assign(self.scales[into], scale := variable(self.scale(largest)))
            with T.serial(width) as column:
                value = values[column] if scale is None else values[column] / scale
                assign(self.data[offset(into, width, column)], self.code(value))

    @property
    def run(self) -> int:
        """The neighbouring columns that a lane takes at once."""
        return math.gcd(self.problem.width, MOST_RUN)

    @property
    def lanes(self) -> int:
        """The lanes that share a row."""
        return min(WARP, 1 << (self.problem.width // self.run - 1).bit_length())

    @property
    def blocks(self) -> ir.Expr:
        return ceil_div(self.rows, THREADS // self.lanes)

    def write_on_gpu(self, block: ir.Expr, thread: ir.Expr, casts_pairs: bool) -> None:
        """`casts_pairs` says whether the GPU has an instruction that rounds two values to FP8."""
        width, run, lanes = self.problem.width, self.run, self.lanes
        lane, own = thread % lanes, bind(block * (THREADS // lanes) + thread // lanes)
        row = bind(T.min(own, self.rows - 1))  # spare lanes still take part in the shuffles
        into, has_place = self.destination(row)
        exists = tirx.all(own < self.rows, has_place)
        columns = [start + lane * run for start in range(0, width, lanes * run)]
        values = [
            bind(T.Select(at < width, self._normalized(value), T.float32(0)))
            for at, each in zip(columns, self.read_runs(row, columns), strict=True)
            for value in each
        ]
        for stride in self.strides:
            values = [_butterfly(values, nth, stride, run, lanes, lane) for nth in range(len(values))]
        if self.quantization:
            scale = self._divide_by_scale(values)
            with when(tirx.all(exists, lane == 0)):
                assign(self.scales[into], scale)
        for nth, column in enumerate(columns):
            with when(tirx.all(exists, column < width)):
                self._store(offset(into, width, column), values[nth * run : (nth + 1) * run], casts_pairs)

    def _divide_by_scale(self, values: list[ir.Expr]) -> ir.Expr:
        """Divides in place, and gives the scale. The shared one is a power of two, and needs no division."""
        quantization = self.quantization
        assert quantization
        is_native = quantization.encoding.format in NATIVE
        if is_native:
            largest = T.reinterpret("uint32", bind(largest_of(values)))
        else:
            largest = functools.reduce(T.max, map(quantization.magnitude_bits, values))
        largest, scale = ptx.among_lanes(bind(largest), T.max, self.lanes), bind(T.float32(SHARED_SCALE))

        def by_shared_scale() -> None:
            for value in values:
                assign(value, value * T.float32(1 / SHARED_SCALE))

        def by_own_scale() -> None:
            assign(scale, quantization.stored_scale(largest))
            quotients = floats.divide_all(values, scale) if is_native else [each / scale for each in values]
            for value, quotient in zip(values, quotients, strict=True):
                assign(value, quotient)

        ptx.either(self._is_shared(largest), by_shared_scale, by_own_scale)
        return scale

    def _normalized(self, value: ir.Expr) -> ir.Expr:
        """Rounds as a CPU does. The compiler would fuse a plain product with the rotation's first sum."""
        result = register("float32")
        emit("mul.rn.f32", result, value, self.norm)
        return result

    def _store(self, index: ir.Expr, values: list[ir.Expr], casts_pairs: bool) -> None:
        data, codes = self.data, [self.code(value) for value in values]
        if not self.quantization:
            floats.store(data, index, values)
        elif casts_pairs and (fmt := self.quantization.encoding.format) in NATIVE and len(values) >= 4:
            store_words("global", data.ptr_to([index]), floats.pack_fp8(values, fmt.name))
        elif data.dtype.bits == 8 and len(codes) >= 4:
            shifted = [
                T.reinterpret("uint8", code).astype("uint32") << nth % 4 * 8 for nth, code in enumerate(codes)
            ]
            words = [
                bind(functools.reduce(operator.or_, shifted[at : at + 4])) for at in range(0, len(codes), 4)
            ]
            store_words("global", data.ptr_to([index]), words)
        else:
            for nth, code in enumerate(codes):
                assign(data[index + nth], code)


def _butterfly(values: list[ir.Expr], nth: int, stride: int, run: int, lanes: int, lane: ir.Expr) -> ir.Expr:
    own = values[nth]
    if not run <= stride < run * lanes:
        apart = stride if stride < run else stride // lanes
        return bind(values[nth ^ apart] - own if nth & apart else values[nth ^ apart] + own)
    other = T.reinterpret("float32", ptx.exchange(T.reinterpret("uint32", own), stride // run))
    return floats.fused(own, T.Select(lane & stride // run != 0, T.float32(-1), T.float32(1)), other)


def cpu_variant(problem: StoreProblem) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        return function(HeadWriter(problem, tensors, on_gpu=False).emit_for_cpu)

    return Variant("cpu_store_heads", "scalar", build, "cpu_store_heads")


def emit_for_gpu(writers: Sequence[HeadWriter], dependent_launch: bool) -> None:
    """Each writer has blocks of its own."""
    starts = list(itertools.accumulate((each.blocks for each in writers), initial=0))
    ptx.enter_device()
    block, thread = named("block", T.cta_id([starts[-1]])), named("thread", T.thread_id([THREADS]))
    if dependent_launch:
        ptx.wait_for_kernel_before()
    for writer, (start, end) in zip(writers, itertools.pairwise(starts), strict=True):
        with when(T.And(block >= start, block < end)):
            writer.write_on_gpu(block - start, thread, casts_pairs=dependent_launch)  # Hopper has both


def gpu_variant(problem: StoreProblem, dependent_launch: bool) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        return function(lambda: emit_for_gpu([HeadWriter(problem, tensors, on_gpu=True)], dependent_launch))

    return Variant(
        "cuda_store_heads", "shfl.bfly", build, "cuda_store_heads", dependent_launch=dependent_launch
    )
