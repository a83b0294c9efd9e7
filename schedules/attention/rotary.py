"""Rotary position embedding, which reads the heads of q and k where a merged projection wrote them."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.ptx import assign, bind, named, when
from ..core.epilogue import rounded
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, function
from .problem import View

_THREADS, _MOST_LANES = 128, 8


@dataclass(frozen=True)
class RotaryProblem:
    """out = x * cos + rotate_half(x) * sin, on the first `rotated` columns of each head. The rest are copied.

    rotate_half(x) is x's second half, negated, and then its first. x is (tokens, heads, width), and the
    tables are (positions, rotated). They repeat, so that a batch's sequences can share them.
    """

    heads: int
    width: int
    rotated: int
    x_dtype: str
    table_dtype: str
    out_dtype: str
    view: View  # of x, which has all its heads

    @property
    def half(self) -> int:
        return self.rotated // 2

    def x_index(self, token: Any, head: Any, column: Any) -> ir.Expr:
        return offset(offset(token, self.view.all_heads, self.view.first_head + head), self.width, column)

    def out_index(self, token: Any, head: Any, column: Any) -> ir.Expr:
        return offset(offset(token, self.heads, head), self.width, column)

    def table_index(self, tensors: Tensors, token: ir.Expr, column: Any) -> ir.Expr:
        return offset(T.truncmod(token, tensors.sizes[1]), self.rotated, column)


def turned(x: list[ir.Expr], cos: list[ir.Expr], sin: list[ir.Expr]) -> list[ir.Expr]:
    """Each list has some columns of the first half, and then the same of the second."""
    half = len(x) // 2
    low = [x[nth] * cos[nth] - x[nth + half] * sin[nth] for nth in range(half)]
    return low + [x[nth] * cos[nth] + x[nth - half] * sin[nth] for nth in range(half, 2 * half)]


def _emit_for_gpu(op: RotaryProblem, tensors: Tensors, dependent_launch: bool) -> None:
    """A thread takes a vector from each half of a head, or one that is only copied."""
    lanes, out = math.gcd(_MOST_LANES, op.half, op.width), tensors["out"]
    parts = (op.width - op.half) // lanes
    count = offset(tensors.m, op.heads * parts)
    ptx.enter_device()
    block = named("block", T.cta_id([ceil_div(count, _THREADS).astype("int32")]))
    place = bind(offset(block, _THREADS, named("thread", T.thread_id([_THREADS]))))
    token = bind((place // (op.heads * parts)).astype("int32"))
    within = bind((place % (op.heads * parts)).astype("int32"))
    head, column = within // parts, within % parts * lanes
    source, into, row = (
        bind(index)
        for index in (
            op.x_index(token, head, column),
            op.out_index(token, head, column),
            op.table_index(tensors, token, column),
        )
    )

    def halves(name: str, index: ir.Expr) -> list[ir.Expr]:
        return [each for at in (0, op.half) for each in floats.load(tensors[name], index + at, lanes)]

    def turn() -> None:
        values = turned(halves("x", source), halves("cos", row), halves("sin", row))
        floats.store(out, into, values[:lanes])
        floats.store(out, into + op.half, values[lanes:])

    def copy() -> None:
        floats.store(out, into + op.half, floats.load(tensors["x"], source + op.half, lanes))

    if dependent_launch:
        ptx.wait_for_kernel_before()
    with when(place < count):
        if op.rotated == op.width:
            turn()
        else:
            ptx.either(column < op.half, turn, copy)


def _emit_for_cpu(op: RotaryProblem, tensors: Tensors) -> None:
    def load(name: str, index: ir.Expr) -> ir.Expr:
        return tensors[name][index].astype("float32")

    with T.parallel(tensors.m) as token, T.serial(op.heads) as head:
        with T.serial(op.half) as first:
            columns = first, first + op.half
            x = [load("x", op.x_index(token, head, column)) for column in columns]
            cos, sin = (
                [load(name, op.table_index(tensors, token, column)) for column in columns]
                for name in ("cos", "sin")
            )
            for column, value in zip(columns, turned(x, cos, sin), strict=True):
                assign(tensors["out"][op.out_index(token, head, column)], rounded(value, op.out_dtype))
        with T.serial(op.rotated, op.width) as column:
            value = rounded(load("x", op.x_index(token, head, column)), op.out_dtype)
            assign(tensors["out"][op.out_index(token, head, column)], value)


def cpu_variant(problem: RotaryProblem) -> Variant:
    return Variant(
        "cpu_rotary",
        "scalar",
        lambda tensors: function(lambda: _emit_for_cpu(problem, tensors)),
        "cpu_rotary",
    )


def gpu_variant(problem: RotaryProblem, dependent_launch: bool) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        return function(lambda: _emit_for_gpu(problem, tensors, dependent_launch))

    return Variant("cuda_rotary", "general-purpose", build, "cuda_rotary", dependent_launch=dependent_launch)
