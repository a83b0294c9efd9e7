"""Scales that change along K. A warp of their own brings them to shared memory, well ahead of their use."""

import math
from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics import tma
from ...intrinsics.ptx import WARP, assign, bind, emit, register, when
from ...intrinsics.wgmma import TILE_K
from ...ops.linear import Linear
from ..core.tensors import Tensors, offset
from ..core.variant import ceil_div

_RUN = 8  # K tiles whose scales are copied together, since they are neighbours in memory
_ROWS_AT_ONCE = WARP // _RUN
_STAGES = 2


def changes_along_k(op: Linear, name: str) -> bool:
    return name in op.encodings and op.encodings[name].block[1] is not None


def rows_per_scale(op: Linear, name: str, rows: int) -> int:
    """The neighbours that are sure to share a scale, in a tile of this many rows."""
    shared = math.gcd(op.encodings[name].block[0] or rows, rows)
    return shared if shared % 8 == 0 else 1


def scale_counts(op: Linear, rows: dict[str, int]) -> dict[str, int]:
    """For each operand that has such scales, how many a K tile has. `rows` are those of the tiles."""
    return {
        name: count // rows_per_scale(op, name, count)
        for name, count in rows.items()
        if changes_along_k(op, name)
    }


def scale_bytes(op: Linear, rows: dict[str, int]) -> int:
    return sum(4 * _STAGES * _RUN * (count + _ROWS_AT_ONCE) for count in scale_counts(op, rows).values())


class BlockScales:
    """They are copied with cp.async, which unlike TMA needs no alignment."""

    def __init__(self, op: Linear, tensors: Tensors, rows: dict[str, int], pool: SMEMPool) -> None:
        self._op, self._tensors, self._counts = op, tensors, scale_counts(op, rows)
        self.sharing = {name: rows[name] // count for name, count in self._counts.items()}
        self._buffers = {  # the padding avoids bank conflicts
            name: pool.alloc((_STAGES * _RUN, count + _ROWS_AT_ONCE), "float32", align=8)
            for name, count in self._counts.items()
        }
        if self.sharing:
            self._ring, self._holds_a_run = tma.Ring(pool, _STAGES), register("int32", T.int32(0))

    def initialize(self, readers: int) -> None:
        if self.sharing:
            self._ring.initialize(fills=WARP, releases=readers)

    def copy(self, first_rows: dict[str, ir.Expr], first_k_tile: Any, k_tiles: Any, lane: ir.Expr) -> None:
        """All those of one tile of the output. Past an edge it repeats the last ones."""
        with T.serial(ceil_div(k_tiles, _RUN), unroll=False) as run:
            self._ring.wait_until_empty()
            k_tile = first_k_tile + T.min(run * _RUN + lane % _RUN, k_tiles - 1)
            for name, first_row in first_rows.items():
                if name in self.sharing:
                    self._copy_run(name, first_row, k_tile * TILE_K, lane)
            emit("cp.async.mbarrier.arrive.noinc.shared.b64", self._ring.barrier)
            self._ring.advance()
        emit("cp.async.wait_all")

    def _copy_run(self, name: str, first_row: ir.Expr, column: ir.Expr, lane: ir.Expr) -> None:
        op, encoding, sharing = self._op, self._op.encodings[name], self.sharing[name]
        left = bind((self._tensors.m if name == "x" else op.n) - 1 - first_row)
        across, steps = bind(encoding.block_of(0, column)[1]), ceil_div(self._counts[name], _ROWS_AT_ONCE)
        slot, in_flight = bind(self._ring.stage * _RUN + lane % _RUN), math.gcd(steps, 8)
        with T.serial(steps // in_flight, unroll=False) as batch, T.unroll(in_flight) as step:
            entry = (batch * in_flight + step) * _ROWS_AT_ONCE + lane // _RUN
            down = encoding.block_of(first_row + T.min(entry * sharing, left), 0)[0]
            source = self._tensors[f"{name}_scale"].ptr_to([offset(down, encoding.grid(1, op.k)[1], across)])
            emit("cp.async.ca.shared.global", self._buffers[name].ptr_to([slot, entry]), source, 4)

    def wait_for(self, k_tile: ir.Expr, stride: int) -> None:
        """Each reader calls this for every `stride`-th K tile."""
        if self.sharing:
            with when(k_tile % _RUN < stride):
                with when(self._holds_a_run > 0):
                    self._ring.release(self._ring.stage)
                    self._ring.advance()
                assign(self._holds_a_run, T.int32(1))
                self._ring.wait_until_full()

    def at(self, name: str, k_tile: ir.Expr, row: Any) -> ir.Expr:
        return self._buffers[name][self._ring.stage * _RUN + k_tile % _RUN, row // self.sharing[name]]
