"""Kernels that prepare q, k or v for attention: they rotate each head, quantize it, and put it in its page.

A Hadamard rotation of q and k changes no score, but spreads the few large channels that trained keys have.
It works on blocks whose size is the largest power of two that divides the width.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import ptx
from ...intrinsics.ptx import WARP, assign, bind, emit, named, register, when
from ...lowering.casts import encode
from ...numerics.scaling import Encoding
from ..core.epilogue import rounded
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, function
from ..core.vectors import scratch, variable
from ..quantize.problem import Quantization
from .problem import View
from .sequences import Load, gpu_load, plain_load

_WARPS = 4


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

    @property
    def rotated_block(self) -> int:
        return self.width & -self.width if self.rotates else 1


class _Kernel:
    def __init__(self, problem: StoreProblem, tensors: Tensors, load: Load, let: Callable) -> None:
        self.problem, self.tensors, self.load, self.let = problem, tensors, load, let
        self.strides = [1 << power for power in range(problem.rotated_block.bit_length() - 1)]
        held_as = problem.held_as
        self.quantization = (
            Quantization(problem.width, "float32", held_as) if isinstance(held_as, Encoding) else None
        )

    def read(self, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        norm = T.float32(float(np.float32(self.problem.rotated_block**-0.5)))
        if view := self.problem.view:
            row = row // self.problem.heads * view.all_heads + view.first_head + row % self.problem.heads
        return self.load(self.tensors["x"], offset(row, self.problem.width, column)) * norm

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

    def code(self, value: ir.Expr, scale: Any) -> ir.Expr:
        held_as = self.problem.held_as
        return (
            encode(value / scale, held_as.format)
            if isinstance(held_as, Encoding)
            else rounded(value, held_as)
        )

    def emit_for_cpu(self) -> None:
        tensors, width, heads = self.tensors, self.problem.width, self.problem.heads
        with T.parallel(tensors.m * heads) as row:
            values, into, exists, scale = scratch(width), row, tirx.const(True), None
            with T.serial(width) as column:
                assign(values[column], self.read(row, column))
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
                        scale := variable(self.quantization.stored_scale(largest)),
                    )
                with T.serial(width) as column:
                    assign(tensors["data"][offset(into, width, column)], self.code(values[column], scale))

    def emit_for_gpu(self, dependent_launch: bool) -> None:
        """A warp takes a head of a token."""
        tensors, width, rows = self.tensors, self.problem.width, self.tensors.m * self.problem.heads
        ptx.enter_device()
        block = named("block", T.cta_id([ceil_div(rows, _WARPS)]))
        thread = named("thread", T.thread_id([_WARPS * WARP]))
        if dependent_launch:
            ptx.wait_for_kernel_before()
        lane, row = thread % WARP, bind(block * _WARPS + thread // WARP)
        with when(row < rows):
            columns = [lane + start for start in range(0, width, WARP)]
            values = [
                bind(T.Select(at < width, self.read(row, T.min(at, width - 1)), T.float32(0)))
                for at in columns
            ]
            for stride in self.strides:
                values = [_butterfly(values, nth, stride, lane) for nth in range(len(values))]
            into, exists, scale = row, tirx.const(True), None
            if self.problem.page_tokens:
                into, exists = self.destination(row, self._count_ended(row, lane))
            if self.quantization:
                largest = bind(functools.reduce(T.max, map(self.quantization.magnitude_bits, values)))
                emit("redux_sync.max.u32", largest, largest, T.uint32(0xFFFFFFFF))
                scale = bind(self.quantization.stored_scale(largest))
                with when(tirx.all(exists, lane == 0)):
                    assign(tensors["data_scale"][into], scale)
            for column, value in zip(columns, values, strict=True):
                with when(tirx.all(exists, column < width)):
                    assign(tensors["data"][offset(into, width, column)], self.code(value, scale))

    def _count_ended(self, row: ir.Expr, lane: ir.Expr) -> ir.Expr:
        batch, count = self.tensors.sizes[2], register("uint32", T.uint32(0))
        with T.serial(ceil_div(batch, WARP)) as turn:
            end = self.load(self.tensors["ends"], T.min(turn * WARP + lane, batch - 1))
            has_ended = tirx.all(turn * WARP + lane < batch, end <= row // self.problem.heads)
            assign(count, count + has_ended.astype("uint32"))
        emit("redux_sync.add.u32", count, count, T.uint32(0xFFFFFFFF))
        return count.astype("int32")


def _butterfly(values: list[ir.Expr], nth: int, stride: int, lane: ir.Expr) -> ir.Expr:
    own = values[nth]
    if stride >= WARP:
        other = values[nth ^ stride // WARP]
        return bind(other - own if nth & stride // WARP else other + own)
    other = T.reinterpret("float32", ptx.exchange(T.reinterpret("uint32", own), stride))
    return bind(T.Select(lane & stride != 0, other - own, other + own))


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
