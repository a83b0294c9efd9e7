"""Brings a warp the k, v and row scales of its steps, of 16 keys each."""

import math
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics import ptx
from ....intrinsics.mma import CHUNK_BYTES, ROWS, load_words
from ....intrinsics.ptx import WARP, assign, bind, emit, register, when
from ...core.tensors import ceil_div
from ..problem import AttentionProblem
from ..sequences import Sequences
from .operands import Operand
from .tiles import Tile, slice_columns

KEYS = 16  # of a step
_LINE_BYTES = 128  # which span all the banks of shared memory


class Layout:
    """How the lanes of a warp share k and v, and how a step of them lies in shared memory.

    A lane reads runs of neighbours along a row: any order of the width gives the same scores if q has it
    too, and any order of v's columns only reorders the output.
    """

    def __init__(self, problem: AttentionProblem, capability: int) -> None:
        self.operands = {name: Operand(problem.format(name), problem.width, capability) for name in "kv"}
        self.scaled = [name for name in "kv" if problem.scaling(name) == "row"]
        k_bytes, v_bytes = (each.item_bytes for each in self.operands.values())
        columns = slice_columns(problem.width)
        self.runs = {"k": CHUNK_BYTES // k_bytes, "v": min(CHUNK_BYTES // v_bytes, columns // 8)}
        self.starts = {
            "k": range(0, problem.width, 4 * self.runs["k"]),
            "v": range(0, columns, 8 * self.runs["v"]),
        }
        self.depth = len(self.starts["k"]) * 4 * self.runs["k"]  # the width, rounded up
        self.row_bytes = {"k": self.depth * k_bytes, "v": columns * v_bytes}
        self._scales_start = KEYS * sum(self.row_bytes.values())
        self.stage_bytes = self._scales_start + 2 * KEYS * 4
        self.is_aligned = problem.width * math.gcd(k_bytes, v_bytes) % CHUNK_BYTES == 0

    def place(self, name: str, slot: Any, byte: Any) -> Any:
        """Where a byte lies in a stage.

        Chunks are swizzled, so that rows that are read together share no bank.
        """
        if self.row_bytes[name] % _LINE_BYTES == 0:
            chunk = slot % 2 * 4 if name == "k" else slot // 2 % 4 * 2
            byte = byte // _LINE_BYTES * _LINE_BYTES + (byte % _LINE_BYTES ^ chunk * CHUNK_BYTES)
        return (name == "v") * KEYS * self.row_bytes["k"] + slot * self.row_bytes[name] + byte

    def scale_place(self, name: str, slot: Any) -> Any:
        return self._scales_start + ("kv".index(name) * KEYS + slot) * 4


def own_slots(lane: ir.Expr) -> list[Any]:
    """The keys of a step whose weights a lane holds."""
    return [lane % 4 * 2 + each for each in (0, 1, 8, 9)]


class Steps:
    """The steps of one warp. The warps of all a tile's splits take its steps in turn."""

    def __init__(self, sequences: Sequences, tile: Tile, turn: ir.Expr, stride: ir.Expr) -> None:
        self.sequences, self.tile, self.stride = sequences, tile, stride
        self._begin, self._end = tile.visible(sequences, 0)[0], bind(tile.visible(sequences, ROWS)[1])
        self.first = bind(self._begin // KEYS + turn)
        self.stop = bind(T.Select(self._end > self._begin, ceil_div(self._end, KEYS), 0))

    def page(self, step: ir.Expr) -> ir.Expr:
        return self.sequences.page(self.tile.sequence, T.min(step, self.stop - 1) * KEYS)

    def row(self, name: str, step: ir.Expr, page: ir.Expr, slot: Any) -> ir.Expr:
        """A key's row in k or v.

        A key that no query of the tile sees may be NaN, so another is read instead.
        """
        key = T.min(T.max(step * KEYS + slot, self._begin), self._end - 1)
        return bind(self.sequences.stored_row(name, self.sequences.key_row(page, key, self.tile.kv_head)))


def prefetch(layout: Layout, sequences: Sequences, batch: ir.Expr, kv_head: ir.Expr, nth: ir.Expr) -> None:
    """Asks for the `nth` step of a sequence's last query in L2. Hopper copies a step of a page in one go."""
    sequence, tensors = sequences.at(batch), sequences.tensors
    key = bind((sequences.visible(sequence, sequence.queries - 1)[0] // KEYS + nth) * KEYS)
    page = sequences.page(sequence, T.min(key, sequences.most_keys - 1))
    with when(key < sequence.length):
        row = bind(sequences.key_row(page, key, kv_head))
        for name, operand in layout.operands.items():
            size = KEYS * operand.width * operand.item_bytes
            emit("cp.async.bulk.prefetch.L2.global", operand.pointer(tensors[name], row, 0), T.uint32(size))
        for name in layout.scaled:
            emit("prefetch.global.L2", tensors[f"{name}_scale"].ptr_to([row]))


class Loader:
    """Loads straight to registers. It is for rows that are not aligned, or too wide for shared memory."""

    def __init__(self, layout: Layout, steps: Steps, lane: ir.Expr) -> None:
        self.layout, self.steps, self.lane, self.tensors = layout, steps, lane, steps.sequences.tensors
        self.first_columns = {"k": 0, "v": steps.tile.first_column}

    def acquire(self, step: ir.Expr) -> None:
        self._step, self._page = step, bind(self.steps.page(step))

    def release(self) -> None:
        pass

    def read(self, name: str, slot: Any, column: Any) -> list[ir.Expr]:
        """A run of k, or of the tile's columns of v."""
        operand, row = self.layout.operands[name], self.steps.row(name, self._step, self._page, slot)
        words = operand.registers(self.layout.runs[name])
        operand.read(words, self.tensors[name], row, self.first_columns[name] + column)
        return words

    def scales(self, name: str) -> list[ir.Expr]:
        """The row scales of a lane's own keys."""
        rows = [self.steps.row(name, self._step, self._page, slot) for slot in own_slots(self.lane)]
        return [self.steps.sequences.load(self.tensors[f"{name}_scale"], row) for row in rows]


class PipelinedLoader(Loader):
    """Loads through stages of shared memory, which cp.async fills some steps ahead.

    Each warp has its own, so the warps of a block never wait for each other.
    """

    def __init__(self, layout: Layout, steps: Steps, lane: ir.Expr, buffer: ir.Expr, stages: int) -> None:
        super().__init__(layout, steps, lane)
        self._stages, self._first_stage = stages, bind(T.cuda.cvta_generic_to_shared(buffer))
        self._stage = register("uint32", self._first_stage)
        self._pages, self._requests = register("int32", T.int32(0)), register("int32", T.int32(0))
        with T.serial(stages - 1, unroll=False):
            self._request()

    def _address(self, byte: Any) -> ir.Expr:
        return self._stage + T.Cast("uint32", byte)

    def _request(self) -> None:
        """Starts the copies for the next step, and moves on to the oldest stage."""
        steps, turn = self.steps, self._requests % WARP
        step = bind(steps.first + self._requests * steps.stride)
        with when(step < steps.stop):
            if steps.sequences.problem.page_tokens:
                with when(turn == 0):  # each lane looks up one of the next 32 pages
                    assign(self._pages, steps.page(step + self.lane * steps.stride))
                page = ptx.from_lane(self._pages, turn)
            else:
                page = steps.page(step)
            for name in "kv":
                self._copy(name, step, page)
        emit("cp.async.commit_group")
        following = self._address(self.layout.stage_bytes)
        is_past = following == self._first_stage + T.uint32(self._stages * self.layout.stage_bytes)
        assign(self._stage, T.Select(is_past, self._first_stage, following))
        assign(self._requests, self._requests + 1)

    def _copy(self, name: str, step: ir.Expr, page: ir.Expr) -> None:
        """Past the row's end it repeats the last chunk."""
        layout, operand = self.layout, self.layout.operands[name]
        chunks, run = layout.row_bytes[name] // CHUNK_BYTES, CHUNK_BYTES // operand.item_bytes
        for first in range(0, KEYS * chunks, WARP):
            slot, chunk = (first + self.lane) // chunks, (first + self.lane) % chunks
            column = T.min(self.first_columns[name] + chunk * run, operand.width - run)
            source = operand.pointer(self.tensors[name], self.steps.row(name, step, page, slot), column)
            into = self._address(layout.place(name, slot, chunk * CHUNK_BYTES))
            emit("cp.async.cg.shared.global", into, source, CHUNK_BYTES)
        if name in layout.scaled:
            slot = self.lane % KEYS
            source = self.tensors[f"{name}_scale"].ptr_to([self.steps.row(name, step, page, slot)])
            with when(self.lane < KEYS):
                emit("cp.async.ca.shared.global", self._address(layout.scale_place(name, slot)), source, 4)

    def acquire(self, step: ir.Expr) -> None:
        self._request()
        emit("cp.async.wait_group", self._stages - 1)
        T.evaluate(T.cuda.warp_sync())

    def release(self) -> None:
        T.evaluate(T.cuda.warp_sync())

    def read(self, name: str, slot: Any, column: Any) -> list[ir.Expr]:
        operand = self.layout.operands[name]
        words = operand.registers(self.layout.runs[name])
        load_words("shared", words, self._address(self.layout.place(name, slot, column * operand.item_bytes)))
        return words

    def scales(self, name: str) -> list[ir.Expr]:
        words = [register("uint32") for _ in range(4)]
        for nth, slot in list(enumerate(own_slots(self.lane)))[::2]:
            load_words("shared", words[nth : nth + 2], self._address(self.layout.scale_place(name, slot)))
        return [T.reinterpret("float32", word) for word in words]
