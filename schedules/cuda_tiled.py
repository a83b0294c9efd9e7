"""A linear layer for any GPU, shape, format and scaling, in float32 on the CUDA cores. It is not fast."""

from tvm import tirx
from tvm.script import tirx as T

from ..ops import Linear
from .kernel import Operands, Variant, ceil_div, offset, scaled

_SIDE = 16  # threads along each side of a block
_EACH = 4  # outputs along each side of a thread
_TILE = _SIDE * _EACH


def variant(op: Linear, declined: str) -> Variant:
    return Variant(f"cuda_tiled {_TILE}x{_TILE}", "fma.f32", lambda ops: _kernel(op, ops), declined=declined)


def _kernel(op: Linear, operands: Operands) -> tirx.PrimFunc:
    m, n, k = operands.m, op.n, op.k
    tiles_n = max(1, ceil_div(n, _TILE))

    @T.prim_func(check_well_formed=False)
    def kernel() -> None:
        T.device_entry()
        block = T.cta_id([ceil_div(m, _TILE) * tiles_n])
        thread = T.thread_id([_SIDE * _SIDE])
        top, left = T.meta_var((block // tiles_n * _TILE, block % tiles_n * _TILE))
        down, across = T.meta_var((thread // _SIDE, thread % _SIDE))
        x_tile = T.alloc_shared((_TILE, _SIDE + 1), "float32")
        w_tile = T.alloc_shared((_TILE, _SIDE + 1), "float32")
        sums = T.alloc_local((_EACH, _EACH), "float32")
        for i in T.unroll(_EACH):
            for j in T.unroll(_EACH):
                sums[i, j] = T.float32(0)

        for step in range(ceil_div(k, _SIDE)):
            depth = T.meta_var(step * _SIDE + across)
            for i in T.unroll(_EACH):
                inner = T.meta_var(i * _SIDE + down)
                x_tile[inner, across] = T.float32(0)
                w_tile[inner, across] = T.float32(0)
                if top + inner < m and depth < k:
                    x_tile[inner, across] = operands.load("x", top + inner, depth)
                if left + inner < n and depth < k:
                    w_tile[inner, across] = operands.load("w", left + inner, depth)
            T.cuda.cta_sync()
            for d in T.unroll(_SIDE):
                for i in T.unroll(_EACH):
                    for j in T.unroll(_EACH):
                        sums[i, j] = sums[i, j] + x_tile[i * _SIDE + down, d] * w_tile[j * _SIDE + across, d]
            T.cuda.cta_sync()

        for i in T.unroll(_EACH):
            for j in T.unroll(_EACH):
                row, column = T.meta_var((top + i * _SIDE + down, left + j * _SIDE + across))
                if row < m and column < n:
                    operands["out"][offset(row, n, column)] = scaled(op, operands, sums[i, j], row, column)

    return kernel
