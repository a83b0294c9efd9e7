"""A block's shared memory: a pipeline of tiles for each of q, k and v. Row scales come with k's."""

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import tma
from ....intrinsics.layouts import SWIZZLE_BYTES
from ....intrinsics.mma import store_words
from ....intrinsics.ptx import WARP, bind, emit, when
from ...core.tensors import ceil_div
from ...sm90.pipeline import Pipeline
from ..problem import AttentionProblem
from .config import TILE_M, Config
from .operands import dtype_of, element_bytes, has_row_scales, in_fp8, padded_width, tile_keys
from .staging import K_UNIT, SCALE_FLOATS, V_UNIT

_MOST_STAGES, _MOST_QUERY_BYTES, _OTHER_BYTES = 6, 2**16, 8192
# For pairs, each tile of v is followed by rows of ones, whose product with the weights is their total.
ONES_ROWS = 8
_FOUR_ONES = {"float8_e4m3fn": 0x38383838, "float8_e5m2": 0x3C3C3C3C}


class Stages:
    def __init__(self, problem: AttentionProblem, config: Config) -> None:
        self._problem, pool, width = problem, SMEMPool(), padded_width(problem)
        panels = ceil_div(width * element_bytes(problem), SWIZZLE_BYTES)
        shapes = {"q": (panels, TILE_M), "k": (panels, tile_keys(problem))}
        shapes["v"] = (1, width + ONES_ROWS * config.pairs) if in_fp8(problem) else shapes["k"]
        self.bytes = {name: panels * rows * SWIZZLE_BYTES for name, (panels, rows) in shapes.items()}
        counts = {"q": min(2, _MOST_QUERY_BYTES // self.bytes["q"])}
        free = tma.SHARED_MEMORY_BYTES - _OTHER_BYTES - counts["q"] * self.bytes["q"]
        counts |= dict.fromkeys("kv", min(_MOST_STAGES, free // (self.bytes["k"] + self.bytes["v"])))
        self.tiles = {
            name: pool.alloc((counts[name], *shape, SWIZZLE_BYTES), "uint8", align=1024)
            for name, shape in shapes.items()
        }
        self.scales = pool.alloc((counts["k"], SCALE_FLOATS), "float32", align=16)
        self.pipelines = {name: Pipeline(pool, count) for name, count in counts.items()}
        pool.commit()

    def _is_read_by_lanes(self, name: str) -> bool:
        """wgmma reads all but the scales, for a whole warp at once."""
        return name == "k" and has_row_scales(self._problem)

    def initialize(self, threads: int) -> None:
        for name, pipeline in self.pipelines.items():
            pipeline.initialize(
                producers=1, consumers=threads if self._is_read_by_lanes(name) else threads // WARP
            )

    def fill_ones(self, thread: ir.Expr) -> None:
        across, tiles = SWIZZLE_BYTES // 4, self.tiles["v"]
        with when(thread < ONES_ROWS * across), T.unroll(self.pipelines["v"].stages) as stage:
            place = [stage, 0, padded_width(self._problem) + thread // across, thread % across * 4]
            store_words("shared", tiles.ptr_to(place), [T.uint32(_FOUR_ONES[dtype_of(self._problem, "v")])])
        emit("fence.proxy.async.shared::cta")

    def _pipeline(self, name: str, ahead: int) -> Pipeline:
        return self.pipelines[name].following() if ahead else self.pipelines[name]

    def offset(self, name: str, ahead: int = 0) -> ir.Expr:
        """The offset of the current stage or the next, in bytes."""
        return self._pipeline(name, ahead).stage * self.bytes[name]

    def wait(self, name: str, ahead: int = 0) -> None:
        self._pipeline(name, ahead).consumer_wait()

    def units(self, ahead: int) -> list[ir.Expr]:
        """The units of a tile's row scales, for v and for k. `staging.py` describes them."""
        return [bind(self.scales[self._pipeline("k", ahead).stage, at]) for at in (V_UNIT, K_UNIT)]

    def release(self, name: str, lane: ir.Expr) -> None:
        pipeline = self.pipelines[name]
        if self._is_read_by_lanes(name):
            pipeline.consumer_release(pipeline.stage)
        else:
            pipeline.consumer_release_for_warp(pipeline.stage, lane)
        pipeline.advance()
