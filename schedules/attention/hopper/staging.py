"""A kernel that rewrites k and v for TMA and wgmma: out of their pages, widened, or in FP8 with tokens last.

A sequence's keys are preceded by zeros, so that the last of them ends a tile.

Of every 16 keys, a lane holds the scores 2t, 2t + 1, 2t + 8 and 2t + 9, but an FP8 wgmma's A takes 4t to
4t + 3 from it. FP8 values and all row scales are staged in that order, so no score changes lanes.
"""

import functools
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import floats, ptx
from ....intrinsics.mma import load_words, store_words
from ....intrinsics.ptx import WARP, assign, bind, named, permute_bytes, reduce_in_warp, register, when
from ....intrinsics.widen import widen_quad
from ....numerics.scaling import MIN_SCALE
from ...core.operator import Operand
from ...core.tensors import ceil_div, offset
from ..problem import AttentionProblem
from ..sequences import Sequence, Sequences
from ..softmax import NAN
from .operands import dtype_of, has_row_scales, in_fp8, is_widened, padded_width, staged, tile_keys

SCRATCH = "staged_k", "staged_v", "staged_scales"
# A tile's row scales: those of k, those of v over their unit, and that unit. If all of v's are that unit and
# all of k's are the same too, K_UNIT has that one, and otherwise NaN. They are padded to 16 bytes.
K_SCALES, V_RATIOS, V_UNIT, K_UNIT, SCALE_FLOATS = 0, 128, 256, 257, 260
_RUN = 8  # the neighbours in a row that a thread copies

Store = Callable[[], None]  # emits the stores of what has been loaded


def padded_keys(problem: AttentionProblem, keys: Any) -> Any:
    return ceil_div(keys, tile_keys(problem)) * tile_keys(problem)


def shift(problem: AttentionProblem, sequence: Sequence) -> ir.Expr:
    """How far a key moves to its place among the staged ones."""
    return padded_keys(problem, sequence.shown) - sequence.shown


def rows_of(problem: AttentionProblem, name: str, keys: Any) -> tuple[Any, Any]:
    """The shape of the staged k or v, for each head of each sequence."""
    if name == "v" and in_fp8(problem):
        return padded_width(problem), padded_keys(problem, keys)
    return padded_keys(problem, keys), problem.width


def scratch(problem: AttentionProblem, batch: Any, keys: Any) -> dict[str, Operand]:
    operands, heads = {}, batch * problem.kv_heads
    for name in staged(problem):
        rows, columns = rows_of(problem, name, keys)
        dtype = "uint8" if in_fp8(problem) else dtype_of(problem, name)
        operands[f"staged_{name}"] = Operand((heads * rows * columns,), dtype)
    if has_row_scales(problem):
        operands["staged_scales"] = Operand(
            (heads * ceil_div(keys, tile_keys(problem)) * SCALE_FLOATS,), "float32"
        )
    return operands


