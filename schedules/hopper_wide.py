"""Hopper, large M, both operands FP8: persistent blocks, each with three warpgroups.

Two warpgroups multiply 64 rows each. While one moves its partial sums to float32, the other
keeps the tensor cores busy. In the third, one warp drives TMA and another fetches scales and bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ..intrinsics import ptx, tma, wgmma
from ..intrinsics.layouts import SWIZZLE_BYTES, accumulator_position, swizzled
from ..intrinsics.ptx import WARP, WARPGROUP, emit
from ..intrinsics.wgmma import TILE_K
from ..ops import FLOAT_DTYPES, Linear, item_bytes
from .kernel import Tensors, Variant, ceil_div, scale_index, tile_position

TILE_M = 2 * wgmma.ROWS
_CONSUMER_WARPS = 2 * WARPGROUP // WARP
_WARP_ROWS = 16


@dataclass(frozen=True)
class Config:
    tile_n: int

    @property
    def stages(self) -> int:
        staging = _CONSUMER_WARPS * 2 * _WARP_ROWS * SWIZZLE_BYTES
        factors_and_barriers = 4 * (TILE_M + 2 * self.tile_n) + 256
        free = tma.SHARED_MEMORY_BYTES - staging - factors_and_barriers
        return free // ((TILE_M + self.tile_n) * TILE_K)

    def product_n(self, op: Linear) -> int:
        """The columns of one instruction. A second set of 256 sums would not fit in the registers."""
        return self.tile_n // 2 if self.tile_n == 256 and op.accumulate == "float32" else self.tile_n


def decline(op: Linear) -> str:
    if op.is_weight_only:
        return "the activations are not FP8"
    if op.out_dtype not in FLOAT_DTYPES:
        return f"the kernel for large M does not store {op.out_dtype}"
    if op.n * item_bytes(op.out_dtype) % tma.ROW_ALIGNMENT:
        return f"TMA stores need output rows of a multiple of 16 bytes, which N={op.n} does not give"
    return ""


def configs(op: Linear) -> Iterator[Config]:
    if not decline(op):
        yield from (Config(tile_n) for tile_n in (64, 128, 192, 256) if tile_n - 64 < op.n)


def variant(op: Linear, config: Config, sm_count: int) -> Variant:
    return Variant(
        f"hopper_wide {TILE_M}x{config.tile_n}, {config.stages} stages",
        wgmma.short_name(wgmma.instruction(config.product_n(op), op.x_dtype, op.w_dtype)),
        lambda operands: _kernel(op, config, sm_count, operands),
        dependent_launch=True,
    )


def _stage_for_store(staging: ir.Var, slot: Any, lane: ir.Expr, values: list[ir.Expr], dtype: str) -> None:
    """Writes a warp's 16 rows of 128 bytes, given in accumulator order, as TMA will read them."""
    if dtype == "float32":
        for index in range(0, len(values), 2):
            row, column = accumulator_position(lane, index)
            pointer = staging.ptr_to([slot, row, swizzled(row, column * 4)])
            emit("st.shared.v2.f32", pointer, *values[index : index + 2])
        return
    for index in range(0, len(values), 8):
        packed = [ptx.register("uint32") for _ in range(4)]
        for pair, word in enumerate(packed):
            low, high = values[index + 2 * pair : index + 2 * pair + 2]
            emit(f"cvt.rn.{ptx.PTX_TYPES[dtype]}x2.f32", word, high, low)
        row = lane % _WARP_ROWS
        pointer = staging.ptr_to([slot, row, swizzled(row, index * 4 + lane // _WARP_ROWS * 16)])
        emit("stmatrix.sync.aligned.m8n8.x4.shared.b16", pointer, *packed)


def _kernel(op: Linear, config: Config, sm_count: int, operands: Tensors) -> tirx.PrimFunc:
    m, n, tile_n, stages = operands.m, op.n, config.tile_n, config.stages
    product_n = config.product_n(op)
    name = wgmma.instruction(product_n, op.x_dtype, op.w_dtype)
    store_n = SWIZZLE_BYTES // item_bytes(op.out_dtype)
    tiles_m, tiles_n = ceil_div(m, TILE_M), ceil_div(n, tile_n)
    blocks = T.min(tiles_m * tiles_n, sm_count)

    def origin(tile: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        row, column = tile_position(tile, tiles_m, tiles_n)
        return row * TILE_M, column * tile_n

    def factor(operand: str, index: ir.Expr, extent: Any) -> ir.Expr:
        scaling = {"x_scale": op.x_scaling, "w_scale": op.w_scaling, "bias": "row"}[operand]
        if scaling is None:
            return T.float32(1)
        return ptx.load_float(operands[operand], scale_index(scaling, T.min(index, extent - 1)))

    def fused_outputs(sums: ir.Var, part: int, thread: ir.Expr, top: ir.Expr, left: ir.Expr) -> list[ir.Expr]:
        """TMA drops what lies past an edge, but the epilogue must not read there."""
        assert operands.epilogue is not None
        values = []
        for index in range(part * store_n // 2, (part + 1) * store_n // 2):
            row, column = accumulator_position(thread, index)
            value = operands.epilogue(T.min(top + row, m - 1), T.min(left + column, n - 1), sums[index])
            values.append(value.astype("float32"))
        return values

    def outputs(
        sums: ir.Var, part: int, thread: ir.Expr, row_scales: ir.Var, factors: ir.Var
    ) -> list[ir.Expr]:
        values = []
        for index in range(part * store_n // 2, (part + 1) * store_n // 2, 4):
            column = accumulator_position(thread, index)[1]
            scales, biases = ([ptx.register("float32") for _ in range(2)] for _ in range(2))
            emit("ld.shared.v2.f32", *scales, factors.ptr_to([TILE_M + column]))
            if op.bias_dtype:
                emit("ld.shared.v2.f32", *biases, factors.ptr_to([TILE_M + tile_n + column]))
            for i in range(4):
                value = sums[index + i] * row_scales[i // 2] * scales[i % 2]
                values.append(value + biases[i % 2] if op.bias_dtype else value)
        return values

    @T.inline
    def release(ring: tma.Ring, stage: ir.Expr, lane: ir.Expr) -> None:
        if lane == 0:
            ring.release(stage)

    @T.inline
    def store(values: list[ir.Expr], staging: ir.Var, slot: ir.Expr, lane: ir.Expr) -> None:
        if lane == 0:
            emit("cp.async.bulk.wait_group.read", 1)
        T.cuda.warp_sync()
        _stage_for_store(staging, slot, lane, values, op.out_dtype)
        emit("fence.proxy.async.shared::cta")
        T.cuda.warp_sync()

    @T.inline
    def send(pointer: ir.Expr, out_map: ir.Expr, row: ir.Expr, column: ir.Expr, lane: ir.Expr) -> None:
        if lane == 0:
            tma.store(pointer, out_map, row, column)

    def epilogue(
        sums: ir.Var, thread: ir.Expr, row_scales: ir.Var, factors: ir.Var, staging: ir.Var,
        stores: ir.Expr, out_map: ir.Expr, row: ir.Expr, column: ir.Expr,
    ) -> None:  # fmt: skip
        warp, lane = thread // WARP, thread % WARP
        for part in range(tile_n // store_n):
            slot = warp * 2 + (stores + part) % 2
            if operands.epilogue:
                store(fused_outputs(sums, part, thread, row, column), staging, slot, lane)
            else:
                store(outputs(sums, part, thread, row_scales, factors), staging, slot, lane)
            send(
                staging.ptr_to([slot, 0, 0]), out_map, row + warp * _WARP_ROWS, column + part * store_n, lane
            )

    def promoted_product(
        sums: ir.Var, partial: ir.Var, x_tile: Any, w_tiles: ir.Var, ring: tma.Ring, lane: ir.Expr
    ) -> None:
        for column in range(0, tile_n, product_n):
            w_tile = w_tiles.ptr_to([0, 0, 0]), (ring.stage * tile_n + column) * TILE_K
            wgmma.multiply_tiles(name, wgmma.registers(partial), x_tile, w_tile, keep_sums=False)
            wgmma.wait(wgmma.registers(partial))
            if column + product_n == tile_n:
                release(ring, ring.stage, lane)
            for index, value in enumerate(wgmma.registers(partial), start=column // 2):
                T.buffer_store(sums, sums[index] + value, [index])

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        x_map = T.meta_var(tma.tensor_map(operands["x"], m, op.k, TILE_M))
        w_map = T.meta_var(tma.tensor_map(operands["w"], n, op.k, tile_n))
        out_map = T.meta_var(tma.tensor_map(operands["out"], m, n, _WARP_ROWS))

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        block = T.cta_id([blocks])
        thread = T.thread_id([3 * WARPGROUP])
        warp = T.meta_var(ptx.warp_uniform(thread // WARP))
        lane = T.meta_var(thread % WARP)

        pool = T.meta_var(SMEMPool())
        x_tiles = pool.alloc((stages, TILE_M, TILE_K), "uint8", align=1024)
        w_tiles = pool.alloc((stages, tile_n, TILE_K), "uint8", align=1024)
        staging = pool.alloc((_CONSUMER_WARPS * 2, _WARP_ROWS, SWIZZLE_BYTES), "uint8", align=1024)
        factors = pool.alloc((TILE_M + 2 * tile_n,), "float32", align=16)  # x_scale, w_scale, bias
        ring = tma.Ring(pool, stages)
        factor_ring = tma.Ring(pool, 1)
        pool.commit()

        if thread == 0:
            tma.prefetch_map(x_map)
            tma.prefetch_map(w_map)
            tma.prefetch_map(out_map)
            ring.initialize(fills=1, releases=_CONSUMER_WARPS)
            factor_ring.initialize(fills=WARP, releases=2 * WARPGROUP)
        T.cuda.cta_sync()
        emit("griddepcontrol.launch_dependents")
        emit("griddepcontrol.wait")

        tile: T.int32 = block
        if warp >= _CONSUMER_WARPS:
            emit("setmaxnreg.dec.sync.aligned.u32", 40)
            while tile < tiles_m * tiles_n:
                row: T.int32 = origin(tile)[0]
                column: T.int32 = origin(tile)[1]
                if thread == _CONSUMER_WARPS * WARP:
                    for k_tile in range(ceil_div(op.k, TILE_K)):
                        ring.wait_until_empty()
                        ring.expect((TILE_M + tile_n) * TILE_K)
                        tma.load(
                            x_tiles.ptr_to([ring.stage, 0, 0]), x_map, row, k_tile * TILE_K, ring.barrier
                        )
                        tma.load(
                            w_tiles.ptr_to([ring.stage, 0, 0]), w_map, column, k_tile * TILE_K, ring.barrier
                        )
                        ring.advance()
                elif warp == _CONSUMER_WARPS + 1:
                    factor_ring.wait_until_empty()
                    for i in T.unroll(TILE_M // WARP):
                        factors[i * WARP + lane] = factor("x_scale", row + i * WARP + lane, m)
                    for i in T.unroll(tile_n // WARP):
                        at = T.meta_var(i * WARP + lane)
                        factors[TILE_M + at] = factor("w_scale", column + at, n)
                        if op.bias_dtype is not None:
                            factors[TILE_M + tile_n + at] = factor("bias", column + at, n)
                    factor_ring.mark_filled()
                    factor_ring.advance()
                tile = tile + blocks
        else:
            emit("setmaxnreg.inc.sync.aligned.u32", 232)
            sums = T.alloc_local((tile_n // 2,), "float32")
            partial = T.alloc_local((product_n // 2,), "float32")
            row_scales = T.alloc_local((2,), "float32")
            stores: T.int32 = 0
            previous: T.int32 = 0
            while tile < tiles_m * tiles_n:
                for i in T.unroll(tile_n // 2):
                    sums[i] = T.float32(0)
                for k_tile in T.serial(ceil_div(op.k, TILE_K), unroll=False):
                    x_tile = T.meta_var(
                        (x_tiles.ptr_to([0, 0, 0]), (ring.stage * TILE_M + warp // 4 * wgmma.ROWS) * TILE_K)
                    )
                    ring.wait_until_full()
                    if op.accumulate == "float32":
                        promoted_product(sums, partial, x_tile, w_tiles, ring, lane)
                    else:
                        w_tile = T.meta_var((w_tiles.ptr_to([0, 0, 0]), ring.stage * tile_n * TILE_K))
                        wgmma.multiply_tiles(name, wgmma.registers(sums), x_tile, w_tile, keep_sums=True)
                        wgmma.wait([], pending=1)
                        if k_tile > 0:
                            release(ring, previous, lane)
                        previous = ring.stage
                    ring.advance()
                if op.accumulate == "fast":
                    wgmma.wait(wgmma.registers(sums))
                    release(ring, previous, lane)

                top: T.int32 = origin(tile)[0]
                left: T.int32 = origin(tile)[1]
                factor_ring.wait_until_full()
                for i in T.unroll(2):
                    row_scales[i] = factors[accumulator_position(thread, 2 * i)[0]]
                epilogue(sums, thread, row_scales, factors, staging, stores, out_map, top, left)
                factor_ring.release(0)
                factor_ring.advance()
                stores = (stores + tile_n // store_n) % 2
                tile = tile + blocks
            if lane == 0:
                emit("cp.async.bulk.wait_group", 0)

    return kernel
