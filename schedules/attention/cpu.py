"""Attention on a CPU, in float32. A task takes one head of k and v, with all the rows of its group.

With many rows, vectors run across them, and k and v are widened into the cache a block at a time. With few,
vectors run along the width, and each key goes from memory straight into its dot products.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics.floats import LOG2_E
from ...intrinsics.ptx import assign
from ...lowering.casts import decode
from ...lowering.lanes import constant, convert, reinterpret, splat
from ..core.epilogue import rounded
from ..core.loads import plain_load
from ..core.tensors import Tensors, ceil_div, offset, spaced
from ..core.variant import Variant, function
from ..core.vectors import Vectors, scratch, variable
from .problem import NO_KEY_YET, AttentionProblem
from .sequences import Sequence, Sequences

_PARTS = 8  # tasks that take a head's tiles in turn, which evens out a causal mask
_ACROSS = 2  # vectors in the sums of one product. Three would leave much of a panel idle at 128 rows.
_DOT_ROWS = 4


@dataclass(frozen=True)
class Config:
    keys: int  # of a block
    panels: int  # of rows in a tile, each two vectors wide, or 0 for dot products


def variant(problem: AttentionProblem, vectors: Vectors, config: Config) -> Variant:
    kernel = _Panels if config.panels else _Dots
    family = "attention_cpu_panels" if config.panels else "attention_cpu_dots"
    return Variant(
        f"{family} {config.panels * _ACROSS * vectors.lanes or _DOT_ROWS}x{config.keys}",
        f"{vectors.name} float32 multiply-add",
        lambda tensors: function(lambda: kernel(problem, vectors, config, tensors).emit()),
        family,
        asdict(config),
    )


def variants(problem: AttentionProblem, vectors: Vectors) -> list[Variant]:
    many = variant(problem, vectors, Config(64, 8))
    if problem.width % vectors.lanes:
        return [many]
    return [variant(problem, vectors, Config(64, 0)).up_to(max(1, 2 * _DOT_ROWS // problem.group)), many]


def candidates(problem: AttentionProblem, vectors: Vectors) -> list[Variant]:
    panels = (2, 4, 8) if problem.width % vectors.lanes else (0, 2, 4, 8)
    return [variant(problem, vectors, Config(*each)) for each in itertools.product((32, 64, 128), panels)]


def _exp2(x: ir.Expr) -> ir.Expr:
    """Takes x up to 0. LLVM would call the C library for each lane."""
    x, least = variable(x), constant(-126, "float32", x)
    whole = variable(tirx.floor(tirx.Select(x >= least, x, least) + constant(0.5, "float32", x)))
    fraction, series = variable(x - whole), constant(math.log(2) ** 6 / 720, "float32", x)
    for power in reversed(range(6)):
        series = series * fraction + constant(math.log(2) ** power / math.factorial(power), "float32", x)
    scale = reinterpret(
        "float32", (convert("int32", whole) + constant(127, "int32", x)) << constant(23, "int32", x)
    )
    return variable(tirx.Select(x < least, constant(0, "float32", x), series * scale))


class _Kernel:
    """What the panel and the dot-product kernels share. A subclass has `rows` in a tile."""

    rows: int

    def __init__(self, problem: AttentionProblem, vectors: Vectors, config: Config, tensors: Tensors) -> None:
        self.problem, self.vectors, self.config, self.tensors = problem, vectors, config, tensors
        self.sequences = Sequences(problem, tensors, plain_load, variable)

    def emit(self) -> None:
        problem = self.problem
        with T.parallel(self.sequences.batch * (problem.kv_heads * _PARTS)) as task:
            self.sequence: Sequence = self.sequences.at(task // (problem.kv_heads * _PARTS))
            self.kv_head, part = task // _PARTS % problem.kv_heads, task % _PARTS
            rows = self.sequence.queries * problem.group
            with T.serial(ceil_div(ceil_div(rows, self.rows) - part, _PARTS)) as turn:
                self.first_row = variable((turn * _PARTS + part) * self.rows)
                self.count = variable(T.min(rows - self.first_row, self.rows))
                self.attend()

    def attend(self) -> None:
        raise NotImplementedError

    def query_row(self, row: Any) -> ir.Expr:
        """Rows that do not exist repeat the last."""
        return self.sequences.query_row(
            self.sequence, self.kv_head, self.first_row + T.min(row, self.count - 1)
        )

    def visible(self, row: Any) -> tuple[Any, Any]:
        return self.sequences.visible(
            self.sequence, (self.first_row + T.min(row, self.count - 1)) // self.problem.group
        )

    @contextlib.contextmanager
    def key_blocks(self) -> Iterator[tuple[ir.Expr, Callable[[Any], ir.Expr]]]:
        """Gives a block's first key, and finds each key's row. Past the tile's last key it repeats that."""
        begin, end = self.visible(0)[0], variable(self.visible(self.rows)[1])
        rows = scratch(self.config.keys, "int32")
        with T.serial(ceil_div(end - begin, self.config.keys)) as block:
            first = variable(begin + block * self.config.keys)
            with T.serial(self.config.keys) as nth:
                key = variable(T.min(first + nth, end - 1))
                assign(
                    rows[nth],
                    self.sequences.key_row(self.sequences.page(self.sequence, key), key, self.kv_head),
                )
            yield first, lambda nth: variable(rows[nth])

    def read(self, name: str, row: ir.Expr, column: Any, lanes: int = 1) -> ir.Expr:
        """Loads values as float32, without their scale."""
        stored = self.tensors[name][spaced(self.sequences.start(name, row, column), lanes)]
        encoding = self.problem.encodings.get(name)
        return decode(stored, encoding.format) if encoding else convert("float32", stored)

    def stage_query(self, row: Any, place: Callable[[ir.Expr], ir.Expr]) -> None:
        at = variable(self.query_row(row))
        factor = variable(self.sequences.scale("q", at) * T.float32(self.problem.logit_scale))
        with T.serial(self.problem.width) as column:
            assign(place(column), self.read("q", at, column) * factor)

    def stage_bias(self, row: Any, first: ir.Expr, place: Callable[[ir.Expr], ir.Expr]) -> None:
        """A row's bias for a block of keys, in base 2."""
        own, group = self.first_row + T.min(row, self.count - 1), self.problem.group
        at = variable(
            self.sequences.bias_row(self.sequence, self.kv_head * group + own % group, own // group)
        )
        with T.serial(self.config.keys) as nth:
            assign(place(nth), self.sequences.bias(self.sequence, at, first + nth) * T.float32(LOG2_E))

    def logit(
        self, score: ir.Expr, bias: ir.Expr | None, key: ir.Expr, begin: ir.Expr, end: ir.Expr
    ) -> ir.Expr:
        """Caps a vector of scores, adds the bias and applies the mask."""
        if self.problem.softcap:
            is_negative, one = score < constant(0, "float32", score), constant(1, "float32", score)
            decay = _exp2(
                tirx.Select(is_negative, score, one - one - score) * constant(2 * LOG2_E, "float32", score)
            )
            size = (one - decay) / (one + decay) * constant(self.problem.largest_logit, "float32", score)
            score = tirx.Select(is_negative, one - one - size, size)
        score = score if bias is None else score + bias
        return tirx.Select(tirx.And(key >= begin, key < end), score, constant(-math.inf, "float32", score))

    def store(self, row: ir.Expr, top: ir.Expr, total: ir.Expr, sum_at: Callable[[ir.Expr], ir.Expr]) -> None:
        problem, at = self.problem, variable(self.query_row(row))
        if problem.sinks_dtype:
            total = total + tirx.exp2(
                plain_load(self.tensors["sinks"], at % problem.heads) * T.float32(LOG2_E) - top
            )
        factor = variable(
            tirx.Select(total == 0, T.float32(0), T.float32(1) / total) * self.sequence.validity
        )
        with T.serial(problem.width) as column:
            assign(
                self.tensors["out"][offset(at, problem.width, column)],
                rounded(sum_at(column) * factor, problem.out_dtype),
            )


def _filled(size: int, value: float) -> ir.Var:
    buffer = scratch(size)
    with T.serial(size) as index:
        assign(buffer[index], T.float32(value))
    return buffer


class _Panels(_Kernel):
    def __init__(self, problem: AttentionProblem, vectors: Vectors, config: Config, tensors: Tensors) -> None:
        super().__init__(problem, vectors, config, tensors)
        self.panel_rows, self.down = _ACROSS * vectors.lanes, vectors.registers // 4
        self.rows, self.width = (
            config.panels * self.panel_rows,
            ceil_div(problem.width, self.down) * self.down,
        )
        bias = problem.bias
        self.has_bias_by_row = bool(bias and (bias.queries or (bias.heads and problem.group > 1)))
        self.pitch = self.width + vectors.lanes  # rows a power of two apart would share cache sets

    def _place(self, row: Any, column: Any) -> ir.Expr:
        """An element's index in q and in the sums, which lie as (panel, column, row)."""
        return (row // self.panel_rows * self.width + column) * self.panel_rows + row % self.panel_rows

    def _vector(self, buffer: ir.Var, line: Any, part: int) -> ir.Expr:
        return buffer[
            self.vectors.at(tirx.const(0, "int32") + line * self.panel_rows + part * self.vectors.lanes)
        ]

    def attend(self) -> None:
        queries, self.sums = scratch(self.rows * self.width), _filled(self.rows * self.width, 0)
        self.top, self.total = _filled(self.rows, NO_KEY_YET), _filled(self.rows, 0)
        self.bounds, panels = scratch(2 * self.rows, "int32"), ceil_div(self.count, self.panel_rows)
        with T.serial(panels * self.panel_rows) as row:
            self.stage_query(row, lambda column: queries[self._place(row, column)])
            for nth, bound in enumerate(self.visible(row)):
                assign(self.bounds[nth * self.rows + row], tirx.const(0, "int32") + bound)
        keys, values = (_filled(self.config.keys * self.pitch, 0) for _ in range(2))
        self.scores, self.rescales = scratch(self.config.keys * self.panel_rows), scratch(self.panel_rows)
        self.biases = scratch(self.config.keys * (self.panel_rows if self.has_bias_by_row else 1))
        with self.key_blocks() as (first, row_of):
            if self.problem.bias and not self.has_bias_by_row:
                self.stage_bias(0, first, lambda nth: self.biases[nth])
            for name, into in (("k", keys), ("v", values)):
                self._widen(name, into, row_of)
            with T.serial(panels) as panel:
                with T.serial(self.config.keys // self.down) as group:
                    start = group * self.down
                    sums = self._multiply(
                        self.problem.width,
                        queries,
                        panel * self.width,
                        lambda j, d: keys[(start + j) * self.pitch + d],
                    )
                    for j, part in itertools.product(range(self.down), range(_ACROSS)):
                        assign(self._vector(self.scores, start + j, part), sums[j, part])
                if self.has_bias_by_row:
                    with T.serial(self.panel_rows) as row:
                        self.stage_bias(
                            panel * self.panel_rows + row,
                            first,
                            lambda nth: self.biases[nth * self.panel_rows + row],
                        )
                for part in range(_ACROSS):
                    self._softmax(first, panel, part)
                with T.serial(self.width // self.down) as group:
                    start = group * self.down
                    sums = self._multiply(
                        self.config.keys, self.scores, 0, lambda j, d: values[d * self.pitch + start + j]
                    )
                    for j, part in itertools.product(range(self.down), range(_ACROSS)):
                        held = self._vector(self.sums, panel * self.width + start + j, part)
                        assign(held, held * self._vector(self.rescales, 0, part) + sums[j, part])
        with T.serial(self.count) as row:
            self.store(
                row, self.top[row], self.total[row], lambda column: self.sums[self._place(row, column)]
            )

    def _widen(self, name: str, into: ir.Var, row_of: Callable[[Any], ir.Expr]) -> None:
        lanes, width = self.vectors.lanes, self.problem.width
        with T.serial(self.config.keys) as nth:
            row = row_of(nth)
            scale = variable(self.sequences.scale(name, row))
            with T.serial(width // lanes) as step:
                value = self.read(name, row, step * lanes, lanes) * self.vectors.splat(scale)
                assign(into[self.vectors.at(nth * self.pitch + step * lanes)], value)
            with T.serial(width // lanes * lanes, width) as column:
                assign(into[nth * self.pitch + column], self.read(name, row, column) * scale)

    def _multiply(
        self, depth: int, panel: ir.Var, first: Any, scalar: Callable[[int, ir.Expr], ir.Expr]
    ) -> ir.Var:
        sums = self.vectors.zeros(self.down, _ACROSS)
        with T.serial(depth) as d:
            for j, part in itertools.product(range(self.down), range(_ACROSS)):
                assign(
                    sums[j, part],
                    self._vector(panel, first + d, part) * self.vectors.splat(scalar(j, d)) + sums[j, part],
                )
        return sums

    def _bias(self, nth: ir.Expr, part: int) -> ir.Expr | None:
        if self.has_bias_by_row:
            return self._vector(self.biases, nth, part)
        return self.vectors.splat(self.biases[nth]) if self.problem.bias else None

    def _softmax(self, first: ir.Expr, panel: ir.Expr, part: int) -> None:
        top, total = (self._vector(each, panel, part) for each in (self.top, self.total))
        begin, end = (
            variable(self._vector(self.bounds, nth * self.config.panels + panel, part)) for nth in (0, 1)
        )
        running = self.vectors.variables((2,))
        assign(running[0], top)
        with T.serial(self.config.keys) as nth:
            score = self._vector(self.scores, nth, part)
            logit = variable(
                self.logit(
                    variable(score), self._bias(nth, part), self.vectors.splat(first + nth), begin, end
                )
            )
            assign(score, logit)
            assign(running[0], T.max(running[0], logit))
        rescale = _exp2(top - running[0])
        assign(self._vector(self.rescales, 0, part), rescale)
        assign(running[1], self.vectors.splat(T.float32(0)))
        with T.serial(self.config.keys) as nth:
            score = self._vector(self.scores, nth, part)
            weight = _exp2(score - running[0])
            assign(score, weight)
            assign(running[1], running[1] + weight)
        assign(total, total * rescale + running[1])
        assign(top, running[0])


class _Dots(_Kernel):
    rows = _DOT_ROWS

    def attend(self) -> None:
        vectors, width, keys, rows = self.vectors, self.problem.width, self.config.keys, range(self.rows)
        lanes, queries, self.sums = vectors.lanes, scratch(self.rows * width), _filled(self.rows * width, 0)
        self.top, self.total = _filled(self.rows, NO_KEY_YET), _filled(self.rows, 0)
        self.scores, self.v_scales, rescales = scratch(self.rows * keys), scratch(keys), scratch(self.rows)
        self.biases = scratch(keys)
        with T.serial(self.rows) as row:
            self.stage_query(row, lambda column: queries[row * width + column])
        with self.key_blocks() as (first, row_of):
            with T.serial(keys) as nth:
                at, sums = row_of(nth), vectors.zeros(self.rows, 1)
                with T.serial(width // lanes) as step:
                    key = variable(self.read("k", at, step * lanes, lanes))
                    for i in rows:
                        assign(sums[i, 0], queries[vectors.at(i * width + step * lanes)] * key + sums[i, 0])
                for i in rows:
                    assign(
                        self.scores[i * keys + nth],
                        vectors.fold(operator.add, sums[i, 0]) * self.sequences.scale("k", at),
                    )
                assign(self.v_scales[nth], self.sequences.scale("v", at))
            with T.serial(self.rows) as row:
                assign(rescales[row], self._softmax(first, row))
            across = math.gcd(width // lanes, vectors.registers // 8)
            with T.serial(width // (across * lanes)) as group:
                sums = vectors.zeros(self.rows, across)
                with T.serial(keys) as nth:
                    at = row_of(nth)
                    for j in range(across):
                        value = variable(self.read("v", at, (group * across + j) * lanes, lanes))
                        for i in rows:
                            assign(
                                sums[i, j], vectors.splat(self.scores[i * keys + nth]) * value + sums[i, j]
                            )
                for i, j in itertools.product(rows, range(across)):
                    held = self.sums[vectors.at(i * width + (group * across + j) * lanes)]
                    assign(held, held * vectors.splat(rescales[i]) + sums[i, j])
        with T.serial(self.count) as row:
            self.store(row, self.top[row], self.total[row], lambda column: self.sums[row * width + column])

    def _softmax(self, first: ir.Expr, row: ir.Expr) -> ir.Expr:
        """Leaves the weights times v's scales, and gives the factor for the sums so far."""
        vectors, keys, running = self.vectors, self.config.keys, self.vectors.variables((2,))
        begin, end = (vectors.splat(tirx.const(0, "int32") + each) for each in self.visible(row))
        if self.problem.bias:
            self.stage_bias(row, first, lambda nth: self.biases[nth])
        assign(running[0], vectors.splat(self.top[row]))
        assign(running[1], vectors.splat(T.float32(0)))
        with T.serial(keys // vectors.lanes) as step:
            score = self.scores[vectors.at(row * keys + step * vectors.lanes)]
            bias = self.biases[vectors.at(step * vectors.lanes)] if self.problem.bias else None
            logit = variable(
                self.logit(variable(score), bias, vectors.at(first + step * vectors.lanes), begin, end)
            )
            assign(score, logit)
            assign(running[0], T.max(running[0], logit))
        top = variable(vectors.fold(T.max, running[0]))
        with T.serial(keys // vectors.lanes) as step:
            score = self.scores[vectors.at(row * keys + step * vectors.lanes)]
            weight = _exp2(score - splat(top, score))
            assign(score, weight * self.v_scales[vectors.at(step * vectors.lanes)])
            assign(running[1], running[1] + weight)
        rescale = _exp2(self.top[row] - top)
        assign(self.total[row], self.total[row] * rescale + vectors.fold(operator.add, running[1]))
        assign(self.top[row], top)
        return rescale
