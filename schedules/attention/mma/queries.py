"""A tile's rows of q, as mma's A fragments in shared memory, with the width in the order that k is read."""

import functools
import math
from typing import NamedTuple

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics.mma import ROWS, load_words
from ....intrinsics.ptx import WARP, assign, bind, emit, register, when
from ..sequences import Sequences
from .loader import Layout
from .operands import Operand, Terms, split, term_count
from .tiles import Tile

_QUAD = 4  # the neighbours along a row that a lane gives to one instruction


class Row(NamedTuple):
    number: ir.Expr
    quads: list[list[ir.Expr]]  # a lane's
    scale: ir.Expr


class Queries:
    def __init__(self, sequences: Sequences, layout: Layout, capability: int) -> None:
        self._sequences, self._layout, self._dtype = sequences, layout, layout.operands["k"].dtype
        self._q = Operand(sequences.problem.format("q"), sequences.problem.width, capability)
        self._terms = term_count(self._q.format, self._dtype)
        self._shape = layout.depth // (4 * _QUAD), self._terms, WARP, 4
        self.shared_bytes = 4 * (math.prod(self._shape) + ROWS)

    def allocate(self, pool: SMEMPool, lane: ir.Expr) -> None:
        self._fragments, self._lane = pool.alloc(self._shape, "uint32", align=16), lane
        self.factors = pool.alloc((ROWS,), "float32")  # from each row's products to its logits
        self._columns = [start + lane * _QUAD for start in range(0, self._layout.depth, _QUAD * WARP)]

    def read(self, tile: Tile, warp: ir.Expr, warps: int) -> list[Row]:
        """The warps take the rows in turn."""
        sequences, rows = self._sequences, []
        k_scale = T.float32(1) if "k" in self._layout.scaled else sequences.scale("k", 0)
        for first in range(0, ROWS, warps):
            at, quads = bind(tile.query_row(sequences, first + warp)), []
            for column in self._columns:
                quads.append(self._q.registers(_QUAD))
                self._q.read(quads[-1], sequences.tensors["q"], sequences.stored_row("q", at), column)
            rows.append(Row(first + warp, quads, sequences.scale("q", at) * k_scale))
        return rows

    def stage(self, row: Row) -> None:
        """For float16, a power of two puts the row's largest value high in that range."""
        problem, run = self._sequences.problem, self._layout.runs["k"]
        factor = T.float32(problem.logit_scale) * row.scale
        values = [
            bind(T.Select(column + nth < problem.width, value, T.float32(0)))
            for words, column in zip(row.quads, self._columns, strict=True)
            for nth, value in enumerate(self._q.values(words))
        ]
        if self._dtype == "float16":
            own = functools.reduce(T.max, map(T.abs, values), T.float32(2.0**-100))
            largest = bind(T.reinterpret("uint32", own))
            emit("redux_sync.max.u32", largest, largest, T.uint32(0xFFFFFFFF))
            exponent = bind(T.min(largest >> 23, T.uint32(254)))
            up, down = (
                T.reinterpret("float32", each << 23)
                for each in (T.uint32(268) - exponent, exponent - T.uint32(14))
            )
            values, factor = [value * up for value in values], factor * down
        with when(tirx.all(row.number < ROWS, self._lane == 0)):
            assign(self.factors[row.number], factor)
        for term, pairs in enumerate(split(values, self._dtype, self._terms)):
            for nth, column in enumerate(self._columns):
                instruction = column // (4 * run) * (run // _QUAD) + column % run // _QUAD
                holder = row.number % 8 * 4 + column // run % 4
                with when(tirx.all(row.number < ROWS, column < self._layout.depth)):
                    for second in (0, 1):
                        word = self._fragments[instruction, term, holder, 2 * second + row.number // 8]
                        assign(word, pairs[2 * nth + second])

    def fragment(self, instruction: int) -> Terms:
        terms = [[register("uint32") for _ in range(4)] for _ in range(self._terms)]
        for term, words in enumerate(terms):
            load_words("shared", words, self._fragments.ptr_to([instruction, term, self._lane, 0]))
        return terms
