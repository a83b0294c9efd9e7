"""Hopper, small M, where reading B, the weights, is the whole cost. Also mixed inputs, at any M.

The operands trade places: B fills wgmma's 64 rows, and A's tokens its columns. When B has too few rows to
occupy the card, a cluster splits K.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES
from ....intrinsics.ptx import WARP, WARPGROUP, bind, emit, named, when
from ...core import raster
from ...core.scheduler import GroupedTileScheduler
from ...core.tensors import Tensors, ceil_div
from ...core.variant import Variant, function
from ...sm90 import widening
from ...sm90.accumulator import Accumulator, Steps, shared_steps
from ...sm90.block_scales import BlockScales, scale_count
from ...sm90.loader import Box, load_stage
from ...sm90.mainloop import mainloop
from ...sm90.pipeline import Pipeline
from ...sm90.split_k import SplitKEpilogue
from ..problem import Gemm
from . import lone_row, parts

_PREFETCHED_TILES = 4
_FEW_TOKENS = 32  # with tiles no wider, one tile nearly always holds all of A
# For the barriers, the epilogue's row vectors, and what the driver keeps for each block.
_SPARE_BYTES, _DRIVER_AND_BARRIER_BYTES = 2048, 1536


def _panels(gemm: Gemm) -> int:
    """Of A, in a stage."""
    return widening.panels(gemm.a.dtype) if parts.is_mixed(gemm) else 0 if gemm.unquantized_a else 1


@dataclass(frozen=True)
class Config:
    rows: int  # of B: 64 for each warpgroup of a team
    tokens: int  # rows of A
    split: int  # blocks that share one tile's K
    blocks_per_sm: int  # how many must fit in an SM
    teams: int = 1  # of consumers, which take a block's K tiles in turn

    @property
    def team_threads(self) -> int:
        return self.rows // wgmma.ROWS * WARPGROUP

    @property
    def consumers(self) -> int:
        return self.teams * self.team_threads

    @property
    def tile(self) -> tuple[int, int]:
        return self.tokens, self.rows

    def threads(self, gemm: Gemm) -> int:
        """The consumers, those that load the tiles, and a warp for any block scales."""
        loaders = WARP if gemm.a.format else WARPGROUP
        return self.consumers + loaders + (WARP if gemm.a.scales or gemm.b.scales else 0)

    def k_tiles(self, gemm: Gemm) -> int:
        """The most that a block takes."""
        return ceil_div(parts.k_tiles(gemm), self.split)

    def stages(self, gemm: Gemm) -> int:
        """A multiple of the teams, since only one who sees all of a barrier's phases can tell them apart."""
        taken = max(
            _SPARE_BYTES, _DRIVER_AND_BARRIER_BYTES + SplitKEpilogue.shared_bytes(gemm.epilogue, self.tile)
        )
        taken += BlockScales.shared_bytes((gemm.a, gemm.b), self.tile) + 4 * gemm.scheduler_words
        taken += lone_row.shared_bytes(self.k_tiles(gemm)) if gemm.unquantized_a else 0
        free = tma.SHARED_MEMORY_BYTES // self.blocks_per_sm - taken
        stage = (self.rows + self.tokens * _panels(gemm)) * SWIZZLE_BYTES
        counts = range(0, self.k_tiles(gemm) + self.teams, self.teams)[:32]
        return max(count for count in counts if not count or count * stage <= free)

    def is_legal(self, gemm: Gemm) -> bool:
        sums, scales = self.tokens // 2 * (1 + parts.promotes(gemm)), scale_count(gemm.a, self.tokens) // 2
        registers = sums + scales + (72 if parts.is_mixed(gemm) else 32)
        # Each of an SM's four schedulers has its own 512 registers for each lane.
        warps = ceil_div(self.threads(gemm) * self.blocks_per_sm, WARPGROUP)
        k_tiles = parts.k_tiles(gemm) // self.split
        return (
            registers <= min(255, 512 // warps // 8 * 8)
            and self.threads(gemm) <= 1024
            and k_tiles >= self.teams
            and self.stages(gemm) >= min(2 + self.teams, k_tiles)
        )


def configs(gemm: Gemm) -> Iterator[Config]:
    every = itertools.product((64, 128), (16, 32, 64, 128), (1, 2, 4, 8), (1, 2, 4), (1, 2))
    return (config for config in itertools.starmap(Config, every) if config.is_legal(gemm))


def _instruction(gemm: Gemm, config: Config) -> str:
    wide = widening.multiplied_dtype(gemm.a.dtype)
    return wgmma.instruction(
        config.tokens, *((wide, wide) if parts.is_mixed(gemm) else (gemm.b.dtype, gemm.a.dtype))
    )


def variant(gemm: Gemm, config: Config) -> Variant:
    return Variant(
        f"hopper_swapped {config.tokens}x{config.rows}, {config.stages(gemm)} stages, "
        f"K split {config.split} x {config.teams}",
        wgmma.short_name(_instruction(gemm, config)),
        lambda tensors: function(lambda: _Kernel(gemm, config, tensors).emit()),
        family="hopper_swapped",
        knobs=asdict(config),
        dependent_launch=gemm.dependent_launch,
        tile_m=config.tokens,
    )


class _Kernel:
    def __init__(self, gemm: Gemm, config: Config, tensors: Tensors) -> None:
        self.gemm, self.config, self.tensors, self.tile_k = gemm, config, tensors, parts.tile_k(gemm)
        self.scheduler = gemm.scheduler(tensors, parts.output_tile(gemm, config.tile), raster.along_m)
        self.b_loader = parts.b_loader(gemm, tensors, config.rows)
        # TMA cannot split float32 into terms.
        self._splits_a = gemm.a.format is None
        by_tma = not (self._splits_a or gemm.unquantized_a)
        self.a_loader = parts.a_loader(gemm, tensors, config.tokens) if by_tma else None
        # Weights that stream past would push the other kernels' code and data out of L2.
        self._reads_b_once = config.tokens <= _FEW_TOKENS
        output, tile = parts.output(gemm, tensors), parts.output_tile(gemm, config.tile)
        self.epilogue = SplitKEpilogue(output, tile, config.consumers, config.teams, config.split)

    def emit(self) -> None:
        config, split, k_tiles = self.config, self.config.split, parts.k_tiles(self.gemm)
        ptx.enter_device(config.blocks_per_sm)
        blocks = self.scheduler.most_tiles * split
        block = named("block", T.cta_id([blocks]))
        self.rank = named("rank", T.cta_id_in_cluster([split])) if split > 1 else 0
        self.thread = named("thread", T.thread_id([config.threads(self.gemm)]))
        self.warp = ptx.warp_uniform(self.thread // WARP)
        self.first_k = k_tiles * self.rank // split
        self.k_tiles = k_tiles * (self.rank + 1) // split - self.first_k
        self._allocate()
        if isinstance(self.scheduler, GroupedTileScheduler):  # whose tiles the kernel before may decide
            self._initialize()
            emit("griddepcontrol.wait")
            self.scheduler.start(self.table, block, blocks, self.thread, config.threads(self.gemm))
            with when(block // split < self.scheduler.tiles):
                self.tile = self.scheduler.work_tile(block // split)
                ptx.either(self.warp >= config.consumers // WARP, self._produce, self._consume)
        else:
            self.tile = self.scheduler.work_tile(block // split)
            self._prefetch()
            self._initialize()
            ptx.sync()
            emit("griddepcontrol.wait")
            ptx.either(self.warp >= config.consumers // WARP, self._produce, self._consume)

    def _prefetch(self) -> None:
        with when(self.warp == self.config.consumers // WARP), ptx.in_one_lane():
            if self.a_loader:
                self.a_loader.prefetch_map(self.tile.row)
            # The kernel before may be writing the weights, so they can go no nearer than L2.
            with T.serial(T.min(_PREFETCHED_TILES, self.k_tiles), unroll=False) as k_tile:
                for box in self._b_boxes((self.first_k + k_tile) * self.tile_k):
                    self.b_loader.prefetch_to_l2(self.tile.batch, box.row, box.k)

    def _initialize(self) -> None:
        with when(self.thread == 0):
            self.pipeline.initialize(1 + WARPGROUP * self._splits_a, self.config.team_threads // WARP)
            self.scales.initialize(self.config.consumers)

    def _allocate(self) -> None:
        pool, gemm, config, stages = SMEMPool(), self.gemm, self.config, self.config.stages(self.gemm)
        self.epilogue.allocate_partial_sums(pool)
        pool.move_base_to(0)
        self.b_tiles = pool.alloc((stages, config.rows, SWIZZLE_BYTES), "uint8", align=1024)
        if gemm.unquantized_a:
            self.row = lone_row.LoneRow(gemm, self.tensors, pool, config.k_tiles(gemm), config.consumers)
        else:
            shape = stages, _panels(gemm), config.tokens, SWIZZLE_BYTES
            self.a_tiles = pool.alloc(shape, "uint8", align=1024)
        pool.move_base_to(pool.max_offset)
        self.epilogue.allocate_vectors(pool)
        self.scales = BlockScales(self.tensors, (gemm.b, gemm.a), (config.rows, config.tokens), pool)
        self.pipeline = Pipeline(pool, stages)
        if gemm.groups:
            self.table = pool.alloc((gemm.scheduler_words,), "int32", align=8)
        pool.commit()

    def _b_boxes(self, k: ir.Expr) -> list[Box]:
        boxes = parts.b_boxes(self.gemm, self.b_loader, self.b_tiles, self.pipeline.stage, self.tile, k)
        return [box._replace(evict_first=self._reads_b_once) for box in boxes]

    def _produce(self) -> None:
        if self.scales.sharing:
            is_last = self.warp == self.config.threads(self.gemm) // WARP - 1
            ptx.either(is_last, self._load_scales, self._load_operands)
        else:
            self._load_operands()
        emit("griddepcontrol.launch_dependents")

    def _load_scales(self) -> None:
        rows = parts.rows_of_scales(self.gemm, self.tensors, self.tile)[::-1]
        self.scales.produce(rows, self.first_k, self.k_tiles, self.thread % WARP)

    def _load_operands(self) -> None:
        gemm, pipeline, tile, stage = self.gemm, self.pipeline, self.tile, self.pipeline.stage
        with T.serial(self.k_tiles, unroll=False) as k_tile:
            k = bind((self.first_k + k_tile) * self.tile_k)
            pipeline.producer_acquire()
            with when(self.warp == self.config.consumers // WARP), ptx.in_one_lane():
                boxes = self._b_boxes(k)
                if self.a_loader:
                    for panel in range(_panels(gemm)):
                        into = self.a_tiles.ptr_to([stage, panel, 0, 0])
                        boxes.append(Box(self.a_loader, into, tile.row, k + panel * widening.PANEL_K))
                load_stage(pipeline, tile.batch, boxes)
            if self._splits_a:
                shape, corner = (self.tensors.m, gemm.k), (tile.batch, tile.row, k)
                widening.copy_as_terms(self.tensors, gemm.a, shape, corner, self.a_tiles, stage, self.thread)
                pipeline.producer_commit()
            pipeline.advance()

    def _consume(self) -> None:
        gemm, config, stage = self.gemm, self.config, self.pipeline.stage
        member, team = self.thread % config.team_threads, self.warp // (config.team_threads // WARP)
        accumulator = Accumulator(config.tokens, _instruction(gemm, config), parts.promotes(gemm), member)
        b_start = wgmma.position(self.b_tiles.ptr_to([0, self.warp // 4 * wgmma.ROWS % config.rows, 0]))
        known = self.row.quantize(self.thread, self.first_k) if gemm.unquantized_a else {}
        a_start = None if known else wgmma.position(self.a_tiles.ptr_to([0, 0, 0, 0]))

        def steps(k_tile: ir.Expr) -> Steps:
            # Once our last load is issued, the next kernel's prefetches can queue behind it.
            with when(k_tile >= self.k_tiles - config.stages(gemm)):
                emit("griddepcontrol.launch_dependents")
            if parts.is_mixed(gemm):
                dtypes = gemm.b.dtype, gemm.a.dtype
                return widening.widened_steps(dtypes, self.b_tiles, stage, a_start, config.tokens, member)
            a_offset, b_offset = (stage * (rows * SWIZZLE_BYTES) for rows in config.tile)
            if gemm.unquantized_a:
                return self.row.steps(b_start, b_offset, k_tile)
            return shared_steps(b_start, b_offset, a_start, a_offset)

        self.epilogue.load_vectors(self.tile, self.thread, self.rank, known)
        first = team if config.teams > 1 else 0
        mainloop(
            accumulator, self.pipeline, self.scales, self.k_tiles, steps, first=first, stride=config.teams
        )
        self.epilogue.store(accumulator, team)
