"""Hopper, small M, where reading the weights is the whole cost. Also weight-only, at any M.

The operands trade places: weights fill wgmma's 64 rows and tokens its columns. When the weights
have too few rows to occupy the card, a cluster splits K and adds up, in a fixed order, through
shared memory.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import floats, ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES, accumulator_position
from ....intrinsics.ptx import WARP, WARPGROUP, assign, bind, emit, named, register, when
from ....intrinsics.wgmma import TILE_K
from ....ops.linear import FLOAT_DTYPES, Linear
from ...core.tensors import Tensors, offset
from ...core.variant import Variant, ceil_div, function
from ...sm90 import widening
from ...sm90.block_scales import BlockScales, scale_bytes, scale_counts
from ...sm90.epilogue import factors_of, finish, load_factor, with_factors
from ...sm90.mainloop import Steps, Sums, promotes

_QUAD = 4  # neighbouring outputs that a thread finishes
_PASSES_IN_FLIGHT = 4
_PREFETCHED_TILES = 4


@dataclass(frozen=True)
class Config:
    rows: int  # of the weights: 64 for each warpgroup of a team
    tokens: int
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
    def tile_rows(self) -> dict[str, int]:
        return {"x": self.tokens, "w": self.rows}

    def threads(self, op: Linear) -> int:
        """The consumers, those that load the tiles, and a warp for any scales that change along K."""
        loaders = WARPGROUP if op.x_dtype == "float32" else WARP
        return self.consumers + loaders + (WARP if scale_counts(op, self.tile_rows) else 0)

    def stages(self, op: Linear) -> int:
        """A multiple of the teams, since only one who sees all of a barrier's phases can tell them apart."""
        free = tma.SHARED_MEMORY_BYTES // self.blocks_per_sm - scale_bytes(op, self.tile_rows) - 2048
        tile = (self.rows + self.tokens * widening.panels(op)) * SWIZZLE_BYTES
        counts = range(0, ceil_div(ceil_div(op.k, TILE_K), self.split) + self.teams, self.teams)[:32]
        return max(count for count in counts if not count or count * tile <= free)

    def is_legal(self, op: Linear) -> bool:
        sums, scales = (
            self.tokens // 2 * (1 + promotes(op)),
            scale_counts(op, self.tile_rows).get("x", 0) // 2,
        )
        registers = sums + scales + (72 if op.is_weight_only else 32)
        # Each of an SM's four schedulers has its own 512 registers for each lane.
        warps = ceil_div(self.threads(op) * self.blocks_per_sm, WARPGROUP)
        k_tiles = ceil_div(op.k, TILE_K) // self.split
        return (
            registers <= min(255, 512 // warps // 8 * 8)
            and self.threads(op) <= 1024
            and k_tiles >= self.teams
            and self.stages(op) >= min(2 + self.teams, k_tiles)
        )


def configs(op: Linear) -> Iterator[Config]:
    every = itertools.product((64, 128), (16, 32, 64, 128), (1, 2, 4, 8), (1, 2, 4), (1, 2))
    return (config for config in itertools.starmap(Config, every) if config.is_legal(op))


def _instruction(op: Linear, config: Config) -> str:
    dtypes = [widening.multiplied_dtype(op)] * 2 if op.is_weight_only else [op.w_dtype, op.x_dtype]
    return wgmma.instruction(config.tokens, *dtypes)


def variant(op: Linear, config: Config) -> Variant:
    return Variant(
        f"hopper_swapped {config.tokens}x{config.rows}, {config.stages(op)} stages, "
        f"K split {config.split} x {config.teams}",
        wgmma.short_name(_instruction(op, config)),
        lambda tensors: function(lambda: _Kernel(op, config, tensors).emit()),
        dependent_launch=True,
        knobs=asdict(config),
        tile_m=config.tokens,
    )


class _Kernel:
    def __init__(self, op: Linear, config: Config, tensors: Tensors) -> None:
        self.op, self.config, self.tensors = op, config, tensors
        self.w_loader = tma.Loader(tensors["w"], op.n, op.k, config.rows)
        self.x_by_tma = op.x_dtype != "float32"
        if self.x_by_tma:
            self.x_loader = tma.Loader(tensors["x"], tensors.m, op.k, config.tokens)

    def emit(self) -> None:
        op, config, split = self.op, self.config, self.config.split
        k_tiles, token_tiles = ceil_div(op.k, TILE_K), ceil_div(self.tensors.m, config.tokens)
        ptx.enter_device(config.blocks_per_sm)
        block = named("block", T.cta_id([token_tiles * (ceil_div(op.n, config.rows) * split)]))
        self.rank = named("rank", T.cta_id_in_cluster([split])) if split > 1 else 0
        self.thread = named("thread", T.thread_id([config.threads(op)]))
        self.warp = ptx.warp_uniform(self.thread // WARP)
        self.row = bind(T.truncdiv(block // split, token_tiles) * config.rows)
        self.token = bind(T.truncmod(block // split, token_tiles) * config.tokens)
        self.first_k = k_tiles * self.rank // split
        self.k_tiles = k_tiles * (self.rank + 1) // split - self.first_k
        self._allocate()

        with when(self.warp == config.consumers // WARP), ptx.in_one_lane():
            if self.x_by_tma:
                self.x_loader.prefetch_map(self.token)
            # The kernel before may be writing the weights, so they can go no nearer than L2.
            with T.serial(T.min(_PREFETCHED_TILES, self.k_tiles), unroll=False) as k_tile:
                self.w_loader.prefetch_to_l2(self.row, (self.first_k + k_tile) * TILE_K)
        with when(self.thread == 0):
            self.ring.initialize(1 if self.x_by_tma else 1 + WARPGROUP, releases=config.team_threads // WARP)
            self.scales.initialize(readers=config.consumers)
        ptx.sync()
        emit("griddepcontrol.wait")
        ptx.either(self.warp >= config.consumers // WARP, self._produce, self._consume)

    def _allocate(self) -> None:
        pool, config, stages = SMEMPool(), self.config, self.config.stages(self.op)
        # The sums take the place of the tiles. The padding avoids bank conflicts.
        self.sums = pool.alloc((config.teams, config.tokens, config.rows + _QUAD), "float32", align=1024)
        pool.move_base_to(0)
        self.w_tiles = pool.alloc((stages, config.rows, SWIZZLE_BYTES), "uint8", align=1024)
        shape = stages, widening.panels(self.op), config.tokens, SWIZZLE_BYTES
        self.x_tiles = pool.alloc(shape, "uint8", align=1024)
        pool.move_base_to(pool.max_offset)
        self.x_scales = pool.alloc((config.tokens,), "float32", align=16)
        self.scales = BlockScales(self.op, self.tensors, config.tile_rows, pool)
        self.ring = tma.Ring(pool, stages)
        pool.commit()

    def _produce(self) -> None:
        if self.scales.sharing:
            is_last = self.warp == self.config.threads(self.op) // WARP - 1
            ptx.either(is_last, self._load_scales, self._load_tiles)
        else:
            self._load_tiles()
        emit("griddepcontrol.launch_dependents")

    def _load_scales(self) -> None:
        self.scales.copy({"x": self.token, "w": self.row}, self.first_k, self.k_tiles, self.thread % WARP)

    def _load_tiles(self) -> None:
        ring, config, panels = self.ring, self.config, widening.panels(self.op)
        is_driver = self.warp == config.consumers // WARP
        with T.serial(self.k_tiles, unroll=False) as k_tile:
            column = bind((self.first_k + k_tile) * TILE_K)
            ring.wait_until_empty()
            with when(is_driver), ptx.in_one_lane():
                x_bytes = self.x_loader.bytes_at(self.token) * panels if self.x_by_tma else 0
                ring.expect(self.w_loader.bytes_at(self.row) + x_bytes)
                self.w_loader.load(self.w_tiles.ptr_to([ring.stage, 0, 0]), self.row, column, ring.barrier)
                for panel in range(panels if self.x_by_tma else 0):
                    into = self.x_tiles.ptr_to([ring.stage, panel, 0, 0])
                    self.x_loader.load(into, self.token, column + panel * widening.PANEL_K, ring.barrier)
            if not self.x_by_tma:
                corner = self.token, column
                widening.copy_as_terms(self.op, self.tensors, self.x_tiles, ring.stage, corner, self.thread)
                ring.mark_filled()
            ring.advance()

    def _steps(self, k_tile: ir.Expr) -> Steps:
        config, stage = self.config, self.ring.stage
        # Once our last load is issued, the next kernel's prefetches can queue behind it.
        with when(k_tile >= self.k_tiles - config.stages(self.op)):
            emit("griddepcontrol.launch_dependents")
        if self.op.is_weight_only:
            return widening.widened_steps(
                self.op, self.w_tiles, stage, self.x_start, config.tokens, self.thread % config.team_threads
            )
        w, x = stage * (config.rows * TILE_K), stage * (config.tokens * TILE_K)
        return [
            ([wgmma.descriptor(self.w_start, w + at)], wgmma.advanced(self.x_start, x + at))
            for at in range(0, TILE_K, wgmma.STEP_BYTES)
        ]

    def _consume(self) -> None:
        op, config, thread = self.op, self.config, self.thread
        member, team = thread % config.team_threads, self.warp // (config.team_threads // WARP)
        sums = Sums(op, ("w", "x"), config.tokens, _instruction(op, config), self.scales, member)
        self.w_start = wgmma.position(self.w_tiles.ptr_to([0, self.warp // 4 * wgmma.ROWS % config.rows, 0]))
        self.x_start = wgmma.position(self.x_tiles.ptr_to([0, 0, 0, 0]))
        left = thread % (config.rows // _QUAD) * _QUAD
        by_column = [name for name in factors_of(op) if name != "x_scale"]
        factors = [
            {name: load_factor(op, self.tensors, name, self.row + left + nth) for name in by_column}
            for nth in range(_QUAD)
        ]
        if "x_scale" in factors_of(op):
            x_scale = load_factor(op, self.tensors, "x_scale", self.token + thread % config.tokens)
        sums.multiply(self.ring, self.k_tiles, self._steps, team if config.teams > 1 else 0, config.teams)

        if "x_scale" in factors_of(op):  # before the block's barrier: racecheck does not see the cluster's
            with when(thread < config.tokens):
                assign(self.x_scales[thread], x_scale)
        ptx.sync_threads(config.consumers)
        for index, value in enumerate(sums.values):
            row, token = accumulator_position(member, index)
            assign(self.sums[team, token, row], value)
        self._finish(left, factors)

    def _total(self, token: ir.Expr, left: ir.Expr) -> list[ir.Expr]:
        shares = []
        for rank, team in itertools.product(range(self.config.split), range(self.config.teams)):
            pointer, four = self.sums.ptr_to([team, token, left]), [register("float32") for _ in range(_QUAD)]
            if self.config.split > 1:
                emit("ld.shared::cluster.v4.f32", *four, ptx.cluster_address(pointer, rank))
            else:
                emit("ld.shared.v4.f32", *four, pointer)
            shares.append(four)
        return [bind(sum(each[1:], start=each[0])) for each in zip(*shares, strict=True)]

    def _finish(self, left: ir.Expr, factors: list[dict[str, ir.Expr]]) -> None:
        """The blocks of a cluster take the tokens in turn. Warps that have exited count as arrived."""
        op, config, split = self.op, self.config, self.config.split
        at_once = config.consumers // (config.rows // _QUAD)
        first = self.rank * at_once + self.thread // (config.rows // _QUAD)
        tokens = [first + start for start in range(0, config.tokens, split * at_once)]
        if split > 1:
            ptx.sync(cluster=True)
        else:
            ptx.sync_threads(config.consumers)
        totals = [self._total(T.min(token, config.tokens - 1), left) for token in tokens]
        if split > 1:
            emit("barrier.cluster.arrive.release")

        lanes = math.gcd(_QUAD, op.n) if op.out_dtype in FLOAT_DTYPES else 1
        for batch in range(0, len(tokens), _PASSES_IN_FLIGHT):
            finished = []
            for token, total in zip(tokens[batch : batch + _PASSES_IN_FLIGHT], totals[batch:], strict=False):
                by_row = (
                    {"x_scale": self.x_scales[T.min(token, config.tokens - 1)]}
                    if "x_scale" in factors_of(op)
                    else {}
                )
                values = [
                    with_factors(value, by_row | each) for value, each in zip(total, factors, strict=True)
                ]
                for nth in range(0, _QUAD, lanes):
                    row, column = self.token + token, self.row + left + nth
                    inside = tirx.all(token < config.tokens, row < self.tensors.m, column < op.n)
                    outputs = finish(op, self.tensors, row, T.min(column, op.n - lanes), values[nth:][:lanes])
                    if lanes > 1:
                        outputs = [bind(value.astype("float32")) for value in outputs]
                    finished.append((inside, offset(row, op.n, column), outputs))
            for inside, at, outputs in finished:
                with when(inside):
                    floats.store(self.tensors["out"], at, outputs)
        if split > 1:  # no block may leave while another is reading its sums
            emit("barrier.cluster.wait.acquire")
