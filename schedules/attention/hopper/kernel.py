"""Prefill on Hopper, for 16-bit and for FP8 operands: persistent blocks, with a producer and its consumers.

In the producer, one warp loads q and k, and another v.
"""

from dataclasses import asdict
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES
from ....intrinsics.ptx import WARP, WARPGROUP, emit, named, when
from ...core.matrix import BatchAxis, Matrix
from ...core.tensors import MAX_EXTENT, Tensors, offset
from ...core.variant import Variant, function
from ...sm90.loader import BatchedTmaLoader, Box, load_stage
from ..problem import AttentionProblem
from ..sequences import gpu_sequences
from . import staging
from .config import TILE_M, Config
from .consumer import Consumer
from .operands import dtype_of, element_bytes, has_row_scales, in_fp8, padded_width, staged, tile_keys
from .scheduler import QueryScheduler, WorkTile
from .stages import Stages

LEAST_QUERIES = 33  # fewer leave most of a tile empty, and the mma kernel also splits their keys
_CONSUMERS = 2 * WARPGROUP
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


def variant(problem: AttentionProblem, config: Config, sm_count: int) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        kernels = [function(lambda: _Kernel(problem, config, tensors).emit(sm_count))]
        if staged(problem):
            kernels.insert(0, function(staging.Staging(gpu_sequences(problem, tensors)).emit))
        return tirx.PrimFunc([], tirx.SeqStmt([each.body for each in kernels])) if kernels[1:] else kernels[0]

    return Variant(
        f"attention_hopper {TILE_M}x{tile_keys(problem)}",
        wgmma.short_name(wgmma.instruction(tile_keys(problem), *(dtype_of(problem, name) for name in "qk"))),
        build,
        family="attention_hopper",
        knobs=asdict(config),
        limits=((LEAST_QUERIES, MAX_EXTENT), (1 if problem.page_tokens else 2, MAX_EXTENT)),
        dependent_launch=True,
    )


