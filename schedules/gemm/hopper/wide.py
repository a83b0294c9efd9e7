"""A Hopper kernel for large M and operands of one width: persistent blocks of three warpgroups.

Two consumer warpgroups multiply 64 rows each. While one promotes its partial sums, the other keeps the
tensor cores busy. In the producer, one warp drives TMA, one serves the epilogue and one fetches block scales.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES
from ....intrinsics.ptx import WARP, WARPGROUP, emit, named, register, when
from ...core import raster
from ...core.matrix import ScaleGrid
from ...core.scheduler import GroupedTileScheduler, WorkTile
from ...core.tensors import Tensors, item_bytes
from ...core.variant import Variant, function
from ...sm90.accumulator import Accumulator, Batches, instruction_columns, shared_steps
from ...sm90.block_scales import BlockScales, rows_per_scale
from ...sm90.exchange import Exchange
from ...sm90.loader import Box, load_stage
from ...sm90.mainloop import mainloop
from ...sm90.pipeline import Pipeline
from ...sm90.tma_store import TmaStoreEpilogue
from ..problem import Gemm
from . import parts

TILE_M = 2 * wgmma.ROWS
WIDTHS = 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256
_CONSUMERS = 2 * WARPGROUP
_FIRST_PRODUCER_WARP = _CONSUMERS // WARP
_BARRIER_BYTES, _LEAST_K_TILES_TO_SPLIT = 256, 16


@dataclass(frozen=True)
class Config:
    tile_n: int
    split: int = 1  # with 2, a cluster shares each tile's K, and a block takes only one tile
    group_m: int = raster.GROUP_M
    slots: int = 2  # of the epilogue, which takes room from the stages

    @property
    def tile(self) -> tuple[int, int]:
        return TILE_M, self.tile_n

    def stages(self, gemm: Gemm) -> int:
        taken = (
            TmaStoreEpilogue.shared_bytes(gemm.epilogue, parts.output_tile(gemm, self.tile), self.slots)
            + _BARRIER_BYTES
        )
        taken += BlockScales.shared_bytes((gemm.a, gemm.b), self.tile)
        taken += 4 * gemm.scheduler_words
        return (tma.SHARED_MEMORY_BYTES - taken) // (sum(self.tile) * SWIZZLE_BYTES)


def decline(gemm: Gemm) -> str:
    if parts.is_mixed(gemm):
        return "the weights must be widened"
    if not (gemm.epilogue.stores_floats or gemm.epilogue.stores_codes):
        return f"the kernel for large M does not store {gemm.epilogue.dtype}"
    if gemm.out_columns * item_bytes(gemm.epilogue.dtype) % tma.ROW_ALIGNMENT:
        return (
            f"TMA stores need output rows of a multiple of 16 bytes, which N={gemm.out_columns} does not give"
        )
    if isinstance(gemm.b.scales, ScaleGrid) and rows_per_scale(gemm.b.scales, 64) < 32:
        return "the kernel for large M needs the weights' blocks to have a multiple of 32 rows"
    return ""


def configs(gemm: Gemm) -> Iterator[Config]:
    if not decline(gemm):
        # A tile's output must still fill one TMA store, and block scales need long runs of columns.
        is_coarse = gemm.is_gated or parts.has_block_scales(gemm)
        widths = [
            x
            for x in WIDTHS
            if not is_coarse or (x % 32 == 0 and x >= 128) or (x == 64 and not gemm.is_gated)
        ]
        widths = [x for x in widths if x * item_bytes(gemm.epilogue.dtype) >= SWIZZLE_BYTES]
        for narrower, tile_n in itertools.pairwise((0, *widths)):
            if narrower < gemm.n:
                yield Config(tile_n)
                if tile_n >= TILE_M and not gemm.groups and parts.k_tiles(gemm) >= _LEAST_K_TILES_TO_SPLIT:
                    yield Config(tile_n, split=2)


def other_configs(gemm: Gemm) -> Iterator[Config]:
    """For the tuner alone: another order of the tiles, and one more stage at the epilogue's expense."""
    for config in (each for each in configs(gemm) if each.split == 1 and each.tile_n >= TILE_M):
        yield replace(config, group_m=8)
        if (leaner := replace(config, slots=1)).stages(gemm) > config.stages(gemm):
            yield leaner