def scales_start(sequences: Sequences, batch_head: ir.Expr, place: ir.Expr) -> ir.Expr:
    """Where the scales begin for the tile that starts at this place."""
    keys = tile_keys(sequences.problem)
    return offset(offset(batch_head, ceil_div(sequences.most_keys, keys), place // keys), SCALE_FLOATS)


def _key_at(place: Any) -> Any:
    return place // 16 * 16 + place % 16 // 4 * 2 + place % 4 // 2 * 8 + place % 2


def _transposed(words: list[ir.Expr]) -> list[ir.Expr]:
    """Transposes a square of four bytes by four."""
    low, high = (
        [permute_bytes(words[at], words[at + 1], pick) for at in (0, 2)] for pick in (0x5140, 0x7362)
    )
    return [permute_bytes(first, second, pick) for first, second in (low, high) for pick in (0x5410, 0x7632)]


class Staging:
    """A block takes a tile of one head. It starts all of its loads before it stores anything."""

    def __init__(self, sequences: Sequences) -> None:
        self.sequences, self.problem, self.tensors = sequences, sequences.problem, sequences.tensors
        self.keys, self.width = tile_keys(self.problem), padded_width(self.problem)

    def emit(self) -> None:
        sequences, heads, down = (
            self.sequences,
            self.problem.kv_heads,
            ceil_div(self.sequences.most_keys, self.keys),
        )
        ptx.enter_device()
        block = named("block", T.cta_id([sequences.batch * down * heads]))
        self.thread = named("thread", T.thread_id([2 * self.width]))
        self.rows = T.alloc_shared((self.keys,), "int32")
        ptx.wait_for_kernel_before()
        self.sequence, self.kv_head = sequences.at(bind(T.truncdiv(block // heads, down))), block % heads
        self.batch_head = bind(self.sequence.batch * heads + self.kv_head)
        self.place = bind(T.truncmod(block // heads, down) * self.keys)
        self.first_key = bind(self.place - shift(self.problem, self.sequence))
        # Even a sequence with no keys has its first tile read.
        with when(T.And(self.place < T.max(self.sequence.shown, 1), self.sequence.queries > 0)):
            self._stage_tile()

    def _stage_tile(self) -> None:
        problem = self.problem
        if problem.page_tokens:
            with when(self.thread < self.keys):
                key = T.max(self.first_key + self.thread, 0)
                key = T.min(key, self.sequences.most_keys - 1)
                row = self.sequences.key_row(self.sequences.page(self.sequence, key), key, self.kv_head)
                assign(self.rows[self.thread], row)
            ptx.sync()
        stores = [
            self._transpose_v() if name == "v" and in_fp8(problem) else self._copy(name)
            for name in staged(problem)
        ]
        if has_row_scales(problem):
            stores.append(self._gather_scales())
        for store in stores:
            store()

    def _exists(self, nth: ir.Expr) -> ir.Expr:
        return T.And(self.first_key + nth >= 0, self.sequence.shown > 0)

    def _row(self, nth: ir.Expr) -> ir.Expr:
        if self.problem.page_tokens:
            return self.rows[nth]
        return self.sequences.key_row(self.sequence.batch, self.first_key + nth, self.kv_head)

    def _load(self, name: str, nth: ir.Expr, column: ir.Expr, count: int) -> list[ir.Expr]:
        words = [register("uint32", T.uint32(0)) for _ in range(count)]
        with when(T.And(self._exists(nth), column < self.problem.width)):
            start = self.sequences.start(name, self._row(nth), column)
            load_words("global", words, self.tensors[name].ptr_to([start]))
        return words

    def _start(self, name: str, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        rows, columns = rows_of(self.problem, name, self.sequences.most_keys)
        return self.tensors[f"staged_{name}"].ptr_to(
            [offset(offset(self.batch_head, rows, row), columns, column)]
        )

    def _copy(self, name: str) -> Store:
        problem, across = self.problem, self.width // _RUN
        column, count = self.thread % across * _RUN, _RUN * (1 if problem.encodings else 2) // 4
        keys = [first + self.thread // across for first in range(0, self.keys, 2 * _RUN)]
        runs = [self._load(name, nth, column, count) for nth in keys]

        def store() -> None:
            for nth, words in zip(keys, runs, strict=True):
                if is_widened(problem):
                    dtypes = problem.encodings[name].format.name, dtype_of(problem, name)
                    words = [pair for word in words for pair in widen_quad(word, *dtypes, has_cvt=True)]
                with when(column < problem.width):
                    store_words("global", self._start(name, self.place + nth, column), words)

        return store

    def _transpose_v(self) -> Store:
        """A thread takes 16 keys by 4 columns."""
        thread, half = self.thread, self.width // 2
        first, column = (thread // half * 2 + thread % 2) * 16, thread % half // 2 * 4
        words = [self._load("v", first + _key_at(place), column, 1)[0] for place in range(16)]

        def store() -> None:
            lines = zip(*(_transposed(words[at : at + 4]) for at in range(0, 16, 4)), strict=True)
            for nth, line in enumerate(lines):
                store_words("global", self._start("v", column + nth, self.place + first), line)

        return store

    def _gather_scales(self) -> Store:
        (k, v, last_k), nth = (register("float32", T.float32(0)) for _ in range(3)), _key_at(self.thread)
        with when(T.And(self.thread < self.keys, self._exists(nth))):
            for held, name, at in ((k, "k", nth), (v, "v", nth), (last_k, "k", self.keys - 1)):
                assign(held, self.sequences.scale(name, self._row(at)))

        def store() -> None:
            into, start = (
                self.tensors["staged_scales"],
                scales_start(self.sequences, self.batch_head, self.place),
            )
            unit, k_unit = T.float32(1), NAN
            if in_fp8(self.problem):
                unit = self._largest(T.max(T.abs(v), T.float32(MIN_SCALE)))
                is_common = tirx.all(v == unit, k == last_k, k > T.float32(0))
                k_unit = self._largest(T.Select(is_common, k, NAN))
            with when(self.thread < self.keys):
                assign(into[start + (K_SCALES + self.thread)], k)
                assign(into[start + (V_RATIOS + self.thread)], v * floats.reciprocal(unit))
            with when(self.thread < SCALE_FLOATS - V_UNIT):
                assign(into[start + (V_UNIT + self.thread)], T.Select(self.thread == 0, unit, k_unit))

        return store

    def _largest(self, value: ir.Expr) -> ir.Expr:
        """The largest value among the tile's keys. None is negative, and NaN counts as the largest."""
        largest, of_warps = (
            reduce_in_warp("max", T.reinterpret("uint32", value)),
            T.alloc_shared((self.keys // WARP,), "uint32"),
        )
        with when(T.And(self.thread < self.keys, self.thread % WARP == 0)):
            assign(of_warps[self.thread // WARP], largest)
        ptx.sync()
        each = (of_warps[nth] for nth in range(self.keys // WARP))
        return bind(T.reinterpret("float32", functools.reduce(T.max, each)))
