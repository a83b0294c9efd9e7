"""Copies each token's row to its experts' groups, and adds up what they give back. Indices are clamped."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T
from tvm.target import Target

from ...intrinsics import floats
from ...intrinsics.mma import CHUNK_BYTES, load_words, store_words
from ...intrinsics.ptx import WARP, assign, bind, register, when
from ...lowering.targets import is_cuda
from ..core.epilogue import rounded
from ..core.loads import gpu_load
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant
from ..core.vectors import scratch, variable
from . import launch

_IN_FLIGHT, _MOST_LANES = 8, 8
Copy = tuple[str, str, int]  # from a tensor, to a tensor, with rows of this width


def _clamped(index: ir.Expr, size: Any) -> ir.Expr:
    return T.max(T.min(index, size - 1), 0)


def _copy_in_warp(
    source: ir.Var, start: ir.Expr, into: ir.Var, at: ir.Expr, width: int, lane: ir.Expr
) -> None:
    item = source.dtype.bits // 8
    if (size := math.gcd(CHUNK_BYTES, width * item)) < 4:
        with T.serial(ceil_div(width, WARP)) as turn, when(turn * WARP + lane < width):
            assign(into[at + turn * WARP + lane], source[start + turn * WARP + lane])
        return
    step = size // item
    count = min(_IN_FLIGHT, ceil_div(width, WARP * step))
    with T.serial(ceil_div(width, count * WARP * step), unroll=False) as turn:
        columns = [bind(((turn * count + nth) * WARP + lane) * step) for nth in range(count)]
        held = [[register("uint32") for _ in range(size // 4)] for _ in columns]
        for column, words in zip(columns, held, strict=True):
            load_words("global", words, source.ptr_to([start + T.min(column, width - step)]))
        for column, words in zip(columns, held, strict=True):
            with when(column < width):
                store_words("global", into.ptr_to([at + column]), words)


def take_variant(copies: Sequence[Copy], target: Target) -> Variant:
    """Row r of each copy is row "tokens"[r] of its source. The second free size is the sources' rows."""

    def on_gpu(tensors: Tensors) -> None:
        def copy(row: ir.Expr, lane: ir.Expr) -> None:
            token = bind(_clamped(gpu_load(tensors["tokens"], row), tensors.sizes[1]))
            for source, into, width in copies:
                _copy_in_warp(
                    tensors[source], offset(token, width), tensors[into], offset(row, width), width, lane
                )

        launch.in_warps(target, tensors.m, copy)

    def on_cpu(tensors: Tensors) -> None:
        with T.parallel(tensors.m) as row:
            token = variable(_clamped(tensors["tokens"][row], tensors.sizes[1]))
            for source, into, width in copies:
                with T.serial(width) as column:
                    assign(
                        tensors[into][offset(row, width, column)],
                        tensors[source][offset(token, width, column)],
                    )

    return launch.variant("take_rows", target, on_gpu if is_cuda(target) else on_cpu)


def combine_variant(width: int, top: int, target: Target) -> Variant:
    """A token's `top` rows of "x", times their "shares", are added in float32 in the order of its picks."""
    lanes = math.gcd(width, _MOST_LANES)
    segments = ceil_div(width, WARP * lanes)

    def on_gpu(tensors: Tensors) -> None:
        def add_up(segment: ir.Expr, lane: ir.Expr) -> None:
            token, column = bind(segment // segments), bind((segment % segments * WARP + lane) * lanes)
            with when(column < width):
                totals = [register("float32", T.float32(0)) for _ in range(lanes)]
                for first in range(0, top, _IN_FLIGHT):
                    picks = [offset(token, top, nth) for nth in range(first, min(top, first + _IN_FLIGHT))]
                    rows = [_clamped(gpu_load(tensors["places"], each), tensors.sizes[1]) for each in picks]
                    shares = [gpu_load(tensors["shares"], each) for each in picks]
                    loaded = [floats.load(tensors["x"], offset(row, width, column), lanes) for row in rows]
                    for share, values in zip(shares, loaded, strict=True):
                        totals = [floats.fused(share, *pair) for pair in zip(values, totals, strict=True)]
                floats.store(tensors["out"], offset(token, width, column), totals)

        launch.in_warps(target, offset(tensors.m, segments), add_up)

    def on_cpu(tensors: Tensors) -> None:
        with T.parallel(tensors.m) as token:
            totals, out = scratch(width), tensors["out"]
            with T.serial(width) as column:
                assign(totals[column], T.float32(0))
            with T.serial(offset(token, top), offset(token + 1, top)) as pick:
                row = variable(_clamped(tensors["places"][pick], tensors.sizes[1]))
                share = variable(tensors["shares"][pick].astype("float32"))
                with T.serial(width) as column:
                    value = tensors["x"][offset(row, width, column)].astype("float32")
                    assign(totals[column], totals[column] + share * value)
            with T.serial(width) as column:
                assign(out[offset(token, width, column)], rounded(totals[column], str(out.dtype)))

    return launch.variant("combine_rows", target, on_gpu if is_cuda(target) else on_cpu)
