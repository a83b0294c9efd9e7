"""A Hopper kernel for large M: persistent blocks in which B fills wgmma's rows, and A its columns.

So narrow weights can be widened in registers, once for up to 256 tokens. And a tile can fit an M that is just
past a multiple of 128, which would leave much of the wide kernel's last tiles empty.
"""

import functools
import itertools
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
from ...sm90.accumulator import Accumulator, Batches, instruction_columns
from ...sm90.block_scales import BlockScales
from ...sm90.mainloop import mainloop
from ...sm90.pipeline import Pipeline
from ...sm90.transposed_store import TransposedEpilogue
from ...sm90.widening import PANEL_K
from ..problem import Gemm
from . import parts
from .stages import stages_of

ROWS = 2 * wgmma.ROWS
TOKENS = 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256
_CONSUMERS = 2 * WARPGROUP
_BARRIER_BYTES, _LEAST_STAGES, _MOST_STAGES = 256, 3, 8


@dataclass(frozen=True)
class Config:
    tokens: int
    group_m: int = 16  # tiles of tokens that are walked together
    depth: int = 1  # of a K tile, in units of 128 bytes of A

    @property
    def tile(self) -> tuple[int, int]:
        return self.tokens, ROWS

    def tile_k(self, gemm: Gemm) -> int:
        return PANEL_K * self.depth if parts.is_mixed(gemm) else parts.tile_k(gemm)

    def stages(self, gemm: Gemm) -> int:
        taken = _BARRIER_BYTES + stages_of(gemm).other_bytes(gemm) + 4 * gemm.scheduler_words
        stage = stages_of(gemm).stage_bytes(gemm, self.tile, self.tile_k(gemm))
        return min(_MOST_STAGES, (tma.SHARED_MEMORY_BYTES - taken) // stage)


def decline(gemm: Gemm) -> str:
    if gemm.is_gated and not parts.is_mixed(gemm):
        return "only a B in registers can give a thread both halves of a gate"
    if gemm.a.item_bytes == 4 or parts.has_block_scales(gemm):
        return "the kernel for large M takes neither float32 activations nor float32 scales along K"
    if not gemm.epilogue.stores_floats:
        return f"the kernel for large M does not store {gemm.epilogue.dtype}"
    if gemm.n % 2:
        return f"the kernel for large M stores pairs of columns, which N={gemm.n} does not give"
    return ""


def configs(gemm: Gemm) -> Iterator[Config]:
    """Operands of several terms get smaller tiles, since they take more registers and shared memory."""
    if not decline(gemm):
        most = 192 if parts.is_mixed(gemm) and parts.widening(gemm).narrow_terms > 1 else TOKENS[-1]
        for tokens in (each for each in TOKENS if each <= most):
            # A deeper K tile has larger batches, whose widening is hidden better.
            deepest_first = (Config(tokens, depth=depth) for depth in (2, 1)[not parts.is_mixed(gemm) :])
            yield from itertools.islice((x for x in deepest_first if x.stages(gemm) >= _LEAST_STAGES), 1)


def _instruction(gemm: Gemm, config: Config) -> str:
    return parts.swapped_instruction(gemm, instruction_columns(config.tokens, parts.promotes(gemm)))


def variant(gemm: Gemm, config: Config, sm_count: int) -> Variant:
    return Variant(
        f"hopper_transposed {config.tokens}x{ROWS}, {config.stages(gemm)} stages",
        wgmma.short_name(_instruction(gemm, config)),
        lambda tensors: function(lambda: _Kernel(gemm, config, tensors).emit(sm_count)),
        family="hopper_transposed",
        knobs=asdict(config),
        dependent_launch=gemm.dependent_launch,
        tile_m=config.tokens,
    )


class _Kernel:
    def __init__(self, gemm: Gemm, config: Config, tensors: Tensors) -> None:
        self.gemm, self.config, self.tensors, self.tile_k = gemm, config, tensors, config.tile_k(gemm)
        self.k_tiles = ceil_div(gemm.k, self.tile_k)
        order = functools.partial(raster.grouped, rows=config.group_m)
        self.scheduler = gemm.scheduler(tensors, parts.output_tile(gemm, config.tile), order)
        self.stages = stages_of(gemm)(gemm, tensors, config.tile, self.tile_k)

    def emit(self, sm_count: int) -> None:
        self.blocks, threads = T.min(self.scheduler.most_tiles, sm_count), _CONSUMERS + WARPGROUP
        ptx.enter_device(blocks_per_sm=1)
        self.index = register("int32", named("block", T.cta_id([self.blocks])))
        self.thread = named("thread", T.thread_id([threads]))
        self.warp = ptx.warp_uniform(self.thread // WARP)
        pool, stages = SMEMPool(), self.config.stages(self.gemm)
        self.stages.allocate(pool, stages)
        self.stages.allocate_rest(pool)
        self.no_scales, self.pipeline = (
            BlockScales(self.tensors, (), (), pool),
            Pipeline(pool, stages, self.stages.holds_scales),
        )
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
            with when(leads):
                self.stages.prefetch_scales(tile, 0, self.gemm.k, self.thread)
            with T.serial(self.k_tiles, unroll=False) as k_tile:
                self.stages.load(self.pipeline, tile, k_tile * self.tile_k, self.thread, leads)
        self.stages.end_loads()

    def _consume(self) -> None:
        emit("setmaxnreg.inc.sync.aligned.u32", 216 if self.stages.converts else 232)
        gemm, stages, pipeline = self.gemm, self.stages, self.pipeline
        instruction = _instruction(gemm, self.config)
        accumulator = Accumulator(self.config.tokens, instruction, parts.promotes(gemm), self.thread)
        # With groups, the warp's number would be spilled unless it comes from a uniform register.
        thread = self.warp * WARP + self.thread % WARP if gemm.groups else self.thread
        epilogue = TransposedEpilogue(parts.output(gemm, self.tensors), self.config.tile, thread)
        stages.begin(epilogue.rows, self.thread)

        def batches(k_tile: ir.Expr) -> Batches:
            return stages.batches(pipeline.stage, k_tile * self.tile_k)

        with self.scheduler.persistent_loop(self.index, self.blocks):
            tile = self.scheduler.work_tile(self.index)
            stages.begin_tile(tile)
            epilogue.load_vectors(tile)
            mainloop(accumulator, pipeline, self.no_scales, self.k_tiles, batches)
            stages.end_tile(accumulator.values)
            epilogue.store(accumulator.values, tile)
