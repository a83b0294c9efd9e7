"""Hopper, large M, both operands FP8: persistent blocks, each with three warpgroups.

Two warpgroups multiply 64 rows each. While one moves its partial sums to float32, the other
keeps the tensor cores busy. In the third, one warp drives TMA and two others fetch scales and bias.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import floats, ptx, tma, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES, accumulator_position, swizzled
from ....intrinsics.mma import ROWS as WARP_ROWS
from ....intrinsics.mma import ldmatrix_source, store_words
from ....intrinsics.ptx import WARP, WARPGROUP, assign, bind, emit, named, register, when
from ....intrinsics.wgmma import TILE_K
from ....ops.linear import FLOAT_DTYPES, Linear, item_bytes
from ...core.tensors import Tensors, source_index
from ...core.variant import Variant, ceil_div, function, tile_position
from ...sm90.block_scales import BlockScales, changes_along_k, rows_per_scale, scale_bytes
from ...sm90.epilogue import factors_of, finish, load_factor, with_factors
from ...sm90.mainloop import Steps, Sums, product_columns, promotes

TILE_M = 2 * wgmma.ROWS
WIDTHS = 64, 128, 160, 192, 224, 256
_CONSUMERS = 2 * WARPGROUP
_PART_BYTES = TILE_M * SWIZZLE_BYTES  # of the output, which leaves in parts 128 bytes wide
_SLOTS = 2  # parts that shared memory holds
_PART_WORDS = _PART_BYTES // 4 // _CONSUMERS


@dataclass(frozen=True)
class Config:
    tile_n: int

    @property
    def rows(self) -> dict[str, int]:
        return {"x": TILE_M, "w": self.tile_n}

    def stages(self, op: Linear) -> int:
        factors = sum(4 * self.rows[_side_of(name)] for name in factors_of(op))
        free = tma.SHARED_MEMORY_BYTES - _SLOTS * _PART_BYTES - factors - scale_bytes(op, self.rows) - 256
        return free // ((TILE_M + self.tile_n) * TILE_K)


def _side_of(factor: str) -> str:
    return "x" if factor == "x_scale" else "w"


def decline(op: Linear) -> str:
    if op.is_weight_only:
        return "the activations are not FP8"
    if op.out_dtype not in FLOAT_DTYPES:
        return f"the kernel for large M does not store {op.out_dtype}"
    if op.n * item_bytes(op.out_dtype) % tma.ROW_ALIGNMENT:
        return f"TMA stores need output rows of a multiple of 16 bytes, which N={op.n} does not give"
    if changes_along_k(op, "w") and rows_per_scale(op, "w", 64) < 32:
        return "the kernel for large M needs the weights' blocks to have a multiple of 32 rows"
    return ""


def configs(op: Linear) -> Iterator[Config]:
    if not decline(op):
        for narrower, tile_n in itertools.pairwise((0, *WIDTHS)):
            if narrower < op.n:
                yield Config(tile_n)


def _held_parts(op: Linear) -> int:
    """Parts of the output that wait in spare registers, and leave while the next tile is multiplied."""
    return 0 if promotes(op) else 2 if op.epilogue else 3 if op.bias_dtype else 4


def _instruction(op: Linear, config: Config) -> str:
    return wgmma.instruction(product_columns(op, config.tile_n), op.x_dtype, op.w_dtype)


def variant(op: Linear, config: Config, sm_count: int) -> Variant:
    return Variant(
        f"hopper_wide {TILE_M}x{config.tile_n}, {config.stages(op)} stages",
        wgmma.short_name(_instruction(op, config)),
        lambda tensors: function(lambda: _Kernel(op, config, tensors).emit(sm_count)),
        dependent_launch=True,
        knobs=asdict(config),
        tile_m=TILE_M,
    )


class _Kernel:
    def __init__(self, op: Linear, config: Config, tensors: Tensors) -> None:
        self.op, self.config, self.tensors, self.k_tiles = op, config, tensors, ceil_div(op.k, TILE_K)
        self.tiles_m, self.tiles_n = ceil_div(tensors.m, TILE_M), ceil_div(op.n, config.tile_n)
        self.loaders = {
            name: tma.Loader(tensors[name], extent, op.k, config.rows[name])
            for name, extent in (("x", tensors.m), ("w", op.n))
        }
        self.out_map = tma.tensor_map(tensors["out"], tensors.m, op.n, WARP_ROWS)

    def emit(self, sm_count: int) -> None:
        self.blocks = T.min(self.tiles_m * self.tiles_n, sm_count)
        ptx.enter_device(blocks_per_sm=1)
        self.tile = register("int32", named("block", T.cta_id([self.blocks])))
        self.thread = named("thread", T.thread_id([_CONSUMERS + WARPGROUP]))
        self.warp, self.lane = ptx.warp_uniform(self.thread // WARP), self.thread % WARP
        self._allocate()

        with when(self.thread == 0):
            self.ring.initialize(fills=1, releases=_CONSUMERS // WARP)
            self.scales.initialize(readers=_CONSUMERS)
            self.factor_ring.initialize(fills=WARP, releases=_CONSUMERS)
        with when(self.thread == _CONSUMERS):
            for loader, first in zip(self.loaders.values(), self._corner(), strict=True):
                loader.prefetch_map(first)
            tma.prefetch_map(self.out_map)
        ptx.sync()
        emit("griddepcontrol.launch_dependents")
        emit("griddepcontrol.wait")
        ptx.either(self.warp >= _CONSUMERS // WARP, self._produce, self._consume)

    def _allocate(self) -> None:
        pool, rows, stages = SMEMPool(), self.config.rows, self.config.stages(self.op)
        self.tiles = {name: pool.alloc((stages, rows[name], TILE_K), "uint8", align=1024) for name in rows}
        slots = _CONSUMERS // WARP * _SLOTS
        self.staging = pool.alloc((slots, WARP_ROWS, SWIZZLE_BYTES), "uint8", align=1024)
        self.factors = {
            name: pool.alloc((rows[_side_of(name)],), "float32", align=16) for name in factors_of(self.op)
        }
        self.corner = pool.alloc((2,), "int32", align=8)
        self.scales = BlockScales(self.op, self.tensors, rows, pool)
        self.ring, self.factor_ring = tma.Ring(pool, stages), tma.Ring(pool, 1)
        pool.commit()

    def _corner(self) -> tuple[ir.Expr, ir.Expr]:
        down, across = tile_position(self.tile, self.tiles_m, self.tiles_n)
        return bind(down * TILE_M), bind(across * self.config.tile_n)

    def _produce(self) -> None:
        emit("setmaxnreg.dec.sync.aligned.u32", 40)
        with T.While(self.tile < self.tiles_m * self.tiles_n):
            top, left = self._corner()
            with when(self.warp == _CONSUMERS // WARP):
                self._load_tiles(top, left)
            with when(self.warp == _CONSUMERS // WARP + 1):
                self._load_factors(top, left)
                self._prefetch_sources(top, left)
            if self.scales.sharing:
                with when(self.warp == _CONSUMERS // WARP + 2):
                    self.scales.copy({"x": top, "w": left}, 0, self.k_tiles, self.lane)
            assign(self.tile, self.tile + self.blocks)

    def _load_tiles(self, top: ir.Expr, left: ir.Expr) -> None:
        with T.serial(self.k_tiles, unroll=False) as k_tile:
            self.ring.wait_until_empty()
            with ptx.in_one_lane():
                self.ring.expect(self.loaders["x"].bytes_at(top) + self.loaders["w"].bytes_at(left))
                for name, first in (("x", top), ("w", left)):
                    into = self.tiles[name].ptr_to([self.ring.stage, 0, 0])
                    self.loaders[name].load(into, first, k_tile * TILE_K, self.ring.barrier)
            self.ring.advance()

    def _load_factors(self, top: ir.Expr, left: ir.Expr) -> None:
        self.factor_ring.wait_until_empty()
        for name, buffer in self.factors.items():
            with T.unroll(buffer.shape[0] // WARP) as step:
                at, first = step * WARP + self.lane, top if name == "x_scale" else left
                assign(buffer[at], load_factor(self.op, self.tensors, name, first + at))
        with when(self.lane == 0):  # which saves the consumers the divisions
            assign(self.corner[0], top)
            assign(self.corner[1], left)
        self.factor_ring.mark_filled()
        self.factor_ring.advance()

    def _prefetch_sources(self, top: ir.Expr, left: ir.Expr) -> None:
        """What the epilogue will read, such as a residual."""
        for source in self.op.epilogue.sources if self.op.epilogue else ():
            column = left + self.lane * (SWIZZLE_BYTES // item_bytes(source.dtype))
            with T.serial(
                1 if source.is_shared else T.min(TILE_M, self.tensors.m - top), unroll=False
            ) as row:
                pointer = self.tensors[source.name].ptr_to([source_index(source, top + row, column)])
                with when(column < T.min(left + self.config.tile_n, self.op.n)):
                    emit("prefetch.global.L2", pointer)

    def _consume(self) -> None:
        emit("setmaxnreg.inc.sync.aligned.u32", 232)
        op, config, width = self.op, self.config, SWIZZLE_BYTES // item_bytes(self.op.out_dtype)
        sums = Sums(op, ("x", "w"), config.tile_n, _instruction(op, config), self.scales, self.thread)
        x_start = wgmma.position(self.tiles["x"].ptr_to([0, self.warp // 4 * wgmma.ROWS, 0]))
        w_start = wgmma.position(self.tiles["w"].ptr_to([0, 0, 0]))
        self.slot, top, left = (register("int32", T.int32(start)) for start in (0, -1, 0))
        # Where parts do not divide the tile, the last overlaps the one before.
        columns = [min(column, config.tile_n - width) for column in range(0, config.tile_n, width)]
        held = {
            column: [register("uint32", T.uint32(0)) for _ in range(_PART_WORDS)]
            for column in columns[max(0, len(columns) - _held_parts(op)) :]
        }

        def meanwhile(k_tile: ir.Expr) -> None:
            with when(tirx.all(k_tile < 2 * len(held), top >= 0)):
                for nth, (column, words) in enumerate(held.items()):
                    with when(k_tile == min(2 * nth + 1, self.k_tiles - 1)):
                        self._store(words, top, left + column)

        def steps(_: ir.Expr) -> Steps:
            x, w = (self.ring.stage * (rows * TILE_K) for rows in config.rows.values())
            return [
                ([wgmma.descriptor(x_start, x + at)], wgmma.advanced(w_start, w + at))
                for at in range(0, TILE_K, wgmma.STEP_BYTES)
            ]

        with T.While(self.tile < self.tiles_m * self.tiles_n):
            sums.multiply(self.ring, self.k_tiles, steps, meanwhile=meanwhile if held else None)
            self.factor_ring.wait_until_full()
            assign(top, self.corner[0])
            assign(left, self.corner[1])
            outputs = self._outputs(sums.values, top, left)
            packed: list[ir.Expr] = []
            for before, column in itertools.pairwise([-width, *columns]):
                packed += floats.pack(list(itertools.islice(outputs, (column - before) // 2)), op.out_dtype)
                words = packed[-_PART_WORDS:]
                if column in held:
                    for kept, word in zip(held[column], words, strict=True):
                        assign(kept, word)
                else:
                    self._store(words, top, left + column)
            self.factor_ring.release(0)
            self.factor_ring.advance()
            assign(self.tile, self.tile + self.blocks)
        for column, words in held.items():
            self._store(words, top, left + column)
        with when(self.lane == 0):
            emit("cp.async.bulk.wait_group", 0)

    def _outputs(self, sums: list[ir.Expr], top: ir.Expr, left: ir.Expr) -> Iterator[ir.Expr]:
        """In the order of the sums. Each is computed only when it is asked for."""
        by_row = [
            {"x_scale": bind(self.factors["x_scale"][accumulator_position(self.thread, index)[0]])}
            if "x_scale" in self.factors
            else {}
            for index in (0, 2)
        ]
        for first in range(0, len(sums), 4):
            column = accumulator_position(self.thread, first)[1]
            by_column: list[dict[str, ir.Expr]] = [{}, {}]
            for name in (name for name in self.factors if name != "x_scale"):
                pair = register("float32"), register("float32")
                emit("ld.shared.v2.f32", *pair, self.factors[name].ptr_to([column]))
                by_column[0][name], by_column[1][name] = pair
            for half in (0, 1):
                index = first + 2 * half
                values = [with_factors(sums[index + j], by_row[half] | by_column[j]) for j in (0, 1)]
                row = top + accumulator_position(self.thread, index)[0]
                for value in finish(self.op, self.tensors, row, self._before_the_edge(left, first), values):
                    yield value.astype("float32")

    def _before_the_edge(self, left: ir.Expr, index: int) -> ir.Expr:
        """The column of a pair of sums or, if that is past N, another.

        Most are a constant away from one of two bases, so that their addresses need no registers.
        """
        n, tile_n, column = self.op.n, self.config.tile_n, accumulator_position(self.thread, index)[1]
        start, last_width = accumulator_position(0, index)[1], n % tile_n or tile_n
        if start + 8 <= last_width:
            return left + column
        if start >= last_width and n > tile_n:
            return T.min(left, n - tile_n) + column
        return T.min(left + column, n - 2)

    def _store(self, words: list[ir.Expr], top: ir.Expr, left: ir.Expr) -> None:
        """Sends a warp's 16 rows of 128 bytes by way of shared memory. TMA drops what lies past an edge."""
        slot, lane = bind(self.warp * _SLOTS + self.slot), self.lane
        assign(self.slot, (self.slot + 1) % _SLOTS)
        with when(lane == 0):
            emit("cp.async.bulk.wait_group.read", _SLOTS - 1)
        T.evaluate(T.cuda.warp_sync())
        if self.op.out_dtype == "float32":
            for index in range(0, len(words), 2):
                row, column = accumulator_position(lane, index)
                pointer = self.staging.ptr_to([slot, row, swizzled(row, column * 4)])
                store_words("shared", pointer, words[index : index + 2])
        else:
            for index in range(0, len(words), 4):
                row, byte = ldmatrix_source(lane, is_b=False)
                pointer = self.staging.ptr_to([slot, row, swizzled(row, index * 8 + byte)])
                emit("stmatrix.sync.aligned.m8n8.x4.shared.b16", pointer, *words[index : index + 4])
        emit("fence.proxy.async.shared::cta")
        T.evaluate(T.cuda.warp_sync())
        with when(lane == 0):
            tma.store(self.staging.ptr_to([slot, 0, 0]), self.out_map, top + self.warp * WARP_ROWS, left)
