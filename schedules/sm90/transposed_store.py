"""The epilogue of a persistent kernel whose accumulators hold the tile transposed.

A thread's two rows of sums are neighbours in the output, so a warp's stores fill whole sectors with no trip
through shared memory. In a gated GEMM they are an element's two sums instead.
"""

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats
from ...intrinsics.layouts import accumulator_position
from ...intrinsics.ptx import WARP, bind
from ..core.scheduler import WorkTile
from .epilogue import Output

_ROWS_IN_FLIGHT = 16


class TransposedEpilogue:
    """For one consumer thread, in a tile of sums that has so many `rows`."""

    def __init__(self, output: Output, rows: int, thread: ir.Expr) -> None:
        self._output, self._thread, self._lanes = output, thread, 1 if output.is_gated else 2
        line = thread // WARP * 8 + thread % WARP // 4
        self._left = bind(line * self._lanes)
        # Half the lanes take their rows in the other order, so that their loads meet in no bank.
        self._swaps = bind(line // 4 % 2)
        swapped = [self._left + self._swaps, self._left + 1 - self._swaps]
        self.rows = [self._left, self._left + rows // 2] if output.is_gated else swapped

    def load_vectors(self, tile: WorkTile) -> None:
        """Before the main loop, which hides the wait."""
        output, vectors = self._output, self._output.epilogue.of_kind("column")
        self._by_column = [
            {each: output.load_vector(each, tile.batch, tile.column + self._left + nth) for each in vectors}
            for nth in range(self._lanes)
        ]

    def store(self, sums: list[ir.Expr], tile: WorkTile) -> None:
        output, column = self._output, bind(tile.column + self._left)
        top = bind(tile.row + accumulator_position(self._thread, 0)[1])
        start, inside = (
            bind(output.index(tile.batch, top, column)),
            bind(T.min(column, output.n - self._lanes)),
        )
        firsts = [index for index in range(len(sums)) if index % 4 < 2]
        for nth in range(0, len(firsts), _ROWS_IN_FLIGHT):
            finished = []
            for index in firsts[nth : nth + _ROWS_IN_FLIGHT]:
                down, both = accumulator_position(0, index)[1], (sums[index], sums[index + 2])
                own = (
                    [both]
                    if output.is_gated
                    else [(T.Select(self._swaps > 0, *x),) for x in (both[::-1], both)]
                )
                by_row = {
                    x: output.load_vector(x, tile.batch, top + down) for x in output.epilogue.of_kind("row")
                }
                values = output.finish(
                    tile.batch, top + down, inside, own, [by_row | x for x in self._by_column]
                )
                finished.append((down, [bind(value.astype("float32")) for value in values]))
            for down, values in finished:
                is_inside = tirx.all(tile.owns(top + down, output.m), column < output.n)
                floats.store_if(is_inside, output.tensors["out"], start + down * output.n, values)
