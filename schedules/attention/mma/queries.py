"""A tile's rows of q, as mma's A fragments in shared memory, with the width in the order that k is read."""

import functools
import math

from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics.mma import ROWS, load_words
from ....intrinsics.ptx import WARP, assign, bind, reduce_in_warp, register, when
from ..sequences import Sequences
from .loader import Layout
from .operands import Operand, Terms, split, term_count
from .tiles import Tile

_QUAD = 4  # the neighbours along a row that a lane gives to one instruction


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

    def stage(self, tile: Tile, warp: ir.Expr, warps: int) -> None:
        """The warps take the rows in turn. Those that do not exist are zeros."""
        row = register("int32", warp)
        with T.While(row < tile.rows):
            self._write(row, *self._read(bind(tile.query_row(self._sequences, row))))
            assign(row, row + warps)
        with T.While(row < ROWS):
            self._write(row, [[T.uint32(0)] * 2 * len(self._columns)] * self._terms, T.float32(0))
            assign(row, row + warps)

    def _read(self, at: ir.Expr) -> tuple[Terms, ir.Expr]:
        """For float16, a power of two puts the row's largest value high in that range."""
        sequences, problem = self._sequences, self._sequences.problem
        quads = [self._q.registers(_QUAD) for _ in self._columns]
        for words, column in zip(quads, self._columns, strict=True):
            self._q.read(words, sequences.tensors["q"], sequences.stored_row("q", at), column)
        k_scale = T.float32(1) if "k" in self._layout.scaled else sequences.scale("k", 0)
        factor = T.float32(problem.logit_scale) * sequences.scale("q", at) * k_scale
        values = [
            bind(T.Select(column + nth < problem.width, value, T.float32(0)))
            for words, column in zip(quads, self._columns, strict=True)
            for nth, value in enumerate(self._q.values(words))
        ]
        if self._dtype == "float16":
            own = functools.reduce(T.max, map(T.abs, values), T.float32(2.0**-100))
            largest = reduce_in_warp("max", T.reinterpret("uint32", own))
            exponent = bind(T.min(largest >> 23, T.uint32(254)))
            up, down = (
                T.reinterpret("float32", each << 23)
                for each in (T.uint32(268) - exponent, exponent - T.uint32(14))
            )
            values, factor = [value * up for value in values], factor * down
        return split(values, self._dtype, self._terms), factor

    def _write(self, row: ir.Expr, terms: Terms, factor: ir.Expr) -> None:
        run = self._layout.runs["k"]
        with when(self._lane == 0):
            assign(self.factors[row], factor)
        for term, pairs in enumerate(terms):
            for nth, column in enumerate(self._columns):
                instruction = column // (4 * run) * (run // _QUAD) + column % run // _QUAD
                holder = row % 8 * 4 + column // run % 4
                with when(column < self._layout.depth):
                    for second in (0, 1):
                        word = self._fragments[instruction, term, holder, 2 * second + row // 8]
                        assign(word, pairs[2 * nth + second])

    def fragment(self, instruction: int) -> Terms:
        terms = [[register("uint32") for _ in range(4)] for _ in range(self._terms)]
        for term, words in enumerate(terms):
            load_words("shared", words, self._fragments.ptr_to([instruction, term, self._lane, 0]))
        return terms
