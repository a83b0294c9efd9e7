"""The stages of a kernel in which B fills wgmma's rows: what they hold, and how they are filled and read."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import ptx, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES
from ....intrinsics.ptx import WARP, WARPGROUP, when
from ...core.scheduler import WorkTile
from ...core.tensors import Tensors
from ...sm90.accumulator import Batches, shared_steps
from ...sm90.converting_loader import ConvertingLoader
from ...sm90.loader import Box, load_stage
from ...sm90.pipeline import Pipeline
from ...sm90.widening import PANEL_K, NarrowOperand
from ..problem import Gemm
from . import parts


class Stages:
    """For operands that wgmma takes as they are. `tile` has A's rows and B's. It is made on the host."""

    def __init__(self, gemm: Gemm, tensors: Tensors, tile: tuple[int, int], tile_k: int) -> None:
        self._gemm, self._tensors, self._tile, self._tile_k = gemm, tensors, tile, tile_k
        self._row_bytes = tile_k * gemm.b.bits // 8
        self.b_loader = parts.b_loader(gemm, tensors, tile[1], self._row_bytes)
        self.converts = parts.converts_a(gemm)
        self.a_loader = (
            None if self.converts or gemm.unquantized_a else parts.a_loader(gemm, tensors, tile[0])
        )
        self.producers = 1 + WARPGROUP * self.converts
        self.reads_b_once = self.holds_scales = False
        self.steps_at_once = 4  # the steps that a consumer widens together

    @staticmethod
    def panels(gemm: Gemm, tile_k: int) -> int:
        """How many 128-byte columns of A a stage holds."""
        return 0 if gemm.unquantized_a else 1

    @staticmethod
    def other_bytes(gemm: Gemm) -> int:
        """The shared memory that `allocate_rest` takes."""
        return 0

    @classmethod
    def stage_bytes(cls, gemm: Gemm, tile: tuple[int, int], tile_k: int) -> int:
        return tile[0] * cls.panels(gemm, tile_k) * SWIZZLE_BYTES + tile[1] * tile_k * gemm.b.bits // 8

    def allocate(self, pool: SMEMPool, stages: int) -> None:
        self.b_tiles = pool.alloc((stages, self._tile[1], self._row_bytes), "uint8", align=1024)
        if panels := self.panels(self._gemm, self._tile_k):
            self.a_tiles = pool.alloc((stages, panels, self._tile[0], SWIZZLE_BYTES), "uint8", align=1024)

    def allocate_rest(self, pool: SMEMPool) -> None:
        """Allocates what nothing else may overlap."""

    def initialize(self, thread: ir.Expr, threads: int) -> None:
        """The whole block calls this, before a barrier."""

    def b_boxes(self, stage: Any, tile: WorkTile, k: Any) -> list[Box]:
        boxes = parts.b_boxes(self._gemm, self.b_loader, self.b_tiles, stage, tile, k)
        return [box._replace(evict_first=self.reads_b_once) for box in boxes]

    def load(self, pipeline: Pipeline, tile: WorkTile, k: Any, thread: ir.Expr, leads: ir.Expr) -> None:
        """The producers fill the next stage. One warp of them `leads`."""
        pipeline.producer_acquire()
        with when(leads), ptx.in_one_lane():
            boxes = self.b_boxes(pipeline.stage, tile, k)
            for panel in range(self.panels(self._gemm, self._tile_k) if self.a_loader else 0):
                into = self.a_tiles.ptr_to([pipeline.stage, panel, 0, 0])
                boxes.append(Box(self.a_loader, into, tile.row, k + panel * PANEL_K))  # type: ignore[arg-type]
            load_stage(pipeline, tile.batch, boxes)
        self._load_scales(pipeline, tile, k, thread, leads)
        if self.converts:
            loader = ConvertingLoader(
                self._tensors, self._gemm.a, (self._tensors.m, self._gemm.k), self._tile_k
            )
            loader.load(self.a_tiles, pipeline.stage, (tile.batch, tile.row, k), thread)
            pipeline.producer_commit()
        pipeline.advance()

    def _load_scales(
        self, pipeline: Pipeline, tile: WorkTile, k: Any, thread: ir.Expr, leads: ir.Expr
    ) -> None:
        """Loads the scales that a stage holds, if there are any."""

    def prefetch_scales(self, tile: WorkTile, k: Any, length: int, thread: ir.Expr) -> None:
        """One warp asks L2 for the scales of this `length` of K."""

    def end_loads(self) -> None:
        """The producers call this last."""

    def begin(self, rows: Sequence[ir.Expr], thread: ir.Expr) -> None:
        """A consumer calls this once. `rows` are its two, in a tile of B."""
        self.b_start = wgmma.position(self.b_tiles.ptr_to([0, rows[0] // wgmma.ROWS * wgmma.ROWS, 0]))
        if not self._gemm.unquantized_a:
            self._a_start = wgmma.position(self.a_tiles.ptr_to([0, 0, 0, 0]))

    def begin_tile(self, tile: WorkTile) -> None:
        """A consumer calls this for each tile of the output."""

    def batches(self, stage: ir.Expr, k: Any) -> Batches:
        a_offset, b_offset = (stage * (rows * SWIZZLE_BYTES) for rows in self._tile)
        return [shared_steps(self.b_start, b_offset, self._a_start, a_offset)]

    def end_tile(self, sums: Sequence[ir.Expr]) -> None:
        """A consumer calls this after the main loop."""


class MixedStages(Stages):
    """For a B that is widened in registers."""

    def __init__(self, gemm: Gemm, tensors: Tensors, tile: tuple[int, int], tile_k: int) -> None:
        super().__init__(gemm, tensors, tile, tile_k)
        self._scales = parts.widening(gemm).scales(tile[1], tile_k)
        self.holds_scales = bool(self._scales)
        self.producers += WARP * self.holds_scales

    @staticmethod
    def panels(gemm: Gemm, tile_k: int) -> int:
        return parts.widening(gemm).panels(tile_k)

    @staticmethod
    def other_bytes(gemm: Gemm) -> int:
        return parts.widening(gemm).table_bytes

    @classmethod
    def stage_bytes(cls, gemm: Gemm, tile: tuple[int, int], tile_k: int) -> int:
        scales = parts.widening(gemm).scales(tile[1], tile_k)
        return super().stage_bytes(gemm, tile, tile_k) + (scales.stage_bytes if scales else 0)

    def allocate(self, pool: SMEMPool, stages: int) -> None:
        super().allocate(pool, stages)
        if self._scales:
            self._scales.allocate(self._tensors, pool, stages)

    def allocate_rest(self, pool: SMEMPool) -> None:
        self._narrow = NarrowOperand(parts.widening(self._gemm), self.b_tiles, self._scales, pool)

    def initialize(self, thread: ir.Expr, threads: int) -> None:
        self._narrow.initialize(thread, threads)

    def _row_of_b(self, tile: WorkTile, row: ir.Expr) -> ir.Expr:
        """A tile's row among the rows of all groups. Past the edge, the last is repeated."""
        gemm, half = self._gemm, self._tile[1] // self._gemm.parts_of_b
        own = row // half * gemm.out_columns + row % half if gemm.is_gated else row
        return T.min(tile.column + own, gemm.n - 1) + (tile.batch * gemm.n if gemm.groups else 0)

    def _load_scales(
        self, pipeline: Pipeline, tile: WorkTile, k: Any, thread: ir.Expr, leads: ir.Expr
    ) -> None:
        if self._scales:
            with when(leads):
                self._scales.produce(pipeline, functools.partial(self._row_of_b, tile), k, thread % WARP)

    def prefetch_scales(self, tile: WorkTile, k: Any, length: int, thread: ir.Expr) -> None:
        if self._scales:
            self._scales.prefetch(functools.partial(self._row_of_b, tile), k, length, thread % WARP)

    def end_loads(self) -> None:
        if self._scales:
            ptx.emit("cp.async.wait_all")

    def begin(self, rows: Sequence[ir.Expr], thread: ir.Expr) -> None:
        self._rows, self._lane = rows, thread % WARP
        self._narrow.begin(rows, self._lane)
        self._a_start = wgmma.position(self.a_tiles.ptr_to([0, 0, 0, 0]))

    def begin_tile(self, tile: WorkTile) -> None:
        if self._scales:
            self._scales.begin(self._rows, functools.partial(self._row_of_b, tile), self._lane)

    def batches(self, stage: ir.Expr, k: Any) -> Batches:
        if self._scales:
            self._scales.read(stage, k)
        return self._narrow.batches(stage, self._a_start, self._tile[0], self.steps_at_once)

    def end_tile(self, sums: Sequence[ir.Expr]) -> None:
        self._narrow.finish(sums)


def stages_of(gemm: Gemm) -> type[Stages]:
    return MixedStages if parts.is_mixed(gemm) else Stages
