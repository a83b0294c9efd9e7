"""The register, shared and native paths: one loop over a pipeline of tiles that cp.async fills ahead."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics.layouts import PAIRS
from ....intrinsics.mma import DEPTH, ROWS
from ....intrinsics.ptx import WARP, assign, emit, enter_device, named, register, when
from ...core import raster
from ...core.scheduler import WorkTile
from ...core.tensors import Tensors, ceil_div
from ...core.variant import function
from ..problem import Gemm
from .accumulator import Accumulator, RowOf
from .operand import operands_of
from .plan import TILE_K, Plan
from .shared import SharedTiles
from .tiles import Tiles

# What a block may have on every card. Ada and consumer cards give no more than 99 KiB.
_SHARED_BYTES = 96 * 1024
_MOST_STAGES = 4


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    tile_k: int = TILE_K
    # Multiplies a tile's last fragments after the next barrier, while the first new ones are on their way.
    defers: bool = False

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP

    def stage_bytes(self, plan: Plan) -> int:
        tiles = zip(plan.matrices, (self.tile_m, self.tile_n), strict=True)
        return sum(
            rows * self.tile_k * plan.terms(matrix) * plan.shared_item_bytes(matrix) for matrix, rows in tiles
        )

    def stages(self, plan: Plan) -> int:
        return min(_MOST_STAGES, (_SHARED_BYTES - 4 * plan.gemm.scheduler_words) // self.stage_bytes(plan))


def _store(
    gemm: Gemm,
    tensors: Tensors,
    sums: ir.Var,
    tile: WorkTile,
    rows_of: tuple[RowOf, RowOf],
    lane: ir.Expr,
    apart: int,
) -> None:
    """A lane's sums `apart` from each other lie side by side in the output."""
    m, n, out = tensors.m, gemm.n, tensors["out"]
    lanes = 2 if n % 2 == 0 and gemm.epilogue.stores_floats else 1
    with T.unroll(sums.shape[0]) as i, T.unroll(sums.shape[1]) as j, T.unroll(8 // lanes) as nth:
        index = nth if lanes == 1 else nth // apart * (2 * apart) + nth % apart
        down, right = PAIRS.position(lane, index)
        row, column = rows_of[0](i, down), rows_of[1](j, right)
        # With no branch around the epilogue, the compiler loads each scale once, and early.
        inside = T.min(row, m - 1), T.min(column, n - lanes)
        values = T.alloc_local((lanes,), out.dtype)
        for each in range(lanes):
            assign(
                values[each],
                gemm.epilogue.evaluate(
                    tensors, tile.batch, inside[0], inside[1] + each, sums[i, j, index + each * apart]
                ),
            )
        at = gemm.out_index(tensors, tile.batch, row, column)
        with when(tirx.all(tile.owns(row, m), column < n)):
            if lanes == 1:
                assign(out[at], values[0])
            else:
                assign(out[T.Ramp(at, T.int64(1), lanes)], values[T.Ramp(0, 1, lanes)])


def kernel(plan: Plan, config: Config, tensors: Tensors) -> tirx.PrimFunc:
    stages, tile_k, period = config.stages(plan), config.tile_k, plan.period or config.tile_k
    every = Tiles(plan.gemm, tensors, (config.tile_m, config.tile_n), raster.grouped, config.threads)
    down, across = config.tile_m // config.warps_m // ROWS, config.tile_n // config.warps_n // ROWS

    def body(own: WorkTile, thread: ir.Expr) -> None:
        warp, lane = thread // WARP, thread % WARP
        top, left = own.row, own.column
        warp_top, warp_left = warp // config.warps_n * (down * ROWS), warp % config.warps_n * (across * ROWS)

        pool = SMEMPool()
        a, b = operands_of(plan, tensors, own.batch)
        a_tiles, b_tiles = (
            SharedTiles(a, config.tile_m, tile_k, stages, pool),
            SharedTiles(b, config.tile_n, tile_k, stages, pool),
        )
        pool.commit()
        rows_of: tuple[RowOf, RowOf] = (
            lambda tile, row: top + (warp_top + tile * ROWS + a_tiles.row_of(row)),
            lambda tile, row: left + (warp_left + tile * ROWS + b_tiles.row_of(row)),
        )

        def start_copies(k_tile: ir.Expr) -> list[Callable[[], None]]:
            """Past the end of K it copies zeros, which saves a branch."""
            finishes = [
                tiles.start_copy(k_tile % stages, first, k_tile * tile_k, thread, config.threads)
                for tiles, first in ((a_tiles, top), (b_tiles, left))
            ]
            emit("cp.async.commit_group")
            return finishes

        def wait_for_next_tile() -> None:
            emit("cp.async.wait_group", stages - 2)
            T.evaluate(T.cuda.cta_sync())

        def load(stage: ir.Expr, k: int) -> list[list[ir.Expr]]:
            left_words = [a_tiles.load(stage, warp_top + i * ROWS, k, lane) for i in range(down)]
            return left_words + [b_tiles.load(stage, warp_left + j * ROWS, k, lane) for j in range(across)]

        def multiply(words: list[list[ir.Expr]]) -> None:
            sums.add(
                [a_tiles.steps(each) for each in words[:down]], [b_tiles.steps(each) for each in words[down:]]
            )

        def multiply_tile(k_tile: ir.Expr) -> None:
            for start in range(0, tile_k, period):
                with sums.period((a, rows_of[0]), (b, rows_of[1]), k_tile * tile_k + start, lane):
                    for k in range(start, start + period, DEPTH):
                        multiply(load(k_tile % stages, k))

        def multiply_one_step_behind(k_tile: ir.Expr) -> None:
            words = deferred
            for k in range(0, tile_k, DEPTH):
                words, before = load(k_tile % stages, k), words
                multiply(before)
            for kept, word in zip(itertools.chain(*deferred), itertools.chain(*words), strict=True):
                assign(kept, word)

        sums = Accumulator(plan, down, across)
        counts = [a_tiles.words] * down + [b_tiles.words] * across if config.defers else []
        deferred = [[register("uint32", T.uint32(0)) for _ in range(count)] for count in counts]
        with T.serial(stages - 1, unroll=False) as k_tile:
            for finish in start_copies(k_tile):
                finish()
        wait_for_next_tile()
        with T.serial(ceil_div(plan.gemm.k, tile_k), unroll=False) as k_tile:
            finishes = start_copies(k_tile + (stages - 1))
            (multiply_one_step_behind if config.defers else multiply_tile)(k_tile)
            # A tile that is not the next one is stored after the barrier, which gives its loads longer.
            for step in [*finishes, wait_for_next_tile] if stages == 2 else [wait_for_next_tile, *finishes]:
                step()
        if config.defers:
            multiply(deferred)
        emit("cp.async.wait_group", 0)
        _store(plan.gemm, tensors, sums.total, own, rows_of, lane, apart=4 if b_tiles.interleaves_rows else 1)

    def whole() -> None:
        # Left alone, the assembler spills a convolution's addresses to fit one more block on an SM.
        enter_device(blocks_per_sm=1 if plan.gemm.image_rows else None)
        block, thread = (
            named("block", T.cta_id([every.blocks])),
            named("thread", T.thread_id([config.threads])),
        )
        every.run(block, thread, body)

    return function(whole)
