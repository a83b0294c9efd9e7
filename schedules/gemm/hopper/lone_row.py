"""A's only row, which each block quantizes for itself while its first weights are on their way.

That saves a kernel and its launch when a single token is decoded.
"""

import functools
from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import floats, ptx, wgmma
from ....intrinsics.mma import store_words
from ....intrinsics.ptx import WARP, assign, bind, emit, register, when
from ....intrinsics.wgmma import TILE_K
from ...core.epilogue import Load
from ...core.tensors import Tensors, ceil_div
from ...sm90.accumulator import Steps
from ..problem import Gemm

_LANES, _MOST_LOADS_IN_FLIGHT = 8, 4
# wgmma reads a whole tile of rows. The others overlap this one, and their sums are never used.
_OVERLAP_BYTES, _MOST_WARPS = 256, 32


def shared_bytes(k_tiles: int) -> int:
    return k_tiles * TILE_K + _OVERLAP_BYTES + 4 * _MOST_WARPS


class LoneRow:
    """It holds the codes of up to `k_tiles` K tiles, in plain order. `threads` consumers share the work."""

    def __init__(self, gemm: Gemm, tensors: Tensors, pool: SMEMPool, k_tiles: int, threads: int) -> None:
        assert gemm.unquantized_a
        self._gemm, self._source, self._tensors = gemm, gemm.unquantized_a, tensors
        self._threads, self._vectors = threads, (k_tiles * TILE_K + _OVERLAP_BYTES) // _LANES
        self._codes = pool.alloc((self._vectors * _LANES,), "uint8", align=16)
        self._of_warps = pool.alloc((_MOST_WARPS,), "float32", align=16)

    def _load(self, k: ir.Expr) -> list[ir.Expr]:
        """Past the end of the row it repeats the last vector."""
        return floats.load(self._tensors[self._source.name], T.min(k, self._gemm.k - _LANES), _LANES)

    def _turns(self, vectors: int) -> tuple[int, int]:
        """The turns of a loop over so many vectors, and the loads that a thread makes in each."""
        turns = ceil_div(vectors, self._threads * _MOST_LOADS_IN_FLIGHT)
        return turns, ceil_div(vectors, self._threads * turns)

    def _largest(self, thread: ir.Expr) -> ir.Expr:
        (turns, loads), largest = self._turns(self._gemm.k // _LANES), register("float32", T.float32(0))
        with T.serial(turns, unroll=False) as turn:
            starts = (((turn * loads + nth) * self._threads + thread) * _LANES for nth in range(loads))
            values = [T.abs(value) for k in starts for value in self._load(k)]
            assign(largest, functools.reduce(floats.maximum, values, largest))
        largest, warps = floats.largest_in_warp(largest), self._threads // WARP
        with when(thread % WARP == 0):
            assign(self._of_warps[thread // WARP], largest)
        ptx.sync_threads(self._threads)
        return floats.largest_in_warp(self._of_warps[thread % warps])

    def quantize(self, thread: ir.Expr, first_k_tile: Any) -> dict[Load, ir.Expr]:
        """Gives the row's scale, as the epilogue's load of it."""
        find_scale, scale_load = self._source.find_scale, self._source.scale_load
        if find_scale:
            scale = bind(find_scale(T.reinterpret("uint32", self._largest(thread))))
        else:
            (scale,) = floats.load(self._tensors[scale_load.name], 0)
        turns, loads = self._turns(self._vectors)
        with T.serial(turns, unroll=False) as turn:
            places = [bind(((turn * loads + nth) * self._threads + thread) * _LANES) for nth in range(loads)]
            values = [value for at in places for value in self._load(first_k_tile * TILE_K + at)]
            quotients = floats.divide_all(values, scale, clamps=not find_scale)
            for nth, at in enumerate(places):
                words = floats.pack_fp8(quotients[nth * _LANES :][:_LANES], self._gemm.a.dtype)
                is_inside = first_k_tile * TILE_K + at < self._gemm.k
                with when(at < self._vectors * _LANES):
                    kept = [bind(T.Select(is_inside, word, T.uint32(0))) for word in words]
                    store_words("shared", self._codes.ptr_to([at]), kept)
        emit("fence.proxy.async.shared::cta")
        ptx.sync_threads(self._threads)
        self._start = wgmma.position(self._codes.ptr_to([0]))
        return {scale_load: scale}

    def steps(self, weights_start: ir.Expr, weights_offset: Any, k_tile: ir.Expr) -> Steps:
        return [
            (
                [wgmma.descriptor(weights_start, weights_offset + at)],
                wgmma.Row(wgmma.advanced(self._start, k_tile * TILE_K + at)),
            )
            for at in range(0, TILE_K, wgmma.STEP_BYTES)
        ]
