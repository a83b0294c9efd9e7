"""The epilogue of a persistent kernel. Each warp's rows leave by TMA, in subtiles 128 bytes wide.

A producer warp fetches a tile's row and column vectors while the tile is multiplied.
"""

import itertools
from collections.abc import Iterator

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics import floats, ptx, tma
from ...intrinsics.layouts import SWIZZLE_BYTES, accumulator_position, swizzled
from ...intrinsics.mma import CHUNK_BYTES, ldmatrix_source, load_words, store_words
from ...intrinsics.mma import ROWS as WARP_ROWS
from ...intrinsics.ptx import WARP, assign, bind, emit, register, when
from ..core.epilogue import Epilogue, Load
from ..core.scheduler import WorkTile
from ..core.tensors import ceil_div, item_bytes, offset
from .epilogue import Output, Sums
from .pipeline import Pipeline
from .residual import ResidualLoader

_BATCHED_LOADS_IN_FLIGHT = 4
_SUBTILE_WORDS = WARP_ROWS * SWIZZLE_BYTES // 4 // WARP  # in each thread


def _vector_lengths(epilogue: Epilogue, tile: tuple[int, int]) -> dict[Load, int]:
    return {each: tile[each.kind == "column"] for each in epilogue.loads if each.kind != "auxiliary"}