def _deferred_subtiles(gemm: Gemm) -> int:
    """The epilogue defers as many subtiles as the registers have room for."""
    if parts.promotes(gemm) or gemm.groups:
        return 0
    return 2 if not gemm.epilogue.is_affine else 3 if len(gemm.epilogue.of_kind("column")) > 1 else 4


def _instruction(gemm: Gemm, config: Config) -> str:
    columns = instruction_columns(config.tile_n, parts.promotes(gemm))
    return wgmma.instruction(columns, gemm.a.dtype, gemm.b.dtype)


def variant(gemm: Gemm, config: Config, sm_count: int) -> Variant:
    split = ", K split 2" * (config.split > 1)
    return Variant(
        f"hopper_wide {TILE_M}x{config.tile_n}, {config.stages(gemm)} stages{split}",
        wgmma.short_name(_instruction(gemm, config)),
        lambda tensors: function(lambda: _Kernel(gemm, config, tensors).emit(sm_count)),
        family="hopper_wide",
        knobs=parts.knobs(config, original=1),
        dependent_launch=gemm.dependent_launch,
        tile_m=TILE_M,
    )


class _Kernel:
    def __init__(self, gemm: Gemm, config: Config, tensors: Tensors) -> None:
        self.gemm, self.config, self.tensors = gemm, config, tensors
        order = functools.partial(raster.grouped, rows=config.group_m)
        self.scheduler = gemm.scheduler(tensors, parts.output_tile(gemm, config.tile), order)
        self.a_loader = parts.a_loader(gemm, tensors, TILE_M)
        self.b_loader = parts.b_loader(gemm, tensors, config.tile_n)
        output, tile = parts.output(gemm, tensors), parts.output_tile(gemm, config.tile)
        self.epilogue = TmaStoreEpilogue(
            output, tile, _deferred_subtiles(gemm) * (config.split == 1), config.slots
        )
        if config.split > 1:  # the stages that would bring a residual take the other block's sums
            self.epilogue.residual = None

    def emit(self, sm_count: int) -> None:
        split, tiles, k_tiles = self.config.split, self.scheduler.most_tiles, parts.k_tiles(self.gemm)
        self.blocks = tiles if split > 1 else T.min(tiles, sm_count)
        ptx.enter_device(blocks_per_sm=1)
        self.index = register("int32", named("block", T.cta_id([self.blocks * split])) // split)
        self.rank = named("rank", T.cta_id_in_cluster([split])) if split > 1 else 0
        self.first_k = k_tiles * self.rank // split
        self.k_tiles = k_tiles * (self.rank + 1) // split - self.first_k
        self.thread = named("thread", T.thread_id([_CONSUMERS + WARPGROUP]))
        self.warp = ptx.warp_uniform(self.thread // WARP)
        self._allocate()

        with when(self.thread == 0):
            self.pipeline.initialize(producers=1, consumers=_CONSUMERS // WARP)
            self.scales.initialize(_CONSUMERS)
            self.epilogue.initialize(_CONSUMERS)
        with when(self.thread == _CONSUMERS):
            first = WorkTile(0, 0, 0) if self.gemm.groups else self.scheduler.work_tile(self.index)
            self.a_loader.prefetch_map(first.row)
            self.b_loader.prefetch_map(first.column)
            self.epilogue.prefetch_map()
        ptx.sync()
        ptx.wait_for_kernel_before()
        if isinstance(self.scheduler, GroupedTileScheduler):
            self.scheduler.start(self.table, self.index, self.blocks, self.thread, _CONSUMERS + WARPGROUP)
        ptx.either(self.warp >= _FIRST_PRODUCER_WARP, self._produce, self._consume)

    def _allocate(self) -> None:
        pool, tile, stages = SMEMPool(), self.config.tile, self.config.stages(self.gemm)
        if self.config.split > 1:
            self.exchange = Exchange(pool, tile[1])
            pool.move_base_to(0)
        self.a_tiles, self.b_tiles = (
            pool.alloc((stages, rows, SWIZZLE_BYTES), "uint8", align=1024) for rows in tile
        )
        self.epilogue.allocate(pool, self.thread, self.warp)
        self.scales = BlockScales(self.tensors, (self.gemm.a, self.gemm.b), tile, pool)
        self.pipeline = Pipeline(pool, stages)
        if self.gemm.groups:
            self.table = pool.alloc((self.gemm.scheduler_words,), "int32", align=8)
        pool.commit()
        if self.epilogue.residual:
            self.epilogue.residual.borrow(self.pipeline, (self.a_tiles, self.b_tiles))

    def _produce(self) -> None:
        emit("setmaxnreg.dec.sync.aligned.u32", 40)
        with self.scheduler.persistent_loop(self.index, self.blocks):
            tile = self.scheduler.work_tile(self.index)
            with when(self.warp == _FIRST_PRODUCER_WARP):
                self._load_operands(tile)
            with when(self.warp == _FIRST_PRODUCER_WARP + 1):
                self.epilogue.produce(tile)
            if self.scales.sharing:
                with when(self.warp == _FIRST_PRODUCER_WARP + 2):
                    rows = parts.rows_of_scales(self.gemm, self.tensors, tile)
                    self.scales.produce(rows, self.first_k, self.k_tiles, self.thread % WARP)

    def _load_operands(self, tile: WorkTile) -> None:
        with T.serial(self.k_tiles, unroll=False) as k_tile:
            k, stage = (self.first_k + k_tile) * parts.tile_k(self.gemm), self.pipeline.stage
            self.pipeline.producer_acquire()
            with ptx.in_one_lane():
                a = Box(self.a_loader, self.a_tiles.ptr_to([stage, 0, 0]), tile.row, k)
                b = parts.b_boxes(self.gemm, self.b_loader, self.b_tiles, stage, tile, k)
                load_stage(self.pipeline, tile.batch, [a, *b])
            self.pipeline.advance()
        if self.epilogue.residual:
            self.epilogue.residual.produce(tile)

    def _consume(self) -> None:
        emit("setmaxnreg.inc.sync.aligned.u32", 232)
        gemm, config, epilogue = self.gemm, self.config, self.epilogue
        accumulator = Accumulator(
            config.tile_n, _instruction(gemm, config), parts.promotes(gemm), self.thread
        )
        a_start = wgmma.position(self.a_tiles.ptr_to([0, self.warp // 4 * wgmma.ROWS, 0]))
        b_start = wgmma.position(self.b_tiles.ptr_to([0, 0, 0]))

        def batches(_: ir.Expr) -> Batches:
            a_offset, b_offset = (self.pipeline.stage * (rows * SWIZZLE_BYTES) for rows in config.tile)
            return [shared_steps(a_start, a_offset, b_start, b_offset)]

        def meanwhile(k_tile: ir.Expr) -> None:
            if epilogue.deferred:
                epilogue.store_deferred(k_tile, self.k_tiles)

        epilogue.begin()
        with self.scheduler.persistent_loop(self.index, self.blocks):
            mainloop(accumulator, self.pipeline, self.scales, self.k_tiles, batches, meanwhile=meanwhile)
            if config.split > 1:
                finishes = self.warp // (WARPGROUP // WARP) == self.rank
                self.exchange.join(accumulator.values, self.thread, self.rank, finishes)
                with when(finishes):
                    epilogue.store(accumulator.values)
            else:
                epilogue.store(accumulator.values)
        epilogue.end()