class _Kernel:
    def __init__(self, problem: AttentionProblem, config: Config, tensors: Tensors) -> None:
        self.problem, self.config, self.tensors = problem, config, tensors
        self.sequences, self.keys = gpu_sequences(problem, tensors), tile_keys(problem)
        self.scheduler = QueryScheduler(self.sequences, TILE_M)
        self.loaders = {
            name: self._staged_loader(name) if name in staged(problem) else self._loader(name)
            for name in "qkv"
        }

    def _loader(self, name: str) -> BatchedTmaLoader:
        width, heads = self.problem.width, self.problem.view(name).all_heads
        tokens, rows = (self.tensors.m, TILE_M) if name == "q" else (self.sequences.most_keys, self.keys)
        batch = [BatchAxis(heads, width)]
        if not self.problem.page_tokens:
            batch.insert(0, BatchAxis(self.sequences.batch, offset(tokens, heads * width)))
        matrix = Matrix(
            name, self.problem.format(name), (heads * width, 1), tma.ROW_ALIGNMENT, batch=tuple(batch)
        )
        return BatchedTmaLoader(self.tensors, matrix, (tokens, width), rows, fills_edges=True)

    def _is_transposed(self, name: str) -> bool:
        return name == "v" and in_fp8(self.problem)

    def _staged_loader(self, name: str) -> BatchedTmaLoader:
        shape = staging.rows_of(self.problem, name, self.sequences.most_keys)
        heads = BatchAxis(self.sequences.batch * self.problem.kv_heads, offset(*shape))
        matrix = Matrix(f"staged_{name}", None, (shape[1], 1), tma.ROW_ALIGNMENT, batch=(heads,))
        rows = padded_width(self.problem) if self._is_transposed(name) else self.keys
        return BatchedTmaLoader(self.tensors, matrix, shape, rows, fills_edges=True)

    def emit(self, sm_count: int) -> None:
        self.blocks = T.min(self.scheduler.tiles, sm_count)
        ptx.enter_device(blocks_per_sm=1)
        self.block = named("block", T.cta_id([self.blocks]))
        self.thread = named("thread", T.thread_id([_CONSUMERS + WARPGROUP]))
        self.warp = ptx.warp_uniform(self.thread // WARP)
        self.stages = Stages(self.problem, self.config)
        with when(self.thread == 0):
            self.stages.initialize(_CONSUMERS)
        with when(self.thread == _CONSUMERS):
            for loader in self.loaders.values():
                loader.prefetch_map(0)
        if self.config.pairs:
            self.stages.fill_ones(self.thread)
        ptx.sync()
        ptx.wait_for_kernel_before()
        ptx.either(self.warp >= _CONSUMERS // WARP, self._produce, self._consume)

    def _tiles(self) -> Any:
        return self.scheduler.persistent_loop(self.block, self.blocks, self.thread % WARP)

    def _consume(self) -> None:
        emit("setmaxnreg.inc.sync.aligned.u32", _CONSUMER_REGISTERS)
        consumer = Consumer(self.sequences, self.config, self.stages, self.thread, self.warp)
        with self._tiles() as tile:
            consumer.attend(tile)

    def _produce(self) -> None:
        emit("setmaxnreg.dec.sync.aligned.u32", _PRODUCER_REGISTERS)
        for nth, name in enumerate("kv"):
            with when(self.warp == _CONSUMERS // WARP + nth), self._tiles() as tile:
                if name == "k":
                    self._load_queries(tile)
                with T.serial(tile.key_tiles, unroll=False) as key_tile:
                    self._load_keys(name, tile, tile.end - (key_tile + 1) * self.keys)

    def _matrix(self, name: str, tile: WorkTile, head: ir.Expr) -> ir.Expr:
        first_head, all_heads = self.problem.view(name)
        return tile.sequence.batch * all_heads + first_head + head

    def _load_queries(self, tile: WorkTile) -> None:
        """Before packed queries lie those of other sequences, whose results are dropped."""
        if self.problem.page_tokens:
            self._load(
                "q",
                self.problem.view("q").first_head + tile.head,
                tile.sequence.first_query + tile.first_query,
            )
        else:
            self._load("q", self._matrix("q", tile, tile.head), tile.first_query)

    def _load_keys(self, name: str, tile: WorkTile, first_key: ir.Expr) -> None:
        kv_head, scales = tile.head // self.problem.group, None
        batch_head = tile.sequence.batch * self.problem.kv_heads + kv_head
        place = first_key + staging.shift(self.problem, tile.sequence)
        if name == "k" and has_row_scales(self.problem):
            scales = staging.scales_start(self.sequences, batch_head, T.max(place, 0))
        if name in staged(self.problem):
            self._load(name, batch_head, place, scales)
        else:
            self._load(name, self._matrix(name, tile, kv_head), first_key, scales)

    def _load(self, name: str, matrix: ir.Expr, token: ir.Expr, scales_at: ir.Expr | None = None) -> None:
        pipeline, tiles = self.stages.pipelines[name], self.stages.tiles[name]
        step, more = (
            SWIZZLE_BYTES // element_bytes(self.problem),
            0 if scales_at is None else 4 * staging.SCALE_FLOATS,
        )
        pipeline.producer_acquire()
        with ptx.in_one_lane():
            boxes = [
                Box(
                    self.loaders[name],
                    tiles.ptr_to([pipeline.stage, panel, 0, 0]),
                    *((0, token) if self._is_transposed(name) else (token, panel * step)),
                )
                for panel in range(int(tiles.shape[1]))
            ]
            load_stage(pipeline, matrix, boxes, more)
            if scales_at is not None:
                source = self.tensors["staged_scales"].ptr_to([scales_at])
                tma.load_bytes(self.stages.scales.ptr_to([pipeline.stage, 0]), source, more, pipeline.barrier)
        pipeline.advance()