class TmaStoreEpilogue:
    """Made on the host. The last `deferred` subtiles wait in registers, and leave during the next tile.

    Shared memory has room for so many `slots`, each for a subtile of each warp.
    """

    def __init__(self, output: Output, tile: tuple[int, int], deferred: int, slots: int) -> None:
        self._slots = slots
        self._output, self._tile, self._is_batched = output, tile, output.batches is not None
        self._width = SWIZZLE_BYTES // item_bytes(output.epilogue.dtype)
        # Where subtiles do not divide the tile, the last overlaps the one before.
        self._columns = [min(column, tile[1] - self._width) for column in range(0, tile[1], self._width)]
        self.deferred = self._columns[max(0, len(self._columns) - deferred) :]
        self.residual = ResidualLoader.of(output, tile)
        rank = 2 + self._is_batched
        # The fields of a `WorkTile` that the consumers need.
        self._fields = ["row", "column", *["batch"] * self._is_batched, *["first", "end"] * output.is_grouped]
        extents, strides = (
            (output.n, output.m, output.batches),
            (output.index(0, 1, 0), offset(output.m, output.n)),
        )
        self._map = tma.tensor_map(output.tensors["out"], extents[:rank], strides[: rank - 1], WARP_ROWS)

    @staticmethod
    def shared_bytes(epilogue: Epilogue, tile: tuple[int, int], slots: int) -> int:
        return slots * tile[0] * SWIZZLE_BYTES + 4 * sum(_vector_lengths(epilogue, tile).values())

    def allocate(self, pool: SMEMPool, thread: ir.Expr, warp: ir.Expr) -> None:
        self._thread, self._warp, self._lane = thread, warp, thread % WARP
        slots = self._tile[0] // WARP_ROWS * self._slots
        self._staging = pool.alloc((slots, WARP_ROWS, SWIZZLE_BYTES), "uint8", align=1024)
        self._vectors = {
            each: pool.alloc((length,), "float32", align=16)
            for each, length in _vector_lengths(self._output.epilogue, self._tile).items()
        }
        self._position = pool.alloc((len(self._fields),), "int32", align=8)
        self._pipeline = Pipeline(pool, 1)

    def initialize(self, consumers: int) -> None:
        self._pipeline.initialize(producers=WARP, consumers=consumers)

    def prefetch_map(self) -> None:
        tma.prefetch_map(self._map)

    def produce(self, tile: WorkTile) -> None:
        """One warp calls this for each tile."""
        self._pipeline.producer_acquire()
        for vector, buffer in self._vectors.items():
            self._stage_vector(vector, buffer, tile)
        with when(self._lane == 0):  # which saves the consumers the scheduler's divisions
            for nth, field in enumerate(self._fields):
                assign(self._position[nth], getattr(tile, field))
        self._pipeline.producer_commit()
        self._pipeline.advance()
        for each in self._output.epilogue.of_kind("auxiliary"):
            if self.residual and each is self.residual.load:
                self.residual.prefetch(tile)
            else:
                self._prefetch(each, tile)

    def _stage_vector(self, vector: Load, buffer: ir.Var, tile: WorkTile) -> None:
        first, length = tile.row if vector.kind == "row" else tile.column, int(buffer.shape[0])
        # A batch's addresses take more registers, of which a producer has few.
        has_batch = self._is_batched or self._output.is_grouped
        in_flight = min(length // WARP, _BATCHED_LOADS_IN_FLIGHT) if has_batch else length // WARP
        with T.serial(ceil_div(length, in_flight * WARP), unroll=False) as turn, T.unroll(in_flight) as step:
            at = T.min((turn * in_flight + step) * WARP, length - WARP) + self._lane
            assign(buffer[at], self._output.load_vector(vector, tile.batch, first + at))

    def _prefetch(self, load: Load, tile: WorkTile) -> None:
        """The lanes take the tile's cache lines in turn."""
        output, buffer = self._output, self._output.tensors[load.name]
        width = SWIZZLE_BYTES // item_bytes(str(buffer.dtype))
        down, across = (
            self._tile[0] if load.by_row else 1,
            ceil_div(self._tile[1], width) if load.by_column else 1,
        )
        with T.serial(ceil_div(down * across, WARP), unroll=False) as turn:
            line = T.min(turn * WARP + self._lane, down * across - 1)
            row, column = tile.row + line // across, tile.column + line % across * width
            with when(tirx.all(row < output.m, column < output.n)):
                emit("prefetch.global.L2", buffer.ptr_to([load.index(tile.batch, row, column)]))

    def begin(self) -> None:
        """The consumers call this before their first tile, and `end` after their last."""
        self._slot = register("int32", T.int32(0))
        fields = {field: register("int32", T.int32(-1 if field == "row" else 0)) for field in self._fields}
        self._last = WorkTile(0, 0, 0)._replace(**fields)
        self._held = {
            column: [register("uint32", T.uint32(0)) for _ in range(_SUBTILE_WORDS)]
            for column in self.deferred
        }

    def store_deferred(self, k_tile: ir.Expr, k_tiles: int) -> None:
        """The main loop calls this. One subtile of the tile before leaves at every other K tile."""
        with when(tirx.all(k_tile < 2 * len(self._held), self._last.row >= 0)):
            for nth, (column, words) in enumerate(self._held.items()):
                with when(k_tile == min(2 * nth + 1, k_tiles - 1)):
                    self._store(words, column)

    def store(self, sums: list[ir.Expr]) -> None:
        """Finishes the tile whose vectors are next in line."""
        self._pipeline.consumer_wait()
        for nth, field in enumerate(self._fields):
            assign(getattr(self._last, field), self._position[nth])
        count = self._tile[1] // 2  # of a thread's elements
        outputs, packed = self._outputs([tuple(sums[nth::count]) for nth in range(count)]), list[ir.Expr]()
        for before, column in itertools.pairwise([-self._width, *self._columns]):
            values = list(itertools.islice(outputs, (column - before) // 2))
            if divisor := self._output.epilogue.divisor:
                values = floats.divide_all(values, bind(self._vectors[divisor][0]), clamps=True)
            pack = floats.pack_fp8 if self._output.epilogue.stores_codes else floats.pack
            packed += pack(values, self._output.epilogue.dtype)
            if column in self._held:
                for kept, word in zip(self._held[column], packed[-_SUBTILE_WORDS:], strict=True):
                    assign(kept, word)
            else:
                self._store(packed[-_SUBTILE_WORDS:], column)
        self._pipeline.consumer_release(0)
        self._pipeline.advance()

    def end(self) -> None:
        for column, words in self._held.items():
            self._store(words, column)
        with when(self._lane == 0):
            emit("cp.async.bulk.wait_group", 0)

    def _outputs(self, sums: list[Sums]) -> Iterator[ir.Expr]:
        """The outputs in the order of the sums. Each is computed only when it is asked for."""
        epilogue, tile, thread = self._output.epilogue, self._last, self._thread
        by_row = [
            {
                each: bind(self._vectors[each][accumulator_position(thread, index)[0]])
                for each in epilogue.of_kind("row")
            }
            for index in (0, 2)
        ]
        residual = {self.residual.load: self.residual.values(self._warp, self._lane)} if self.residual else {}
        for first in range(0, len(sums), 4):
            column = accumulator_position(thread, first)[1]
            by_column: list[dict[Load, ir.Expr]] = [{}, {}]
            for vector in epilogue.of_kind("column"):
                pair = register("float32"), register("float32")
                emit("ld.shared.v2.f32", *pair, self._vectors[vector].ptr_to([column]))
                by_column[0][vector], by_column[1][vector] = pair
            for half, index in enumerate((first, first + 2)):
                row = tile.row + accumulator_position(thread, index)[0]
                vectors = [
                    by_row[half] | each | {load: next(own) for load, own in residual.items()}
                    for each in by_column
                ]
                values = self._output.finish(
                    tile.batch, row, self._before_the_edge(first), sums[index : index + 2], vectors
                )
                yield from (value.astype("float32") for value in values)

    def _before_the_edge(self, index: int) -> ir.Expr:
        """The column of a pair of sums, or some column within N if its own is past N.

        Most are a constant away from one of two bases, so that their addresses need no registers.
        """
        n, tile_n, left = self._output.n, self._tile[1], self._last.column
        start, column = (accumulator_position(thread, index)[1] for thread in (0, self._thread))
        last_width = n % tile_n or tile_n
        if start + 8 <= last_width:
            return left + column
        if start >= last_width and n > tile_n:
            return T.min(left, n - tile_n) + column
        return T.min(left + column, n - 2)

    def _store(self, words: list[ir.Expr], first_column: int) -> None:
        """Sends a warp's subtile by way of shared memory. TMA drops what lies past an edge."""
        slot, lane, tile = bind(self._warp * self._slots + self._slot), self._lane, self._last
        assign(self._slot, (self._slot + 1) % self._slots)
        with when(lane == 0):
            emit("cp.async.bulk.wait_group.read", self._slots - 1)
        T.evaluate(T.cuda.warp_sync())
        if self._output.epilogue.dtype == "float32":
            for index in range(0, len(words), 2):
                row, column = accumulator_position(lane, index)
                pointer = self._staging.ptr_to([slot, row, swizzled(row, column * 4)])
                store_words("shared", pointer, words[index : index + 2])
        elif self._output.epilogue.stores_codes:  # each half of a word has two codes of one row
            for half in range(2 * len(words)):
                row, column = accumulator_position(lane, 2 * half)
                pointer = self._staging.ptr_to([slot, row, swizzled(row, column)])
                emit("st.shared.u16", pointer, T.Cast("uint16", words[half // 2] >> half % 2 * 16))
        else:
            for index in range(0, len(words), 4):
                row, byte = ldmatrix_source(lane, is_b=False)
                pointer = self._staging.ptr_to([slot, row, swizzled(row, index * 8 + byte)])
                emit("stmatrix.sync.aligned.m8n8.x4.shared.b16", pointer, *words[index : index + 4])
        emit("fence.proxy.async.shared::cta")
        T.evaluate(T.cuda.warp_sync())
        column, row = tile.column + first_column, tile.row + self._warp * WARP_ROWS

        def by_tma() -> None:
            with when(lane == 0):
                at = (column, row, tile.batch)[: 2 + self._is_batched]
                tma.store(self._staging.ptr_to([slot, 0, 0]), self._map, at)

        if self._output.is_grouped:
            is_whole = tirx.all(row >= tile.first, row + WARP_ROWS <= tile.end)
            ptx.either(is_whole, by_tma, lambda: self._store_own_rows(slot, row, column))
        else:
            by_tma()

    def _store_own_rows(self, slot: ir.Expr, first_row: ir.Expr, first_column: ir.Expr) -> None:
        """Where a group starts or ends, TMA would overwrite the rows of its neighbour."""
        output, chunks = self._output, SWIZZLE_BYTES // CHUNK_BYTES
        byte = self._lane % chunks * CHUNK_BYTES
        column = first_column + byte // item_bytes(output.epilogue.dtype)
        with T.serial(WARP_ROWS * chunks // WARP, unroll=False) as turn:
            row, words = (
                turn * (WARP // chunks) + self._lane // chunks,
                [register("uint32") for _ in range(4)],
            )
            with when(tirx.all(self._last.owns(first_row + row, output.m), column < output.n)):
                load_words("shared", words, self._staging.ptr_to([slot, row, swizzled(row, byte)]))
                into = output.tensors["out"].ptr_to([output.index(0, first_row + row, column)])
                store_words("global", into, words)
        with when(self._lane == 0):  # the wait for a slot counts one group of copies for each subtile
            emit("cp.async.bulk.commit_group")
