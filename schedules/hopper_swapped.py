"""Hopper, small M, where reading the weights is the whole cost. Also weight-only, at any M.

The operands trade places: weights fill wgmma's 64 rows and tokens its columns. When the weights
have too few rows to occupy the card, a cluster splits K and adds up, in a fixed order, through
shared memory. Weight-only kernels widen the weights in registers. They multiply float32
activations as three bfloat16 terms, which hold all 24 bits.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ..intrinsics import ptx, tma, wgmma, widen
from ..intrinsics.layouts import SWIZZLE_BYTES, a_fragment_position, accumulator_position, swizzled
from ..intrinsics.ptx import WARP, WARPGROUP, emit
from ..intrinsics.wgmma import TILE_K
from ..ops import Linear
from .kernel import Tensors, Variant, ceil_div, offset, scale_index

_FLOAT32_TERMS = 3
_PREFETCHED_TILES = 8  # of weights, by each SM, while the kernel before is still running


@dataclass(frozen=True)
class Config:
    rows: int  # of the weights: 64 for each consumer warpgroup
    tokens: int
    split: int  # blocks that share one tile's K
    blocks_per_sm: int  # how many must fit in an SM's shared memory

    @property
    def consumers(self) -> int:
        return self.rows // wgmma.ROWS * WARPGROUP

    @property
    def inbox_groups(self) -> int:
        """The groups of 8 tokens whose sums each block of the cluster finishes."""
        return ceil_div(self.tokens // 8, self.split)

    def stages(self, op: Linear) -> int:
        inbox = self.inbox_groups * self.split * self.consumers * 16 if self.split > 1 else 0
        free = tma.SHARED_MEMORY_BYTES // self.blocks_per_sm - inbox - 2048
        fitting = free // ((self.rows + self.tokens * _panels(op)) * SWIZZLE_BYTES)
        return min(fitting, ceil_div(ceil_div(op.k, TILE_K), self.split))


def _panels(op: Linear) -> int:
    """The 128-byte columns that one K tile of the activations takes up in shared memory."""
    return {"float32": 2 * _FLOAT32_TERMS, "float16": 2, "bfloat16": 2}.get(op.x_dtype, 1)


def _promotes(op: Linear) -> bool:
    """16-bit products are added in float32 by the tensor core itself, which is all that they need."""
    return op.x_dtype not in ("float16", "bfloat16")


def _multiplied_dtypes(op: Linear) -> tuple[str, str]:
    if not op.is_weight_only:
        return op.w_dtype, op.x_dtype
    return ("float16", "float16") if op.x_dtype == "float16" else ("bfloat16", "bfloat16")


def configs(op: Linear) -> Iterator[Config]:
    k_tiles = ceil_div(op.k, TILE_K)
    for values in itertools.product((64, 128), (16, 32, 64, 128), (1, 2, 4, 8), (1, 2, 4)):
        config = Config(*values)
        producers = WARPGROUP if op.x_dtype == "float32" else WARP
        registers = config.tokens // (1 if _promotes(op) else 2) + (88 if op.is_weight_only else 32)
        # Each of an SM's four schedulers has its own 512 registers for each lane.
        fits = registers * ceil_div((config.consumers + producers) * config.blocks_per_sm, WARPGROUP) <= 512
        if fits and config.split <= k_tiles and config.stages(op) >= min(3, k_tiles // config.split):
            yield config


def variant(op: Linear, config: Config) -> Variant:
    return Variant(
        f"hopper_swapped {config.tokens}x{config.rows}, {config.stages(op)} stages, K split {config.split}",
        wgmma.short_name(wgmma.instruction(config.tokens, *_multiplied_dtypes(op))),
        lambda operands: _kernel(op, config, operands),
        dependent_launch=True,
    )


def _split_into_terms(x_tiles: ir.Var, stage: ir.Expr, token: ir.Expr, column: ir.Expr, values: list) -> None:
    """Stores four float32 neighbours as three bfloat16 terms each, whose sum is exact."""
    for term, pairs in enumerate(widen.bfloat16_terms(values, _FLOAT32_TERMS)):
        panel = term * 2 + column // 64
        emit(
            "st.shared.v2.b32",
            x_tiles.ptr_to([stage, panel, token, swizzled(token, column % 64 * 2)]),
            *pairs,
        )


def _multiply_widened(
    op: Linear, sums: list, w_tiles: ir.Var, x_tiles: ir.Var, stage: ir.Expr, thread: ir.Expr
) -> None:
    fragments = []
    for index in range(TILE_K // 4):
        row, column = a_fragment_position(thread, index)
        codes = ptx.register("uint16")
        emit("ld.shared.b16", codes, w_tiles.ptr_to([stage, row, swizzled(row, column)]))
        fragments.append(widen.widen_pair(codes, op.w_dtype, _multiplied_dtypes(op)[0]))
    needs_clamp = op.x_dtype == "float32" and op.w_dtype == "float8_e5m2"
    finite = [widen.clamp_bfloat16_pair(pair) for pair in fragments] if needs_clamp else fragments
    emit("wgmma.fence.sync.aligned")
    panels, tokens = _panels(op), int(x_tiles.shape[2])
    name = wgmma.instruction(tokens, *_multiplied_dtypes(op))
    # The smallest terms go first, so that the tensor core's truncation costs the least.
    for count, (panel, step) in enumerate(itertools.product(reversed(range(panels)), range(wgmma.STEPS))):
        start = (stage * panels + panel) * tokens * SWIZZLE_BYTES + step * wgmma.STEP_BYTES
        first = (panel % 2 * wgmma.STEPS + step) * 4
        x_step = wgmma.descriptor(x_tiles.ptr_to([0, 0, 0, 0]), start)
        weights = (fragments if panel < 2 else finite)[first : first + 4]
        wgmma.multiply(name, sums, weights, x_step, count > 0 or not _promotes(op))
    emit("wgmma.commit_group.sync.aligned")


def _kernel(op: Linear, config: Config, operands: Tensors) -> tirx.PrimFunc:
    m, n, rows, tokens, split = operands.m, op.n, config.rows, config.tokens, config.split
    stages, consumers, panels = config.stages(op), config.consumers, _panels(op)
    name = wgmma.instruction(tokens, *_multiplied_dtypes(op))
    k_tiles, token_tiles = ceil_div(op.k, TILE_K), ceil_div(m, tokens)
    x_by_tma = op.x_dtype != "float32"
    tma_bytes = (rows + (tokens * panels if x_by_tma else 0)) * SWIZZLE_BYTES
    epilogue = operands.epilogue or (lambda row, column, value: value.astype(op.out_dtype))
    batch = 4  # loads of float32 activations that each thread has in flight

    @T.inline
    def finish(values: Any, group: Any, thread: ir.Expr, row: ir.Expr, token: ir.Expr, factors: Any) -> None:
        """Scales and stores one thread's four sums for a group of 8 tokens."""
        x_scales, w_scales, biases = T.meta_var(factors)
        for i in T.unroll(4):
            position = T.meta_var(accumulator_position(thread, group * 4 + i))
            value: T.float32 = values(i)
            if op.x_scaling is not None:
                value = value * x_scales[position[1]]
            if op.w_scaling is not None:
                value = value * w_scales[i // 2]
            if op.bias_dtype is not None:
                value = value + biases[i // 2]
            if row + position[0] < n and token + position[1] < m:
                at = T.meta_var((token + position[1], row + position[0]))
                operands["out"][offset(at[0], n, at[1])] = epilogue(at[0], at[1], value)

    def send_sums(sums: ir.Var, inbox: ir.Var, rank: ir.Expr, thread: ir.Expr) -> None:
        for group in range(tokens // 8):
            address = ptx.cluster_address(inbox.ptr_to([group // split, rank, thread, 0]), group % split)
            emit("st.shared::cluster.v4.f32", address, *wgmma.registers(sums)[group * 4 : group * 4 + 4])

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        x_map = T.meta_var(tma.tensor_map(operands["x"], m, op.k, tokens) if x_by_tma else None)
        w_map = T.meta_var(tma.tensor_map(operands["w"], n, op.k, rows))

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": config.blocks_per_sm})
        block = T.cta_id([token_tiles * (ceil_div(n, rows) * split)])
        rank = T.meta_var(T.cta_id_in_cluster([split]) if split > 1 else 0)
        thread = T.thread_id([consumers + (WARP if x_by_tma else WARPGROUP)])
        warp = T.meta_var(ptx.warp_uniform(thread // WARP))
        row: T.int32 = T.truncdiv(block // split, token_tiles) * rows
        token: T.int32 = T.truncmod(block // split, token_tiles) * tokens
        first_k = T.meta_var(k_tiles * rank // split)
        my_k_tiles = T.meta_var(k_tiles * (rank + 1) // split - first_k)

        pool = T.meta_var(SMEMPool())
        w_tiles = pool.alloc((stages, rows, SWIZZLE_BYTES), "uint8", align=1024)
        x_tiles = pool.alloc((stages, panels, tokens, SWIZZLE_BYTES), "uint8", align=1024)
        if split > 1:
            inbox = pool.alloc((config.inbox_groups, split, consumers, 4), "float32", align=16)
        x_scales = pool.alloc((tokens,), "float32", align=16)
        ring = tma.Ring(pool, stages)
        pool.commit()

        if thread == consumers:
            if x_by_tma:
                tma.prefetch_map(x_map)
            # The kernel before may be writing the weights, so they can go no nearer than L2.
            for k_tile in range(T.min(_PREFETCHED_TILES // config.blocks_per_sm, my_k_tiles)):
                tma.prefetch_to_l2(w_map, row, (first_k + k_tile) * TILE_K)
            ring.initialize(fills=1 if x_by_tma else 1 + WARPGROUP, releases=consumers // WARP)
        if split > 1:
            ptx.cluster_sync()
        else:
            T.cuda.cta_sync()
        emit("griddepcontrol.launch_dependents")
        emit("griddepcontrol.wait")

        sums = T.alloc_local((tokens // 2,), "float32")
        w_scales = T.alloc_local((2,), "float32")
        biases = T.alloc_local((2,), "float32")
        if warp >= consumers // WARP:
            if thread == consumers or not x_by_tma:
                for k_tile in T.serial(my_k_tiles, unroll=False):
                    column: T.int32 = (first_k + k_tile) * TILE_K
                    ring.wait_until_empty()
                    if thread == consumers:
                        ring.expect(tma_bytes)
                        tma.load(w_tiles.ptr_to([ring.stage, 0, 0]), w_map, row, column, ring.barrier)
                    if x_by_tma:
                        for panel in T.unroll(panels):
                            x_tile = T.meta_var(x_tiles.ptr_to([ring.stage, panel, 0, 0]))
                            tma.load(x_tile, x_map, token, column + panel * 64, ring.barrier)
                    else:
                        loaded = T.alloc_local((batch, 4), "float32")
                        inner = T.meta_var(thread % WARP * 4)
                        for step in range(tokens // (4 * batch)):
                            first = T.meta_var((step * 4 + thread % WARPGROUP // WARP) * batch)
                            for i in T.unroll(batch):
                                for j in T.unroll(4):
                                    loaded[i, j] = T.float32(0)
                                if token + first + i < m and column + inner < op.k:
                                    at = T.meta_var(offset(token + first + i, op.k, column + inner))
                                    four = T.meta_var([loaded[i, j] for j in range(4)])
                                    emit("ld.global.v4.f32", *four, operands["x"].ptr_to([at]))
                            for i in T.unroll(batch):
                                four = T.meta_var([loaded[i, j] for j in range(4)])
                                _split_into_terms(x_tiles, ring.stage, first + i, inner, four)
                        emit("fence.proxy.async.shared::cta")
                        ring.mark_filled()
                    ring.advance()
        else:
            for i in T.unroll(2):
                mine = T.meta_var(T.min(row + accumulator_position(thread, 2 * i)[0], n - 1))
                if op.w_scaling is not None:
                    w_scales[i] = ptx.load_float(operands["w_scale"], scale_index(op.w_scaling, mine))
                if op.bias_dtype is not None:
                    biases[i] = ptx.load_float(operands["bias"], mine)
            x_scale: T.float32
            if op.x_scaling is not None:
                mine = T.meta_var(T.min(token + thread % tokens, m - 1))
                x_scale = ptx.load_float(operands["x_scale"], scale_index(op.x_scaling, mine))

            partial = T.meta_var(T.alloc_local((tokens // 2,), "float32") if _promotes(op) else sums)
            for i in T.unroll(tokens // 2):
                sums[i] = T.float32(0)
            for _ in T.serial(my_k_tiles, unroll=False):
                ring.wait_until_full()
                if op.is_weight_only:
                    _multiply_widened(op, wgmma.registers(partial), w_tiles, x_tiles, ring.stage, thread)
                else:
                    wgmma.multiply_tiles(
                        name,
                        wgmma.registers(partial),
                        (w_tiles.ptr_to([0, 0, 0]), (ring.stage * rows + warp // 4 * wgmma.ROWS) * TILE_K),
                        (x_tiles.ptr_to([0, 0, 0, 0]), ring.stage * tokens * TILE_K),
                        keep_sums=False,
                    )
                wgmma.wait(wgmma.registers(partial))
                if thread % WARP == 0:
                    ring.release(ring.stage)
                if _promotes(op):
                    for i in T.unroll(tokens // 2):
                        sums[i] = sums[i] + partial[i]
                ring.advance()
            if op.x_scaling is not None:
                if thread < tokens:
                    x_scales[thread] = x_scale
            if split > 1:
                send_sums(sums, inbox, rank, thread)

        T.cuda.warp_sync()
        if split > 1:
            ptx.cluster_sync()
        else:
            T.cuda.cta_sync()
        factors = T.meta_var((x_scales, w_scales, biases))
        if thread < consumers:
            for group in T.unroll(config.inbox_groups):
                if split == 1:
                    finish(lambda i: sums[group * 4 + i], group, thread, row, token, factors)
                elif group * split + rank < tokens // 8:
                    total = T.meta_var(lambda i: sum(inbox[group, r, thread, i] for r in range(split)))
                    finish(total, group * split + rank, thread, row, token, factors)

    return kernel
