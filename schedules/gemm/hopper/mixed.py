"""Hopper, large M, narrow weights: persistent blocks that widen B in registers while they multiply.

As in the kernel for small M, B fills wgmma's rows and A's tokens its columns. Each of the two consumer
warpgroups widens a value once for up to 256 tokens.
"""

import functools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import ptx, tma, wgmma
from ....intrinsics.ptx import WARP, WARPGROUP, emit, named, register, when
from ...core import raster
from ...core.scheduler import GroupedTileScheduler
from ...core.tensors import Tensors, ceil_div
from ...core.variant import Variant, function
from ...sm90.accumulator import Accumulator, Batches
from ...sm90.block_scales import BlockScales
from ...sm90.mainloop import mainloop
from ...sm90.pipeline import Pipeline
from ...sm90.transposed_store import TransposedEpilogue
from ...sm90.widening import PANEL_K
from ..problem import Gemm
from . import parts
from .stages import MixedStages

ROWS = 2 * wgmma.ROWS
TOKENS = 128, 160, 192, 224, 256
_CONSUMERS = 2 * WARPGROUP
_BARRIER_BYTES, _LEAST_STAGES, _MOST_STAGES = 256, 3, 8


@dataclass(frozen=True)
class Config:
    tokens: int
    group_m: int = 16  # tiles of tokens that are walked together

    @property
    def tile(self) -> tuple[int, int]:
        return self.tokens, ROWS

    def stages(self, gemm: Gemm) -> int:
        taken = _BARRIER_BYTES + parts.widening(gemm).table_bytes + 4 * gemm.scheduler_words
        stage = MixedStages.stage_bytes(gemm, self.tile, PANEL_K)
        return min(_MOST_STAGES, (tma.SHARED_MEMORY_BYTES - taken) // stage)


def decline(gemm: Gemm) -> str:
    if parts.promotes(gemm):
        return "the kernel for large M takes neither float32 activations nor float32 scales along K"
    if not gemm.epilogue.stores_floats:
        return f"the kernel for large M does not store {gemm.epilogue.dtype}"
    if gemm.n % 2:
        return f"the kernel for large M stores pairs of columns, which N={gemm.n} does not give"
    return ""


def configs(gemm: Gemm) -> Iterator[Config]:
    """Terms take up registers, and the room of stages."""
    if parts.is_mixed(gemm) and not decline(gemm):
        most = TOKENS[-1] if parts.widening(gemm).narrow_terms == 1 else 192
        every = (Config(tokens) for tokens in TOKENS if tokens <= most)
        yield from (config for config in every if config.stages(gemm) >= _LEAST_STAGES)


def variant(gemm: Gemm, config: Config, sm_count: int) -> Variant:
    return Variant(
        f"hopper_mixed {config.tokens}x{ROWS}, {config.stages(gemm)} stages",
        wgmma.short_name(parts.mixed_instruction(gemm, config.tokens)),
        lambda tensors: function(lambda: _Kernel(gemm, config, tensors).emit(sm_count)),
        family="hopper_mixed",
        knobs=asdict(config),
        dependent_launch=gemm.dependent_launch,
        tile_m=config.tokens,
    )


class _Kernel:
    def __init__(self, gemm: Gemm, config: Config, tensors: Tensors) -> None:
        self.gemm, self.config, self.tensors, self.k_tiles = gemm, config, tensors, ceil_div(gemm.k, PANEL_K)
        order = functools.partial(raster.grouped, rows=config.group_m)
        self.scheduler = gemm.scheduler(tensors, parts.output_tile(gemm, config.tile), order)
        self.stages = MixedStages(gemm, tensors, config.tile, PANEL_K)

    def emit(self, sm_count: int) -> None:
        self.blocks, threads = T.min(self.scheduler.most_tiles, sm_count), _CONSUMERS + WARPGROUP
        ptx.enter_device(blocks_per_sm=1)
        self.index = register("int32", named("block", T.cta_id([self.blocks])))
        self.thread = named("thread", T.thread_id([threads]))
        self.warp = ptx.warp_uniform(self.thread // WARP)
        pool, stages = SMEMPool(), self.config.stages(self.gemm)
        self.stages.allocate(pool, stages)
        self.stages.allocate_rest(pool)
        self.no_scales, self.pipeline = BlockScales(self.tensors, (), (), pool), Pipeline(pool, stages)
        table = pool.alloc((self.gemm.scheduler_words,), "int32", align=8) if self.gemm.groups else None
        pool.commit()

        self.stages.initialize(self.thread, threads)
        with when(self.thread == 0):
            self.pipeline.initialize(self.stages.producers, consumers=_CONSUMERS // WARP)
        ptx.sync()
        ptx.wait_for_kernel_before()
        if isinstance(self.scheduler, GroupedTileScheduler):
            self.scheduler.start(table, self.index, self.blocks, self.thread, threads)
        ptx.either(self.warp >= _CONSUMERS // WARP, self._produce, self._consume)

    def _produce(self) -> None:
        emit("setmaxnreg.dec.sync.aligned.u32", 72 if self.stages.converts else 40)
        leads = self.warp == _CONSUMERS // WARP
        with (
            when(tirx.any(leads, self.stages.converts)),
            self.scheduler.persistent_loop(self.index, self.blocks),
        ):
            tile = self.scheduler.work_tile(self.index)
            with T.serial(self.k_tiles, unroll=False) as k_tile:
                self.stages.load(self.pipeline, tile, k_tile * PANEL_K, self.thread, leads)

    def _consume(self) -> None:
        emit("setmaxnreg.inc.sync.aligned.u32", 216 if self.stages.converts else 232)
        gemm, stages, pipeline = self.gemm, self.stages, self.pipeline
        instruction = parts.mixed_instruction(gemm, self.config.tokens)
        accumulator = Accumulator(self.config.tokens, instruction, False, self.thread)
        epilogue = TransposedEpilogue(parts.output(gemm, self.tensors), ROWS, self.thread)
        stages.begin(epilogue.rows, self.thread)

        def batches(k_tile: ir.Expr) -> Batches:
            return stages.batches(pipeline.stage, (k_tile + 1) * PANEL_K)

        with self.scheduler.persistent_loop(self.index, self.blocks):
            tile = self.scheduler.work_tile(self.index)
            stages.begin_tile(tile, epilogue.rows, 0)
            stages.prefetch_scales(tile, epilogue.rows, 0, gemm.k, self.thread)
            epilogue.load_vectors(tile)
            mainloop(accumulator, pipeline, self.no_scales, self.k_tiles, batches)
            stages.end_tile(accumulator.values)
            epilogue.store(accumulator.values, tile)
