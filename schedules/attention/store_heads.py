"""Kernels that prepare q, k or v for attention: they rotate each head, quantize it, and put it in its page.

A Hadamard rotation of q and k changes no score, but spreads the few large channels that trained keys have.
It works on blocks whose size is the largest power of two that divides the width.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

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
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, function
from ..core.vectors import scratch, variable
from ..quantize.problem import Quantization
from .problem import View
from .sequences import Load, gpu_load, plain_load

_WARPS, _MOST_RUN = 4, 16
# The prefill kernel is faster on tiles whose scales are all equal. So with `shares_scale`, the heads whose
# largest magnitude lies in this range, which e4m3 then holds as 2^-3 to 448, all get one scale.
SHARED_SCALE, _SHARING_RANGE = 0.25, (2.0**-5, 112.0)


@dataclass(frozen=True)
class StoreProblem:
    """From "x", which is (tokens, heads, width), to "data", and with row scales to "data_scale".

    With `page_tokens`, these are pools of pages, and x holds the last tokens of each sequence, as attention's
    packed queries do. "lengths" already counts them. A token past the last end is padding. Neither that nor
    one that has no place in the pool is written.
    """

    heads: int
    width: int
    x_dtype: str
    held_as: Encoding | str
    rotates: bool = False
    page_tokens: int | None = None
    view: View | None = None  # of x, which then has all its heads
    shares_scale: bool = False

    @property
    def rotated_block(self) -> int:
        return self.width & -self.width if self.rotates else 1


class _Kernel:
    def __init__(self, problem: StoreProblem, tensors: Tensors, load: Load, let: Callable) -> None:
        self.problem, self.tensors, self.load, self.let = problem, tensors, load, let
        self.strides = [1 << power for power in range(problem.rotated_block.bit_length() - 1)]
        self.norm, held_as = T.float32(float(np.float32(problem.rotated_block**-0.5))), problem.held_as
        self.quantization = (
            Quantization(problem.width, "float32", held_as) if isinstance(held_as, Encoding) else None
        )

    def start(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        """In x."""
        if view := self.problem.view:
            row = row // self.problem.heads * view.all_heads + view.first_head + row % self.problem.heads
        return offset(row, self.problem.width, column)

    def destination(self, row: ir.Expr, ended: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The row of the pool, and whether there is one. `ended` counts the sequences before the row's."""
        (_, columns, batch, pages), heads, tokens = (
            self.tensors.sizes,
            self.problem.heads,
            self.problem.page_tokens,
        )
        own = self.let(T.min(ended, batch - 1))
        end, length = (self.load(self.tensors[name], own) for name in ("ends", "lengths"))
        position = self.let(length - (end - row // heads))
        column = self.let(T.min(T.max(position // tokens, 0), columns - 1))
        page = self.let(self.load(self.tensors["table"], offset(own, columns, column)))
        exists = tirx.all(ended < batch, column == position // tokens, page >= 0, page < pages)
        return self.let((page * heads + row % heads) * tokens + position % tokens), exists

    def scale(self, largest_bits: ir.Expr) -> ir.Expr:
        assert self.quantization
        own, (least, most) = self.quantization.stored_scale(largest_bits), map(float_bits, _SHARING_RANGE)
        shares = tirx.all(largest_bits >= T.uint32(least), largest_bits <= T.uint32(most))
        return T.Select(shares, T.float32(SHARED_SCALE), own) if self.problem.shares_scale else own

    def code(self, value: ir.Expr) -> ir.Expr:
        held_as = self.problem.held_as
        return encode(value, held_as.format) if isinstance(held_as, Encoding) else rounded(value, held_as)

    def emit_for_cpu(self) -> None:
        tensors, width, heads = self.tensors, self.problem.width, self.problem.heads
        with T.parallel(tensors.m * heads) as row:
            values, into, exists, scale = scratch(width), row, tirx.const(True), None
            with T.serial(width) as column:
                assign(values[column], self.load(tensors["x"], self.start(row, column)) * self.norm)
            for stride in self.strides:
                with T.serial(width // (2 * stride)) as block, T.serial(stride) as nth:
                    low, high = (values[(2 * block + half) * stride + nth] for half in (0, 1))
                    difference = variable(low - high)
                    assign(low, low + high)
                    assign(high, difference)
            if self.problem.page_tokens:
                ended = variable(T.int32(0))
                with T.serial(tensors.sizes[2]) as batch:
                    assign(ended, ended + (tensors["ends"][batch] <= row // heads).astype("int32"))
                into, exists = self.destination(row, ended)
            with when(exists):
                if self.quantization:
                    largest = variable(T.uint32(0))
                    with T.serial(width) as column:
                        assign(largest, T.max(largest, self.quantization.magnitude_bits(values[column])))
                    assign(
                        tensors["data_scale"][into],
                        scale := variable(self.scale(largest)),
                    )
                with T.serial(width) as column:
                    value = values[column] if scale is None else values[column] / scale
                    assign(tensors["data"][offset(into, width, column)], self.code(value))

    def emit_for_gpu(self, dependent_launch: bool) -> None:
        """A few lanes take a head of a token, each in runs of neighbours. With pages it is the whole warp,
        which also finds the token's sequence.
        """
        problem, tensors, width = self.problem, self.tensors, self.problem.width
        share = 1 << (ceil_div(width, WARP) - 1).bit_length() if problem.page_tokens else _MOST_RUN
        run = math.gcd(width, share, _MOST_RUN)
        lanes = WARP if problem.page_tokens else min(WARP, 1 << (width // run - 1).bit_length())
        rows, at_once = tensors.m * problem.heads, _WARPS * WARP // lanes
        ptx.enter_device()
        block = named("block", T.cta_id([ceil_div(rows, at_once)]))
        thread = named("thread", T.thread_id([_WARPS * WARP]))
        if dependent_launch:
            ptx.wait_for_kernel_before()
        lane, own = thread % lanes, bind(block * at_once + thread // lanes)
        row = bind(T.min(own, rows - 1))  # spare lanes still take part in the shuffles
        columns = [start + lane * run for start in range(0, width, lanes * run)]
        runs = [floats.load(tensors["x"], self.start(row, T.min(at, width - run)), run) for at in columns]
        values = [
            bind(T.Select(at < width, self._normalized(value), T.float32(0)))
            for at, each in zip(columns, runs, strict=True)
            for value in each
        ]
        for stride in self.strides:
            values = [_butterfly(values, nth, stride, run, lanes, lane) for nth in range(len(values))]
        into, exists = row, own < rows
        if problem.page_tokens:
            ended = ptx.count_in_warp(
                tensors.sizes[2],
                lane,
                lambda batch: self.load(tensors["ends"], batch) <= row // problem.heads,
            )
            into, has_place = self.destination(row, ended)
            exists = tirx.all(exists, has_place)
        if self.quantization:
            largest = bind(functools.reduce(T.max, map(self.quantization.magnitude_bits, values)))
            largest = ptx.among_lanes(largest, T.max, lanes)
            scale = bind(self.scale(largest))
            with when(tirx.all(exists, lane == 0)):
                assign(tensors["data_scale"][into], scale)
            is_narrow = self.quantization.encoding.format in NATIVE
            values = floats.divide_all(values, scale) if is_narrow else [value / scale for value in values]
        for nth, column in enumerate(columns):
            with when(tirx.all(exists, column < width)):
                self._store(offset(into, width, column), values[nth * run : (nth + 1) * run])

    def _normalized(self, value: ir.Expr) -> ir.Expr:
        """Rounded as on a CPU. The compiler would fuse a plain product with the rotation's first sum."""
        result = register("float32")
        emit("mul.rn.f32", result, value, self.norm)
        return result

    def _store(self, index: ir.Expr, values: list[ir.Expr]) -> None:
        data, codes = self.tensors["data"], [self.code(value) for value in values]
        if not self.quantization:
            floats.store(data, index, values)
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
        return function(_Kernel(problem, tensors, plain_load, variable).emit_for_cpu)

    return Variant("cpu_store_heads", "scalar", build, "cpu_store_heads")


def gpu_variant(problem: StoreProblem, dependent_launch: bool) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        return function(lambda: _Kernel(problem, tensors, gpu_load, bind).emit_for_gpu(dependent_launch))

    return Variant(
        "cuda_store_heads", "shfl.bfly", build, "cuda_store_heads", dependent_launch=dependent_launch
    )
