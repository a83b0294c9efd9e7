"""The epilogue of a persistent kernel whose accumulators hold the tile transposed.

Neighbouring lanes trade values until each has two neighbours in the output. A warp's stores then fill whole
sectors, with no trip through shared memory. In a gated GEMM, a thread's two rows give one element.
"""

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.layouts import accumulator_position
from ...intrinsics.ptx import WARP, bind
from ..core.scheduler import WorkTile
from .epilogue import Output, Sums

_ROWS_IN_FLIGHT = 16


class TransposedEpilogue:
    """For one consumer thread. `tile` has the rows of A and of B."""

    def __init__(self, output: Output, tile: tuple[int, int], thread: ir.Expr) -> None:
        self._output, self._height, self._thread = output, tile[0], thread
        self._is_odd, self._lanes = thread // 4 % 2 > 0, 1 if output.is_gated else 2
        self.rows = [accumulator_position(thread, index)[0] for index in (0, 2)]  # the thread's two rows of B
        self._left = T.Select(self._is_odd, self.rows[1] - 1, self.rows[0])
        if output.is_gated:
            self._left = thread // WARP * 8 + thread % WARP // 4
            self.rows = [self._left, self._left + tile[1] // 2]

    def load_vectors(self, tile: WorkTile) -> None:
        """Call this before the main loop, which hides the wait. A warp's lanes share out the row vectors."""
        output, of_kind = self._output, self._output.epilogue.of_kind
        self._by_column = [
            {x: output.load_vector(x, tile.batch, tile.column + self._left + nth) for x in of_kind("column")}
            for nth in range(self._lanes)
        ]
        rows = [tile.row + first + self._thread % WARP for first in range(0, self._height, WARP)]
        self._by_row = {
            x: [bind(output.load_vector(x, tile.batch, row)) for row in rows] for x in of_kind("row")
        }

    def _neighbours(self, upper: ir.Expr, lower: ir.Expr) -> list[Sums]:
        if self._output.is_gated:
            return [(upper, lower)]
        given = T.reinterpret("uint32", T.Select(self._is_odd, upper, lower))
        taken = T.reinterpret("float32", ptx.exchange(given, 4))
        return [(T.Select(self._is_odd, *pair),) for pair in ((taken, upper), (lower, taken))]

    def store(self, sums: list[ir.Expr], tile: WorkTile) -> None:
        output, column = self._output, bind(tile.column + self._left)
        own = accumulator_position(self._thread, 0)[1]
        top, inside = bind(tile.row + own), bind(T.min(column, output.n - self._lanes))
        start, firsts = (
            bind(output.index(tile.batch, top, column)),
            [x for x in range(len(sums)) if x % 4 < 2],
        )
        for nth in range(0, len(firsts), _ROWS_IN_FLIGHT):
            finished = []
            for index in firsts[nth : nth + _ROWS_IN_FLIGHT]:
                down, totals = (
                    accumulator_position(0, index)[1],
                    self._neighbours(sums[index], sums[index + 2]),
                )
                by_row = {
                    x: ptx.from_lane(held[down // WARP], down % WARP + own)
                    for x, held in self._by_row.items()
                }
                values = output.finish(
                    tile.batch, top + down, inside, totals, [by_row | x for x in self._by_column]
                )
                finished.append((down, [bind(value.astype("float32")) for value in values]))
            for down, values in finished:
                is_inside = tirx.all(tile.owns(top + down, output.m), column < output.n)
                floats.store_if(is_inside, output.tensors["out"], start + down * output.n, values)
