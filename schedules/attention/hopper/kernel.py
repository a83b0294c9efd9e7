"""Prefill on Hopper, for 16-bit and for FP8 operands: persistent blocks, each with three warpgroups.

Two consumers take 64 queries each. In the producer, one warp loads q and k, and another v. The tensor cores
add FP8 products in about 14 bits, so there each tile's product with v is promoted to float32.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import floats, ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES, accumulator_position
from ....intrinsics.mma import store_words
from ....intrinsics.ptx import WARP, WARPGROUP, assign, bind, emit, named, register, when
from ....numerics.formats import NATIVE
from ...core.matrix import BatchAxis, Matrix
from ...core.tensors import MAX_EXTENT, Tensors, ceil_div, offset
from ...core.variant import Variant, function
from ...sm90.accumulator import Accumulator
from ...sm90.loader import BatchedTmaLoader, Box, TmaLoader, load_stage
from ...sm90.pipeline import Pipeline
from ..problem import AttentionProblem
from ..sequences import gpu_sequences
from ..softmax import normalizer
from . import staging
from .online_softmax import OnlineSoftmax, rescale
from .scheduler import TILE_M, QueryScheduler, WorkTile

LEAST_QUERIES = 33  # fewer leave most of a tile empty, and the mma kernel also splits their keys
_MOST_WIDTH, _MOST_STAGES, _MOST_PROMOTED = 256, 4, 128
_CONSUMERS = 2 * WARPGROUP
_FIRST_TURN_BARRIER = 2
_LEAST_FACTOR = 2.0**-100  # so that a masked score stays minus infinity


def in_fp8(problem: AttentionProblem) -> bool:
    return len(problem.encodings) == 3 and all(problem.format(name) in NATIVE for name in "qkv")


def decline(problem: AttentionProblem) -> str:
    if problem.page_tokens:
        return "the wgmma kernel reads no pages"
    if not in_fp8(problem) and not problem.q == problem.k == problem.v in ("float16", "bfloat16"):
        return "wgmma needs q, k and v all in e4m3 or e5m2, or all in one 16-bit dtype"
    if problem.width > _MOST_WIDTH or problem.width % (16 if in_fp8(problem) else 8):
        return f"TMA and wgmma need a width of a multiple of 16 bytes, up to {_MOST_WIDTH}"
    return "" if problem.scale > 0 else "the wgmma kernel needs a positive scale"


@dataclass(frozen=True)
class Config:
    overlaps: bool  # a tile's softmax runs while the tile before is multiplied with v
    takes_turns: bool  # one consumer's softmax runs while the other's products do


def configs(problem: AttentionProblem) -> list[Config]:
    """The default comes first. In FP8, overlapping takes all the registers, and measures no faster."""
    plain, overlapping = Config(False, False), [Config(True, True), Config(True, False)]
    if not in_fp8(problem):
        return [*overlapping, plain]
    return [plain, *overlapping] if problem.width <= _MOST_PROMOTED else [plain]


def _dtypes(problem: AttentionProblem) -> list[str]:
    return [fmt.name for fmt in map(problem.format, "qkv") if fmt]


def _tile_keys(problem: AttentionProblem) -> int:
    return staging.KEYS if in_fp8(problem) or problem.width <= 128 else 64


def variant(problem: AttentionProblem, config: Config, sm_count: int) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        kernels = [function(lambda: _Kernel(problem, config, tensors).emit(sm_count))]
        if in_fp8(problem):
            kernels.insert(0, function(lambda: staging.emit_kernel(gpu_sequences(problem, tensors))))
        return tirx.PrimFunc([], tirx.SeqStmt([each.body for each in kernels])) if kernels[1:] else kernels[0]

    return Variant(
        f"attention_hopper {TILE_M}x{_tile_keys(problem)}",
        wgmma.short_name(wgmma.instruction(_tile_keys(problem), *_dtypes(problem)[:2])),
        build,
        family="attention_hopper",
        knobs=asdict(config),
        limits=((LEAST_QUERIES, MAX_EXTENT), (2, MAX_EXTENT)),
        dependent_launch=True,
    )


class _Kernel:
    def __init__(self, problem: AttentionProblem, config: Config, tensors: Tensors) -> None:
        self.problem, self.config, self.tensors, self.in_fp8 = problem, config, tensors, in_fp8(problem)
        self.sequences, self.keys = gpu_sequences(problem, tensors), _tile_keys(problem)
        self.width, self.item_bytes = staging.padded_width(problem), 1 if self.in_fp8 else 2
        self.panels = ceil_div(self.width * self.item_bytes, SWIZZLE_BYTES)
        self.scheduler = QueryScheduler(self.sequences, self.keys, 2 * problem.width * self.item_bytes)
        self.loaders: dict[str, TmaLoader] = {
            name: self._loader(name) for name in ("qk" if self.in_fp8 else "qkv")
        }
        if self.in_fp8:
            staged = Matrix("staged_v", None, (self.keys, 1), tma.ROW_ALIGNMENT)
            rows = staging.tile_count(problem, self.sequences.batch, self.sequences.most_keys) * self.width
            self.loaders["v"] = TmaLoader(tensors, staged, (rows, self.keys), self.width, fills_edges=True)

    def _loader(self, name: str) -> TmaLoader:
        width, is_q = self.problem.width, name == "q"
        tokens, heads = (
            (self.tensors.m, self.problem.heads)
            if is_q
            else (self.sequences.most_keys, self.problem.kv_heads)
        )
        batch = BatchAxis(self.sequences.batch, offset(tokens, heads * width)), BatchAxis(heads, width)
        matrix = Matrix(name, self.problem.format(name), (heads * width, 1), tma.ROW_ALIGNMENT, batch=batch)
        return BatchedTmaLoader(
            self.tensors, matrix, (tokens, width), TILE_M if is_q else self.keys, fills_edges=True
        )

    def emit(self, sm_count: int) -> None:
        self.blocks = T.min(self.scheduler.tiles, sm_count)
        ptx.enter_device(blocks_per_sm=1)
        self.block = named("block", T.cta_id([self.blocks]))
        self.thread = named("thread", T.thread_id([_CONSUMERS + WARPGROUP]))
        self.warp, self.lane = ptx.warp_uniform(self.thread // WARP), self.thread % WARP
        self._allocate()
        with when(self.thread == 0):
            for name, pipeline in self.pipelines.items():
                consumers = _CONSUMERS if self._is_read_by_lanes(name) else _CONSUMERS // WARP
                pipeline.initialize(producers=1, consumers=consumers)
        with when(self.thread == _CONSUMERS):
            for loader in self.loaders.values():
                loader.prefetch_map(0)
        ptx.sync()
        ptx.wait_for_kernel_before()
        ptx.either(self.warp >= _CONSUMERS // WARP, self._produce, self._consume)

    def _allocate(self) -> None:
        pool, shapes = SMEMPool(), {"q": (self.panels, TILE_M), "k": (self.panels, self.keys)}
        shapes["v"] = (1, self.width) if self.in_fp8 else shapes["k"]
        self.stage_bytes = {name: panels * rows * SWIZZLE_BYTES for name, (panels, rows) in shapes.items()}
        stages = {"q": 2 if self.panels <= 2 else 1}
        free = tma.SHARED_MEMORY_BYTES - 8192 - stages["q"] * self.stage_bytes["q"]
        stages |= dict.fromkeys(
            "kv", min(_MOST_STAGES, free // (self.stage_bytes["k"] + self.stage_bytes["v"]))
        )
        self.tiles = {
            name: pool.alloc((stages[name], *shape, SWIZZLE_BYTES), "uint8", align=1024)
            for name, shape in shapes.items()
        }
        self.scales = pool.alloc((stages["k"], staging.SCALE_FLOATS), "float32", align=16)
        self.pipelines = {name: Pipeline(pool, count) for name, count in stages.items()}
        pool.commit()

    def _produce(self) -> None:
        emit("setmaxnreg.dec.sync.aligned.u32", 24)
        for nth, names in enumerate(("qk", "v")):
            with (
                when(self.warp == _CONSUMERS // WARP + nth),
                self.scheduler.persistent_loop(self.block, self.blocks) as index,
            ):
                tile = self.scheduler.work_tile(index)
                if "q" in names:
                    self._load("q", tile.sequence.batch * self.problem.heads + tile.head, tile.first_query)
                with T.serial(tile.key_tiles, unroll=False) as key_tile:
                    self._load_keys(names[-1], tile, key_tile)

    def _load_keys(self, name: str, tile: WorkTile, key_tile: ir.Expr) -> None:
        batch, kv_head = tile.sequence.batch, tile.head // self.problem.group
        staged = staging.tile_index(
            self.sequences, batch, kv_head, (tile.sequence.length - tile.end) // self.keys + key_tile
        )
        if self.in_fp8 and name == "v":
            self._load(name, 0, staged * self.width)
            return
        scales = staged if name == "k" and staging.has_row_scales(self.problem) else None
        self._load(name, batch * self.problem.kv_heads + kv_head, self._first_key(tile, key_tile), scales)

    def _first_key(self, tile: WorkTile, key_tile: Any) -> ir.Expr:
        return tile.end - (key_tile + 1) * self.keys

    def _load(self, name: str, batch: Any, row: ir.Expr, scales_of: ir.Expr | None = None) -> None:
        pipeline, tiles, step = self.pipelines[name], self.tiles[name], SWIZZLE_BYTES // self.item_bytes
        pipeline.producer_acquire()
        with ptx.in_one_lane():
            boxes = [
                Box(self.loaders[name], tiles.ptr_to([pipeline.stage, panel, 0, 0]), row, panel * step)
                for panel in range(int(tiles.shape[1]))
            ]
            more = 0 if scales_of is None else 4 * staging.SCALE_FLOATS
            load_stage(pipeline, batch, boxes, more)
            if scales_of is not None:
                source = self.tensors["staged_scales"].ptr_to([offset(scales_of, staging.SCALE_FLOATS)])
                tma.load_bytes(self.scales.ptr_to([pipeline.stage, 0]), source, more, pipeline.barrier)
        pipeline.advance()

    def _is_read_by_lanes(self, name: str) -> bool:
        """Row scales come with k's stage. wgmma reads all else, for a whole warp at once."""
        return name == "k" and staging.has_row_scales(self.problem)

    def _release(self, name: str) -> None:
        pipeline = self.pipelines[name]
        if self._is_read_by_lanes(name):
            pipeline.consumer_release(pipeline.stage)
        else:
            pipeline.consumer_release_for_warp(pipeline.stage, self.lane)
        pipeline.advance()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self.config.takes_turns:
            emit("bar.sync", T.Cast("uint32", _FIRST_TURN_BARRIER + self.warp // 4), T.uint32(_CONSUMERS))
        yield
        self._pass_turn()

    def _pass_turn(self) -> None:
        if self.config.takes_turns:
            emit(
                "bar.arrive", T.Cast("uint32", _FIRST_TURN_BARRIER + 1 - self.warp // 4), T.uint32(_CONSUMERS)
            )

    def _consume(self) -> None:
        emit("setmaxnreg.inc.sync.aligned.u32", 240)
        q_dtype, k_dtype, v_dtype = _dtypes(self.problem)
        self.starts = {name: wgmma.position(tiles.ptr_to([0, 0, 0, 0])) for name, tiles in self.tiles.items()}
        self.scores = Accumulator(
            self.keys, wgmma.instruction(self.keys, q_dtype, k_dtype), False, self.thread
        )
        self.weights_dtype = NATIVE[0].name if self.in_fp8 else v_dtype
        columns = min(self.width, _MOST_PROMOTED) if self.in_fp8 else self.width
        # 16-bit values are multiplied as they lie, with their width last.
        panel_bytes = 0 if self.in_fp8 else self.keys * SWIZZLE_BYTES
        instruction = wgmma.instruction(columns, self.weights_dtype, v_dtype)
        self.product = Accumulator(
            columns, instruction, False, self.thread, transposed_panel_bytes=panel_bytes
        )
        self.sums = wgmma.registers(self.width) if self.in_fp8 else self.product.values
        self.weights = [register("uint32") for _ in range(self.keys * self.item_bytes // 8)]
        self.shares = [register("float32"), register("float32")]
        with when(self.warp >= 4):
            self._pass_turn()
        with self.scheduler.persistent_loop(self.block, self.blocks) as index:
            tile = self.scheduler.work_tile(index)
            softmax = OnlineSoftmax(self.problem, self.scores.values, self._factors(tile), self.in_fp8)
            for value in self.sums:
                assign(value, T.float32(0))
            self.pipelines["q"].consumer_wait()
            self._mainloop(tile, softmax)
            self._store(tile, softmax)

    def _mainloop(self, tile: WorkTile, softmax: OnlineSoftmax) -> None:
        def step(key_tile: Any, is_behind: bool) -> None:
            """If it `is_behind`, the weights of the tile before are still to be multiplied."""
            self.pipelines["k"].consumer_wait()
            with self._turn() if is_behind else contextlib.nullcontext():
                self._issue_scores()
                if is_behind:
                    self._issue_product(0)
            wgmma.wait(self.scores.values, pending=int(is_behind))
            rescales, shares = self._softmax(tile, key_tile, softmax)
            if is_behind:
                # ptxas would move the wait for the product above the softmax. It cannot pass a branch that
                # depends on every weight, although that is never taken.
                with when(softmax.has_negative_total()):
                    self.pipelines["v"].consumer_wait()
                self._finish_product(0)
                self._release("v")
            if not isinstance(key_tile, int):
                rescale(self.sums, rescales)
            if staging.has_row_scales(self.problem):  # only now, when there are registers to spare
                shares = self._apply_v_scales(softmax, shares)
            new = *softmax.weights(self.weights_dtype), *shares
            for held, value in zip([*self.weights, *self.shares], new, strict=True):
                assign(held, value)

        def multiply_values() -> None:
            for first in range(0, len(self.sums), len(self.product.values)):
                self._issue_product(first)
                self._finish_product(first)
            self._release("v")

        if self.config.overlaps:
            step(0, is_behind=False)
        with T.serial(int(self.config.overlaps), tile.key_tiles, unroll=False) as key_tile:
            step(key_tile, is_behind=self.config.overlaps)
            if not self.config.overlaps:
                multiply_values()
        self._release("q")
        if self.config.overlaps:
            multiply_values()

    def _issue_scores(self) -> None:
        q, k = (self.pipelines[name].stage * self.stage_bytes[name] for name in "qk")
        q, steps = q + self.warp // 4 * (wgmma.ROWS * SWIZZLE_BYTES), []
        for byte in range(0, self.problem.width * self.item_bytes, wgmma.STEP_BYTES):
            panel, at = divmod(byte, SWIZZLE_BYTES)
            a = wgmma.descriptor(self.starts["q"], q + (panel * TILE_M * SWIZZLE_BYTES + at))
            steps.append(
                ([a], wgmma.advanced(self.starts["k"], k + (panel * self.keys * SWIZZLE_BYTES + at)))
            )
        self.scores.issue(steps, keep_sums=False)

    def _issue_product(self, first: int) -> None:
        """For the sums from `first` on."""
        if not first:
            self.pipelines["v"].consumer_wait()
        start = self.pipelines["v"].stage * self.stage_bytes["v"] + 2 * first * SWIZZLE_BYTES
        step = wgmma.STEP_BYTES if self.in_fp8 else 16 * SWIZZLE_BYTES
        steps = [
            (self.weights[4 * nth : 4 * nth + 4], wgmma.advanced(self.starts["v"], start + nth * step))
            for nth in range(len(self.weights) // 4)
        ]
        self.product.issue(steps, keep_sums=not self.in_fp8)

    def _finish_product(self, first: int) -> None:
        wgmma.wait(self.product.values)
        if self.in_fp8:
            for nth, (total, value) in enumerate(zip(self.sums[first:], self.product.values, strict=False)):
                assign(total, total + value * self.shares[nth // 2 % 2])

    def _queries(self, tile: WorkTile) -> list[ir.Expr]:
        return [tile.first_query + accumulator_position(self.thread, index)[0] for index in (0, 2)]

    def _row(self, tile: WorkTile, query: ir.Expr) -> ir.Expr:
        return (tile.sequence.first_query + T.max(query, 0)) * self.problem.heads + tile.head

    def _factors(self, tile: WorkTile) -> list[ir.Expr]:
        """A negative scale would turn the largest score into the least, so it gives NaN."""
        factor = T.float32(self.problem.logit_scale)
        if not self.in_fp8:
            return [factor, factor]
        factor = factor if staging.has_row_scales(self.problem) else factor * self.sequences.scale("k", 0)
        factors = [
            bind(factor * self.sequences.scale("q", self._row(tile, query))) for query in self._queries(tile)
        ]
        nan = T.reinterpret("float32", T.uint32(0x7FC00000))
        return [
            bind(T.Select(each >= T.float32(0), T.max(each, T.float32(_LEAST_FACTOR)), nan))
            for each in factors
        ]

    def _scale_columns(self, softmax: OnlineSoftmax, start: int) -> None:
        pointer = self.scales.ptr_to([self.pipelines["k"].stage, start + self.lane % 4 * 4])
        softmax.scale_columns(bind(T.cuda.cvta_generic_to_shared(pointer)))

    def _softmax(
        self, tile: WorkTile, key_tile: Any, softmax: OnlineSoftmax
    ) -> tuple[list[ir.Expr], list[ir.Expr]]:
        first_key = bind(self._first_key(tile, key_tile))
        if staging.has_row_scales(self.problem):
            self._scale_columns(softmax, staging.K_SCALES)
        else:
            self._release("k")
        softmax.cap()
        # The tile's last query has the latest first key, and its first query the earliest last one.
        begin, end = (
            self.sequences.visible(tile.sequence, tile.first_query + row)[nth]
            for nth, row in enumerate((TILE_M - 1, 0))
        )
        with when(tirx.any(first_key < begin, first_key + self.keys > end)):
            visible = [self.sequences.visible(tile.sequence, query) for query in self._queries(tile)]
            softmax.mask([(low - first_key, high - first_key) for low, high in visible], self.lane)
        return softmax.exponentiate()

    def _apply_v_scales(self, softmax: OnlineSoftmax, shares: list[ir.Expr]) -> list[ir.Expr]:
        """They came with k's stage, which is free after this."""
        self._scale_columns(softmax, staging.V_RATIOS)
        shares = [bind(each * self.scales[self.pipelines["k"].stage, staging.V_UNIT]) for each in shares]
        self._release("k")
        return shares

    def _store(self, tile: WorkTile, softmax: OnlineSoftmax) -> None:
        """Two lanes trade halves of their 16-bit values, so that each store fills whole sectors."""
        problem, out, is_odd = self.problem, self.tensors["out"], self.lane % 2 == 1
        unit = T.float32(1) if staging.has_row_scales(problem) else self.sequences.scale("v", 0)
        for half, query in enumerate(self._queries(tile)):
            factor = bind(
                unit
                * normalizer(self.sequences, tile.sequence, tile.head, softmax.top[half], softmax.total(half))
            )
            start = bind(offset(self._row(tile, query), problem.width))
            for left in range(0, problem.width, 16):
                values = [self.sums[left // 2 + 2 * half + nth] * factor for nth in (0, 1, 4, 5)]
                words = floats.pack(values, problem.out_dtype)
                if problem.out_dtype == "float32":
                    stores = [
                        (left + 8 * nth + self.lane % 4 * 2, words[2 * nth : 2 * nth + 2]) for nth in (0, 1)
                    ]
                else:
                    other = ptx.exchange(T.Select(is_odd, words[0], words[1]), 1)
                    pair = [bind(T.Select(is_odd, other, words[0])), bind(T.Select(is_odd, words[1], other))]
                    stores = [(left + self.lane % 2 * 8 + self.lane % 4 // 2 * 4, pair)]
                for column, pair in stores:
                    with when(tirx.all(query >= 0, column < problem.width)):
                        store_words("global", out.ptr_to([start + column]), pair)
