"""The epilogue of a kernel whose accumulators hold the tile transposed, and each only a part of K.

A block's teams of consumers, and a cluster's blocks, add up through shared memory in a fixed order.
"""

import itertools
import math
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.layouts import accumulator_position
from ...intrinsics.ptx import assign, bind, emit, register, when
from ..core.epilogue import Epilogue
from .accumulator import Accumulator
from .epilogue import Output
from .scheduler import WorkTile

_QUAD = 4  # neighbouring outputs that a thread finishes
_PASSES_IN_FLIGHT = 4


class SplitKEpilogue:
    """`consumers` counts the threads of all `teams`, and `split` the blocks of a cluster."""

    def __init__(self, output: Output, tile: tuple[int, int], consumers: int, teams: int, split: int) -> None:
        self._output, self._tile = output, tile
        self._consumers, self._teams, self._split = consumers, teams, split

    @staticmethod
    def shared_bytes(epilogue: Epilogue, tile: tuple[int, int]) -> int:
        """Besides the partial sums."""
        return 4 * tile[0] * len(epilogue.of_kind("row"))

    def allocate_partial_sums(self, pool: SMEMPool) -> None:
        """They may take the place of the operands' tiles. The padding avoids bank conflicts."""
        self._sums = pool.alloc((self._teams, self._tile[0], self._tile[1] + _QUAD), "float32", align=1024)

    def allocate_vectors(self, pool: SMEMPool) -> None:
        vectors = self._output.epilogue.of_kind("row")
        self._row_vectors = {each: pool.alloc((self._tile[0],), "float32", align=16) for each in vectors}

    def load_vectors(self, tile: WorkTile, thread: ir.Expr) -> None:
        """The consumers call this before the main loop, which hides the wait."""
        output, self._work, self._thread = self._output, tile, thread
        self._left, columns = thread % (self._tile[1] // _QUAD) * _QUAD, output.epilogue.of_kind("column")
        self._by_column = [
            {each: output.load_vector(each, tile.batch, tile.column + self._left + nth) for each in columns}
            for nth in range(_QUAD)
        ]
        row = tile.row + thread % self._tile[0]
        self._by_row = {each: output.load_vector(each, tile.batch, row) for each in self._row_vectors}

    def store(self, accumulator: Accumulator, team: Any, rank: Any) -> None:
        """`rank` is the block's in its cluster."""
        for each, value in self._by_row.items():  # before the block's barrier: racecheck misses the cluster's
            with when(self._thread < self._tile[0]):
                assign(self._row_vectors[each][self._thread], value)
        ptx.sync_threads(self._consumers)
        for index, value in enumerate(accumulator.values):
            column, row = accumulator_position(accumulator.thread, index)
            assign(self._sums[team, row, column], value)

        # The blocks of a cluster take the rows in turn. Warps that have exited count as arrived.
        across = self._tile[1] // _QUAD
        at_once = self._consumers // across
        first = rank * at_once + self._thread // across
        rows = [first + start for start in range(0, self._tile[0], self._split * at_once)]
        if self._split > 1:
            ptx.sync(cluster=True)
        else:
            ptx.sync_threads(self._consumers)
        quads = [(row, self._reduce(T.min(row, self._tile[0] - 1))) for row in rows]
        if self._split > 1:
            emit("barrier.cluster.arrive.release")
        for start in range(0, len(quads), _PASSES_IN_FLIGHT):
            finished = [
                each for quad in quads[start : start + _PASSES_IN_FLIGHT] for each in self._finish(*quad)
            ]
            for inside, at, values in finished:
                with when(inside):
                    floats.store(self._output.tensors["out"], at, values)
        if self._split > 1:  # no block may leave while another is reading its sums
            emit("barrier.cluster.wait.acquire")

    def _reduce(self, row: ir.Expr) -> list[ir.Expr]:
        shares = []
        for rank, team in itertools.product(range(self._split), range(self._teams)):
            pointer, four = (
                self._sums.ptr_to([team, row, self._left]),
                [register("float32") for _ in range(_QUAD)],
            )
            if self._split > 1:
                emit("ld.shared::cluster.v4.f32", *four, ptx.cluster_address(pointer, rank))
            else:
                emit("ld.shared.v4.f32", *four, pointer)
            shares.append(four)
        return [bind(sum(each[1:], start=each[0])) for each in zip(*shares, strict=True)]

    def _finish(self, tile_row: ir.Expr, sums: list[ir.Expr]) -> list[tuple[ir.Expr, ir.Expr, list[ir.Expr]]]:
        """For each store of a quad: whether it lies inside the output, where it goes, and its values."""
        output, tile, stores = self._output, self._work, []
        lanes = math.gcd(_QUAD, output.n) if output.epilogue.stores_floats else 1
        by_row = {each: held[T.min(tile_row, self._tile[0] - 1)] for each, held in self._row_vectors.items()}
        for nth in range(0, _QUAD, lanes):
            row, column = tile.row + tile_row, tile.column + self._left + nth
            vectors = [by_row | each for each in self._by_column[nth : nth + lanes]]
            values = output.finish(
                tile.batch, row, T.min(column, output.n - lanes), sums[nth : nth + lanes], vectors
            )
            if lanes > 1:
                values = [bind(value.astype("float32")) for value in values]
            inside = tirx.all(tile_row < self._tile[0], row < output.m, column < output.n)
            stores.append((inside, output.index(tile.batch, row, column), values))
        return stores
