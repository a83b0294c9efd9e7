"""An operand's stages in shared memory: copies into it, and fragments out of it."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import mma
from ....intrinsics.layouts import QUADS, row_for_quads, shared_offset
from ....intrinsics.mma import CHUNK_BYTES, DEPTH
from ....intrinsics.ptx import bind, permute_bytes, register
from .operand import Operand, Run


class SharedTiles:
    """A tile keeps the operand's orientation: its lines are rows, or positions of K if it is transposed."""

    def __init__(self, operand: Operand, rows: int, depth: int, stages: int, pool: SMEMPool) -> None:
        plan, matrix = operand.plan, operand.matrix
        self._operand, self._transposed = operand, matrix.transposed
        self._item, self._terms = plan.shared_item_bytes(matrix), plan.terms(matrix)
        self._is_copied_as_is = plan.is_copied_as_is(matrix)
        self._gives_quads = plan.path != "shared"
        self._lines, width = (depth, rows) if matrix.transposed else (rows, depth)
        self._line_bytes = width * self._item
        tiles = pool.alloc((stages * self._terms * self._lines * self._line_bytes,), "uint8", align=128)
        self._address = bind(T.cuda.cvta_generic_to_shared(tiles.ptr_to([0])))

    @property
    def interleaves_rows(self) -> bool:
        """A transposing ldmatrix moves two bytes at a time, and so gives a lane two neighbouring rows."""
        return self._transposed and self._item == 1

    def row_of(self, fragment_row: Any) -> Any:
        return fragment_row % 8 * 2 + fragment_row // 8 if self.interleaves_rows else fragment_row

    def _pointer(self, stage: Any, term: int, line: Any, byte: Any) -> ir.Expr:
        tile = (stage * self._terms + term) * (self._lines * self._line_bytes)
        return self._address + (tile + shared_offset(line, byte, self._line_bytes)).astype("uint32")

    def start_copy(self, stage: Any, row: Any, k: Any, thread: ir.Expr, threads: int) -> Callable[[], None]:
        """Starts the loads of one tile. What cp.async cannot move is stored by the function returned."""
        operand, count, chunks = self._operand, CHUNK_BYTES // self._item, self._line_bytes // CHUNK_BYTES
        in_registers = []
        for first in range(0, self._lines, threads // chunks):
            line, chunk = first + thread // chunks, thread % chunks
            if self._transposed:
                run = Run(row + chunk * count, k + thread // chunks, count, along_k=False, lead=(0, first))
                line = row_for_quads(line) if self._gives_quads else line
            else:
                run = Run(row + thread // chunks, k + chunk * count, count, lead=(first, 0))
            if not self._is_copied_as_is or operand.unit(run) < 4:
                in_registers.append((run, operand.read(run), line, chunk * CHUNK_BYTES))
                continue
            for byte, index, exists in operand.accesses(run):
                into = self._pointer(stage, 0, line, chunk * CHUNK_BYTES + byte)
                mma.copy_async(into, operand.buffer.ptr_to([index]), operand.unit(run), exists)

        def finish() -> None:
            for run, words, line, byte in in_registers:
                for term, pairs in enumerate([words] if self._is_copied_as_is else operand.widen(run, words)):
                    mma.store_words("shared", self._pointer(stage, term, line, byte), pairs)

        return finish

    def load(self, stage: Any, row: Any, k: int, lane: ir.Expr) -> list[ir.Expr]:
        """A lane's words of the 16 x 32 values at this row and k of a tile, for `steps`."""
        if self._item == 2:
            return [
                word
                for term in range(self._terms)
                for step in self._wide_steps(stage, term, row, k, lane)
                for word in step
            ]
        if self._transposed:
            return mma.ldmatrix(self._pointer(stage, 0, k + lane, row), is_b=False, transposes=True)
        line, byte = mma.ldmatrix_source(lane, self._operand.is_b)
        return mma.ldmatrix(self._pointer(stage, 0, row + line, k + byte), self._operand.is_b)

    @property
    def words(self) -> int:
        """How many `load` gives."""
        return 4 * self._item * self._terms

    def steps(self, words: Sequence[ir.Expr]) -> list[list[mma.Step]]:
        """The steps of each term. This is where the register path casts."""
        if self._item == 2:
            return [[words[at : at + 4], words[at + 4 : at + 8]] for at in range(0, len(words), 8)]
        halves = [words[0::2], words[1::2]]
        if self._transposed:
            halves = [
                [permute_bytes(words[i], words[i + 1], pick) for i in (0, 2)] for pick in (0x6420, 0x7531)
            ]
        is_native = self._operand.plan.path == "native"
        return [mma.steps_from_rows(*(halves if is_native else map(self._operand.widen_fp8, halves)))]

    def _wide_steps(self, stage: Any, term: int, row: Any, k: int, lane: ir.Expr) -> list[mma.Step]:
        starts, is_b = (k, k + DEPTH // 2), self._operand.is_b
        line, byte = mma.ldmatrix_source(lane, is_b)
        if self._transposed:
            line, byte = byte // CHUNK_BYTES * 8 + line % 8, row * 2 + line // 8 * CHUNK_BYTES
            return [
                mma.ldmatrix(self._pointer(stage, term, at + line, byte), is_b, transposes=True)
                for at in starts
            ]
        if not self._gives_quads:
            return [
                mma.ldmatrix(self._pointer(stage, term, row + line, at * 2 + byte), is_b) for at in starts
            ]
        runs = [[register("uint32"), register("uint32")] for _ in range(4)]
        for index, words in enumerate(runs):
            line, column = QUADS.position(lane, index * QUADS.run)
            mma.load_words("shared", words, self._pointer(stage, term, row + line, (k + column) * 2))
        return mma.steps_from_rows(*map(self._operand.regrouped, (runs[0] + runs[2], runs[1] + runs[3])))
