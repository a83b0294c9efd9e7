"""The direct path, for small M: operands go from global memory to registers, and are cast there.

No value is used twice, so shared memory would gain nothing. A block's warps share out K, and add up in
a fixed order. A lane takes neighbours along K, in wide loads: any order of K gives the same sum.
"""

from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....compat.script_parser import script
from ....intrinsics import mma
from ....intrinsics.layouts import PAIRS
from ....intrinsics.mma import ROWS
from ....intrinsics.ptx import WARP, assign, bind, when
from ...core import raster
from ...core.scheduler import WorkTile
from ...core.tensors import Tensors, ceil_div
from .accumulator import Accumulator, Terms
from .operand import Operand, Run, operands_of
from .plan import TILE_K, Plan
from .tiles import Tiles

WARPS = 8  # which is also the number of a tile's sums that a lane holds
_LOADED_REGISTERS = 64  # a lane fills so many before it uses any, to hide the latency


def kernel(plan: Plan, tile_n: int, tensors: Tensors) -> tirx.PrimFunc:
    gemm, m, n = plan.gemm, tensors.m, plan.gemm.n
    span = mma.DEPTH if plan.terms(gemm.b) > 1 else plan.period or TILE_K  # terms take up registers
    every, across = Tiles(gemm, tensors, (ROWS, tile_n), raster.along_m, WARPS * WARP), tile_n // ROWS
    is_cheap = all(not plan.is_decoded(s) and not s.transposed and s.alignment >= 8 for s in plan.matrices)
    registers = span // 8 * (gemm.a.item_bytes + across * gemm.b.item_bytes)
    in_flight = max(1, _LOADED_REGISTERS // (2 if plan.period else 1) // registers) if is_cheap else 1

    def read(operand: Operand, row: Any, k: Any, lane: ir.Expr) -> list[tuple[Run, list[ir.Expr]]]:
        runs = (Run(row + lane // 4 + half, k + lane % 4 * (span // 4), span // 4) for half in (0, 8))
        return [(run, operand.read(run)) for run in runs]

    def steps(operand: Operand, halves: list[tuple[Run, list[ir.Expr]]]) -> Terms:
        upper, lower = (operand.widen(*half) for half in halves)
        if plan.is_wide(operand.matrix):
            upper, lower = [operand.regrouped(upper[0])], [operand.regrouped(lower[0])]
        return [mma.steps_from_rows(*term) for term in zip(upper, lower, strict=True)]

    def body(own: WorkTile, thread: ir.Expr) -> None:
        warp, lane = thread // WARP, thread % WARP
        batch, top, left = own.batch, own.row, own.column
        a, b = operands_of(plan, tensors, batch)
        rows_of = (a, lambda _, row: top + row), (b, lambda tile, row: left + tile * ROWS + row)
        sums = Accumulator(plan, 1, across)
        with T.serial(ceil_div(gemm.k, in_flight * WARPS * span), unroll=False) as turn:
            starts = [((turn * in_flight + ahead) * WARPS + warp) * span for ahead in range(in_flight)]
            weights = [[read(b, left + tile * ROWS, k, lane) for tile in range(across)] for k in starts]
            tokens = [read(a, top, k, lane) for k in starts]
            for k, a_tile, b_tiles in zip(starts, tokens, weights, strict=True):
                with sums.period(*rows_of, k, lane):
                    sums.add([steps(a, a_tile)], [steps(b, tile) for tile in b_tiles])

        parts = T.alloc_shared((across, 8, WARPS, WARP), "float32")
        for tile in range(across):
            for index in range(8):
                assign(parts[tile, index, warp, lane], sums.total[0, tile, index])
        T.evaluate(T.cuda.cta_sync())
        down, right = PAIRS.position(lane, warp)
        for tile in range(across):
            row, column = top + down, left + tile * ROWS + right
            with when(tirx.all(own.owns(row, m), column < n)):
                total = bind(
                    sum((parts[tile, warp, w, lane] for w in range(1, WARPS)), parts[tile, warp, 0, lane])
                )
                at = gemm.out_index(tensors, batch, row, column)
                assign(tensors["out"][at], gemm.epilogue.evaluate(tensors, batch, row, column, total))

    @script
    def direct() -> None:
        T.device_entry()
        # Left alone, the assembler saves registers by loading late.
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 2 if is_cheap else 1})
        block = T.cta_id([every.blocks])
        thread = T.thread_id([WARPS * WARP])
        every.run(block, thread, body)

    return direct
