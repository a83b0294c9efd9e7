"""Hopper's kernel for small M, where reading B, the weights, is the whole cost.

It also takes what no other kernel does.

The operands trade places: B fills wgmma's 64 rows, and A's tokens its columns. When B has too few rows to
occupy the card, a cluster splits K.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES, accumulator_position
from ....intrinsics.ptx import WARP, WARPGROUP, bind, emit, named, when
from ...core import raster
from ...core.scheduler import GroupedTileScheduler
from ...core.tensors import Tensors, ceil_div
from ...core.variant import Variant, function
from ...sm90.accumulator import Accumulator, Batches
from ...sm90.block_scales import BlockScales, scale_count
from ...sm90.mainloop import mainloop
from ...sm90.pipeline import Pipeline
from ...sm90.split_k import SplitKEpilogue
from ..problem import Gemm
from . import lone_row, parts
from .stages import stages_of

_PREFETCHED_BYTES, _PREFETCHED_PACKED_BYTES = 512, 128  # of each row of B
HALF_TILES = 80, 112, 144  # tiles of tokens, two of which fit an M just past a multiple of 128
_FEW_TOKENS = 32  # with tiles no wider, one tile nearly always holds all of A
# Room for the barriers, the epilogue's row vectors, and what the driver keeps for each block.
_SPARE_BYTES, _DRIVER_AND_BARRIER_BYTES = 2048, 1536


def _widening_registers(gemm: Gemm) -> int:
    plan = parts.widening(gemm)
    return 72 + 32 * (plan.narrow_terms > 1) + 16 * (plan.wide_terms > 1)


@dataclass(frozen=True)
class Config:
    rows: int  # of B: 64 for each warpgroup of a team
    tokens: int  # rows of A
    split: int  # blocks that share one tile's K
    blocks_per_sm: int  # how many must fit in an SM
    teams: int = 1  # of consumers, which take a block's K tiles in turn
    depth: int = 1  # of a K tile, in units of 128 bytes of unpacked codes

    @property
    def team_threads(self) -> int:
        return self.rows // wgmma.ROWS * WARPGROUP

    @property
    def consumers(self) -> int:
        return self.teams * self.team_threads

    @property
    def tile(self) -> tuple[int, int]:
        return self.tokens, self.rows

    @property
    def has_few_registers(self) -> bool:
        warpgroups = self.consumers * self.blocks_per_sm // WARPGROUP
        return warpgroups > 4 or (warpgroups == 4 and self.tokens > _FEW_TOKENS)

    def threads(self, gemm: Gemm) -> int:
        """The consumers, those that load the tiles, and a warp for any block scales."""
        loaders = WARPGROUP if parts.converts_a(gemm) else WARP
        return self.consumers + loaders + (WARP if parts.has_block_scales(gemm) else 0)

    def tile_k(self, gemm: Gemm) -> int:
        return parts.tile_k(gemm) * self.depth

    def k_tiles(self, gemm: Gemm) -> int:
        """The most K tiles that a block takes."""
        return ceil_div(gemm.k, self.tile_k(gemm) * self.split)

    def stages(self, gemm: Gemm) -> int:
        """The stages are a multiple of the teams, since a team must see every phase of its barriers."""
        taken = max(
            _SPARE_BYTES, _DRIVER_AND_BARRIER_BYTES + SplitKEpilogue.shared_bytes(gemm.epilogue, self.tile)
        )
        taken += BlockScales.shared_bytes((gemm.a, gemm.b), self.tile) + 4 * gemm.scheduler_words
        taken += lone_row.shared_bytes(self.k_tiles(gemm)) if gemm.unquantized_a else 0
        taken += stages_of(gemm).other_bytes(gemm)
        free = tma.SHARED_MEMORY_BYTES // self.blocks_per_sm - taken
        stage = stages_of(gemm).stage_bytes(gemm, self.tile, self.tile_k(gemm))
        counts = range(0, self.k_tiles(gemm) + self.teams, self.teams)[:32]
        return max(count for count in counts if not count or count * stage <= free)

    def is_legal(self, gemm: Gemm) -> bool:
        sums, scales = self.tokens // 2 * (1 + parts.promotes(gemm)), scale_count(gemm.a, self.tokens) // 2
        registers = sums + scales + (_widening_registers(gemm) if parts.is_mixed(gemm) else 32)
        registers -= 16 * (parts.is_mixed(gemm) and self.has_few_registers)
        if self.tokens in HALF_TILES:  # which only just fit, and only in the plainest kernel
            is_fp8 = gemm.b.item_bytes == 1 and not parts.is_mixed(gemm)
            # With no promotion they would get a second team, which leaves the widest too few registers.
            is_plain = is_fp8 and parts.promotes(gemm) and gemm.epilogue.is_affine
            if not is_plain or parts.has_block_scales(gemm):
                return False
            registers -= 8
        # Each of an SM's four schedulers has its own 512 registers for each lane.
        warps = ceil_div(self.threads(gemm) * self.blocks_per_sm, WARPGROUP)
        k_tiles = ceil_div(gemm.k, self.tile_k(gemm)) // self.split
        return (
            registers <= min(255, 512 // warps // 8 * 8)
            and self.threads(gemm) <= 1024
            and k_tiles >= self.teams
            and self.tokens <= self.consumers
            and (self.depth == 1 or (gemm.b.packed and not parts.promotes(gemm)))
            and (self.teams <= 2 or (parts.is_mixed(gemm) and self.tokens <= _FEW_TOKENS))
            and self.stages(gemm) >= min(2 + self.teams, k_tiles)
        )


def configs(gemm: Gemm) -> Iterator[Config]:
    every = itertools.product((64, 128), (16, 32, 64, 128), (1, 2, 4, 8), (1, 2, 4), (1, 2, 3, 4), (1, 2))
    halves = itertools.product([128], HALF_TILES, (1, 2), [1])
    return (each for each in itertools.starmap(Config, (*every, *halves)) if each.is_legal(gemm))


def variant(gemm: Gemm, config: Config) -> Variant:
    return Variant(
        f"hopper_swapped {config.tokens}x{config.rows}, {config.stages(gemm)} stages, "
        f"K split {config.split} x {config.teams}",
        wgmma.short_name(parts.swapped_instruction(gemm, config.tokens)),
        lambda tensors: kernel(config, [(gemm, tensors)]),
        family="hopper_swapped",
        knobs=parts.knobs(config, original=5),
        dependent_launch=gemm.dependent_launch,
        tile_m=config.tokens,
    )


def kernel(config: Config, problems: Sequence[tuple[Gemm, Tensors]]) -> tirx.PrimFunc:
    """One launch, in which each problem has its own range of the blocks. All need the same threads."""

    def launch() -> None:
        shares = [_Share(gemm, config, tensors) for gemm, tensors in problems]
        ends = list(itertools.accumulate(each.blocks for each in shares))
        ptx.enter_device(config.blocks_per_sm)
        block = named("block", T.cta_id([ends[-1]]))
        rank = named("rank", T.cta_id_in_cluster([config.split])) if config.split > 1 else 0
        thread, pool = named("thread", T.thread_id([config.threads(problems[0][0])])), SMEMPool()
        for share in shares:
            share.allocate(pool)
        pool.commit()

        def run_from(nth: int) -> None:
            own = functools.partial(shares[nth].emit, block - ends[nth - 1] if nth else block, rank, thread)
            if nth == len(shares) - 1:
                own()
            else:
                ptx.either(block < ends[nth], own, lambda: run_from(nth + 1))

        run_from(0)

    return function(launch)


class _Share:
    """The blocks of one problem."""

    def __init__(self, gemm: Gemm, config: Config, tensors: Tensors) -> None:
        self.gemm, self.config, self.tensors, self.tile_k = gemm, config, tensors, config.tile_k(gemm)
        output, tile = parts.output(gemm, tensors), parts.output_tile(gemm, config.tile)
        self.scheduler = gemm.scheduler(tensors, tile, raster.along_m)
        self.blocks = self.scheduler.most_tiles * config.split
        self.stages = stages_of(gemm)(gemm, tensors, config.tile, self.tile_k)
        # Weights that stream past would push the other kernels' code and data out of L2.
        self.stages.reads_b_once = config.tokens <= _FEW_TOKENS
        self.stages.steps_at_once = 2 if config.has_few_registers else 4
        self.epilogue = SplitKEpilogue(output, tile, config.consumers, config.teams, config.split)

    def allocate(self, pool: SMEMPool) -> None:
        gemm, config, stages = self.gemm, self.config, self.config.stages(self.gemm)
        pool.move_base_to(0)
        self.epilogue.allocate_partial_sums(pool)
        end_of_sums = pool.offset
        pool.move_base_to(0)
        self.stages.allocate(pool, stages)
        if gemm.unquantized_a:
            self.row = lone_row.LoneRow(gemm, self.tensors, pool, config.k_tiles(gemm), config.consumers)
        pool.move_base_to(max(pool.offset, end_of_sums))
        self.stages.allocate_rest(pool)
        self.epilogue.allocate_vectors(pool)
        self.scales = BlockScales(self.tensors, (gemm.b, gemm.a), (config.rows, config.tokens), pool)
        self.pipeline = Pipeline(pool, stages, self.stages.holds_scales)
        if gemm.groups:
            self.table = pool.alloc((gemm.scheduler_words,), "int32", align=8)

    def emit(self, block: ir.Expr, rank: Any, thread: ir.Expr) -> None:
        config, split, k_tiles = self.config, self.config.split, ceil_div(self.gemm.k, self.tile_k)
        self.rank, self.thread, self.warp = rank, thread, ptx.warp_uniform(thread // WARP)
        self.first_k = k_tiles * rank // split
        self.k_tiles = k_tiles * (rank + 1) // split - self.first_k
        if isinstance(self.scheduler, GroupedTileScheduler):  # the kernel before may decide its tiles
            self._initialize()
            emit("griddepcontrol.wait")
            self.scheduler.start(self.table, block, self.blocks, thread, config.threads(self.gemm))
            with when(block // split < self.scheduler.tiles):
                self.tile = self.scheduler.work_tile(block // split)
                self._prefetch_scales()
                ptx.either(self.warp >= config.consumers // WARP, self._produce, self._consume)
        else:
            self.tile = self.scheduler.work_tile(block // split)
            self._prefetch()
            self._initialize()
            ptx.sync()
            emit("griddepcontrol.wait")
            ptx.either(self.warp >= config.consumers // WARP, self._produce, self._consume)

    def _prefetch(self) -> None:
        stages = self.stages
        with when(self.warp == self.config.consumers // WARP), ptx.in_one_lane():
            if stages.a_loader:
                stages.a_loader.prefetch_map(self.tile.row)
            # The kernel before may be writing the weights, so they can go no nearer than L2.
            # Packed rows gain from a long prefetch only where K is split among blocks of the fewest tokens.
            is_short = self.gemm.b.packed and (self.config.split == 1 or self.config.tokens > 16)
            ahead = _PREFETCHED_PACKED_BYTES if is_short else _PREFETCHED_BYTES
            count = ahead * 8 // (self.tile_k * self.gemm.b.bits)
            with T.serial(T.min(count, self.k_tiles), unroll=False) as k_tile:
                for box in stages.b_boxes(0, self.tile, (self.first_k + k_tile) * self.tile_k):
                    stages.b_loader.prefetch_to_l2(self.tile.batch, box.row, box.k)
        self._prefetch_scales()

    def _prefetch_scales(self) -> None:
        k, length = self.first_k * self.tile_k, self.config.k_tiles(self.gemm) * self.tile_k
        with when(self.warp == 0):
            self.stages.prefetch_scales(self.tile, k, length, self.thread)

    def _initialize(self) -> None:
        self.stages.initialize(self.thread, self.config.threads(self.gemm))
        with when(self.thread == 0):
            self.pipeline.initialize(self.stages.producers, self.config.team_threads // WARP)
            self.scales.initialize(self.config.consumers)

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
        leads = self.warp == self.config.consumers // WARP
        with T.serial(self.k_tiles, unroll=False) as k_tile:
            k = bind((self.first_k + k_tile) * self.tile_k)
            self.stages.load(self.pipeline, self.tile, k, self.thread, leads)
        self.stages.end_loads()

    def _consume(self) -> None:
        gemm, config, stages, stage = self.gemm, self.config, self.stages, self.pipeline.stage
        member, team = self.thread % config.team_threads, self.warp // (config.team_threads // WARP)
        accumulator = Accumulator(
            config.tokens, parts.swapped_instruction(gemm, config.tokens), parts.promotes(gemm), member
        )
        first = team if config.teams > 1 else 0
        stages.begin([accumulator_position(member, index)[0] for index in (0, 2)], self.thread)
        stages.begin_tile(self.tile)
        known = self.row.quantize(self.thread, self.first_k) if gemm.unquantized_a else {}

        def batches(k_tile: ir.Expr) -> Batches:
            # Once our last load is issued, the next kernel's prefetches can queue behind it.
            with when(k_tile >= self.k_tiles - config.stages(gemm)):
                emit("griddepcontrol.launch_dependents")
            if gemm.unquantized_a:
                return [self.row.steps(stages.b_start, stage * (config.rows * SWIZZLE_BYTES), k_tile)]
            return stages.batches(stage, (self.first_k + k_tile) * self.tile_k)

        self.epilogue.load_vectors(self.tile, self.thread, self.rank, known)
        mainloop(
            accumulator, self.pipeline, self.scales, self.k_tiles, batches, first=first, stride=config.teams
        )
        stages.end_tile(accumulator.values)
        self.epilogue.store(accumulator, team)
