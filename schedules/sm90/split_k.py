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
from ..core.scheduler import WorkTile
from .accumulator import Accumulator
from .epilogue import Loaded, Output, Sums

_QUAD = 4  # neighbouring outputs that a thread finishes
_PASSES_IN_FLIGHT = 4


class SplitKEpilogue:
    """`consumers` counts the threads of all `teams`, and `split` the blocks of a cluster."""

    def __init__(self, output: Output, tile: tuple[int, int], consumers: int, teams: int, split: int) -> None:
        self._output, self._tile = output, tile
        self._consumers, self._teams, self._split = consumers, teams, split
        self._starts = [0, tile[1]] if output.is_gated else [0]  # where an element's sums lie in a row

    @staticmethod
    def shared_bytes(epilogue: Epilogue, tile: tuple[int, int]) -> int:
        """The shared memory that it takes besides the partial sums."""
        return 4 * tile[0] * len(epilogue.of_kind("row"))

    def allocate_partial_sums(self, pool: SMEMPool) -> None:
        """They may take the place of the operands' tiles. The padding avoids bank conflicts."""
        columns = self._tile[1] * len(self._starts) + _QUAD
        self._sums = pool.alloc((self._teams, self._tile[0], columns), "float32", align=1024)

    def allocate_vectors(self, pool: SMEMPool) -> None:
        vectors = self._output.epilogue.of_kind("row")
        self._row_vectors = {each: pool.alloc((self._tile[0],), "float32", align=16) for each in vectors}

    def load_vectors(self, tile: WorkTile, thread: ir.Expr, rank: Any, known: Loaded) -> None:
        """The consumers call this before the main loop, which hides the wait.

        `rank` is in the cluster. `known` has the row vectors whose one value is at hand already.
        """
        output, self._work, self._thread = self._output, tile, thread
        self._left, columns = thread % (self._tile[1] // _QUAD) * _QUAD, output.epilogue.of_kind("column")
        self._by_column: list[Loaded] = [
            {each: output.load_vector(each, tile.batch, tile.column + self._left + nth) for each in columns}
            for nth in range(_QUAD)
        ]
        row = tile.row + thread % self._tile[0]
        self._by_row = {
            each: known[each] if each in known else output.load_vector(each, tile.batch, row)
            for each in self._row_vectors
        }
        # The blocks of a cluster take the rows in turn.
        across = self._tile[1] // _QUAD
        at_once = self._consumers // across
        first = rank * at_once + thread // across
        self._rows = [first + start for start in range(0, self._tile[0], self._split * at_once)]
        if len(self._rows) == 1:  # a residual then takes few registers, and is fetched now too
            for run in self._runs():
                column = T.min(tile.column + self._left + run.start, output.n - (run.stop - run.start))
                self._by_column[run] = output.with_auxiliary(
                    tile.batch, tile.row + first, column, self._by_column[run]
                )

    def _runs(self) -> list[slice]:
        """The parts of a quad that are each one load or store."""
        lanes = math.gcd(_QUAD, self._output.n) if self._output.epilogue.stores_floats else 1
        return [slice(start, start + lanes) for start in range(0, _QUAD, lanes)]

    def store(self, accumulator: Accumulator, team: Any) -> None:
        for each, value in self._by_row.items():  # before the block's barrier: racecheck misses the cluster's
            with when(self._thread < self._tile[0]):
                assign(self._row_vectors[each][self._thread], value)
        ptx.sync_threads(self._consumers)
        for index, value in enumerate(accumulator.values):
            column, row = accumulator_position(accumulator.thread, index)
            assign(self._sums[team, row, column], value)

        if self._split > 1:  # warps that have exited count as arrived
            ptx.sync(cluster=True)
        else:
            ptx.sync_threads(self._consumers)
        quads = [(row, self._quad(T.min(row, self._tile[0] - 1))) for row in self._rows]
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

    def _quad(self, row: ir.Expr) -> list[Sums]:
        return list(zip(*(self._reduce(row, self._left + start) for start in self._starts), strict=True))

    def _reduce(self, row: ir.Expr, left: ir.Expr) -> list[ir.Expr]:
        shares = []
        for rank, team in itertools.product(range(self._split), range(self._teams)):
            pointer, four = (
                self._sums.ptr_to([team, row, left]),
                [register("float32") for _ in range(_QUAD)],
            )
            if self._split > 1:
                emit("ld.shared::cluster.v4.f32", *four, ptx.cluster_address(pointer, rank))
            else:
                emit("ld.shared.v4.f32", *four, pointer)
            shares.append(four)
        return [bind(sum(each[1:], start=each[0])) for each in zip(*shares, strict=True)]

    def _finish(self, tile_row: ir.Expr, sums: list[Sums]) -> list[tuple[ir.Expr, ir.Expr, list[ir.Expr]]]:
        """For each store of a quad: whether it lies inside the output, where it goes, and its values."""
        output, tile, stores = self._output, self._work, []
        by_row = {each: held[T.min(tile_row, self._tile[0] - 1)] for each, held in self._row_vectors.items()}
        for run in self._runs():
            row, column, lanes = tile.row + tile_row, tile.column + self._left + run.start, len(sums[run])
            vectors = [{**by_row, **each} for each in self._by_column[run]]
            values = output.finish(tile.batch, row, T.min(column, output.n - lanes), sums[run], vectors)
            if lanes > 1:
                values = [bind(value.astype("float32")) for value in values]
            inside = tirx.all(tile_row < self._tile[0], tile.owns(row, output.m), column < output.n)
            stores.append((inside, output.index(tile.batch, row, column), values))
        return stores
