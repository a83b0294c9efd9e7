"""Attention by mma, for few queries: k and v go from global memory to registers, and are cast there.

A block's warps take 16 keys each in turn. A lane reads neighbours along a row, in wide loads: any order of
the width gives the same scores if q has it too, and any order of v's columns only reorders the output.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ....intrinsics import mma, ptx
from ....intrinsics.floats import exp2, reciprocal
from ....intrinsics.mma import CHUNK_BYTES, ROWS
from ....intrinsics.ptx import WARP, assign, bind, emit, named, register, when
from ....numerics.scaling import MIN_SCALE
from ...core.tensors import Tensors, ceil_div, offset
from ...core.variant import Variant, function
from ..problem import NO_KEY_YET, AttentionProblem
from ..sequences import gpu_load, gpu_sequences
from ..softmax import MINUS_INFINITY, across_quad, capped, tree
from .operands import Operand, Terms, split, term_count
from .tiles import MOST_SPLIT_BLOCKS, MOST_SPLITS, Partial, Tiles, merged, slice_columns

_KEYS = 16  # of a step
_HEADROOM = 2.0**14  # puts the largest weight, and the largest value of a query, high in float16's range
_MOST_HELD_WORDS = 64


@dataclass(frozen=True)
class Config:
    warps: int = 4
    blocks_per_sm: int = 3  # that the splits aim for
    prefetch: int = 2  # how many of a warp's steps ahead it asks for k and v in L2, at least one


def configs(capability: int) -> Iterator[Config]:
    """Twelve warps need more shared memory than other cards give a block."""
    shapes = [(4, 3), (6, 2), (3, 4), *[(12, 1)] * (capability == 90)]
    return (Config(*shape, ahead) for shape in shapes for ahead in (1, 2))


def variant(problem: AttentionProblem, config: Config, capability: int, sm_count: int) -> Variant:
    def build(tensors: Tensors) -> tirx.PrimFunc:
        kernel = _Kernel(problem, config, capability, tensors)
        splits = kernel.splits(sm_count)
        merge = function(lambda: kernel.tiles.emit_merge(splits, capability >= 90))
        steps = [function(lambda: kernel.emit(splits)).body, tirx.IfThenElse(splits > 1, merge.body, None)]
        return tirx.PrimFunc([], tirx.SeqStmt(steps))

    dtype = Operand(problem.format("k"), problem.width, capability).dtype
    return Variant(
        f"attention_mma {ROWS}x{config.warps * _KEYS}, keys split",
        mma.short_name(mma.instruction(dtype, dtype)),
        build,
        family="attention_mma",
        knobs=asdict(config),
        dependent_launch=capability >= 90,
    )


def _products(a: int, b: int) -> list[tuple[int, int]]:
    """The pairs of terms that matter to a float32, the smallest first."""
    pairs = itertools.product(range(a), range(b))
    return sorted((pair for pair in pairs if sum(pair) < 3), key=sum, reverse=True)


class _Kernel:
    def __init__(self, problem: AttentionProblem, config: Config, capability: int, tensors: Tensors) -> None:
        self.problem, self.config, self.capability, self.tensors = problem, config, capability, tensors
        self.sequences = gpu_sequences(problem, tensors)
        self.tiles, self.columns = Tiles(self.sequences), slice_columns(problem.width)
        self.q, self.k, self.v = (Operand(problem.format(name), problem.width, capability) for name in "qkv")
        self.k_run, self.q_terms = CHUNK_BYTES // self.k.item_bytes, term_count(self.q.format, self.k.dtype)
        self.v_run = min(CHUNK_BYTES // self.v.item_bytes, self.columns // 8)
        self.k_starts, self.v_starts = (
            range(0, problem.width, 4 * self.k_run),
            range(0, self.columns, 8 * self.v_run),
        )
        # Where the registers allow, a step's k and v are loaded during the step before.
        self.loads_ahead = 8 * len(self.k_starts) + self.columns * self.v.item_bytes // 8 <= _MOST_HELD_WORDS

    def splits(self, sm_count: int) -> ir.Expr:
        """As many as fill the card, and leave each warp a step."""
        keys = T.min(self.sequences.most_keys, self.problem.window or self.sequences.most_keys)
        room = T.truncdiv(min(MOST_SPLIT_BLOCKS, sm_count * self.config.blocks_per_sm), self.tiles.count)
        return T.max(T.min(T.min(room, keys // (self.config.warps * _KEYS)), MOST_SPLITS), 1)

    def emit(self, splits: ir.Expr) -> None:
        is_lean = (
            self.loads_ahead and self.k.item_bytes == self.v.item_bytes == self.k.terms == self.v.terms == 1
        )
        ptx.enter_device(self.config.blocks_per_sm if is_lean and self.problem.width <= 128 else 1)
        block = named("block", T.cta_id([self.tiles.count * splits]))
        self.thread = named("thread", T.thread_id([self.config.warps * WARP]))
        self.warp, self.lane = ptx.warp_uniform(self.thread // WARP), self.thread % WARP
        pool, depth = SMEMPool(), len(self.k_starts) * self.k_run // 4
        self.fragments = pool.alloc((depth, self.q_terms, WARP, 4), "uint32", align=16)
        self.row_factors = pool.alloc((ROWS,), "float32")
        self.shares = pool.alloc((self.config.warps, ROWS, self.columns + 3), "float32")
        pool.commit()
        if self.capability >= 90:
            self._warm_l2(block, splits)
            emit("griddepcontrol.wait")
            emit("griddepcontrol.launch_dependents")
        self.tile = self.tiles.at(T.truncmod(block, self.tiles.count), self.lane)
        with when(self.tile.rows > 0):
            self._attend(T.truncdiv(block, self.tiles.count), splits)
            ptx.sync()
            self._merge_warps(block, splits)

    def _warm_l2(self, block: ir.Expr, splits: ir.Expr) -> None:
        """While the kernel before ends, it follows the table to a warp's first keys.

        What it reads may be out of date, so that passes L1 by, and serves only to prefetch.
        """
        guess = copy.copy(self)
        guess.sequences = replace(self.sequences, load=functools.partial(gpu_load, space="global.cg"))
        guess.tile = Tiles(guess.sequences).at(T.truncmod(block, self.tiles.count), self.lane)
        with when(guess.tile.rows > 0):
            step = guess._first_step(T.truncdiv(block, self.tiles.count), splits)
            with when(step < guess.stop):
                steps = [step + ahead * self.config.warps for ahead in range(self.config.prefetch)]
                for each, page in zip(steps, [bind(guess._page(each)) for each in steps], strict=True):
                    guess._prefetch(each, page)
            own = guess.tile.first_row + T.min(self.thread % ROWS, guess.tile.rows - 1)
            row = guess.sequences.query_row(guess.tile.sequence, guess.tile.kv_head, own)
            column = T.min(self.thread // ROWS * (128 // self.q.item_bytes), self.problem.width - 1)
            emit("prefetch.global.L2", self.tensors["q"].ptr_to([offset(row, self.problem.width, column)]))

    def _visible(self, row: Any) -> tuple[Any, Any]:
        """Rows that do not exist repeat the last."""
        query = (self.tile.first_row + T.min(row, self.tile.rows - 1)) // self.problem.group
        return self.sequences.visible(self.tile.sequence, query)

    def _first_step(self, nth: ir.Expr, splits: ir.Expr) -> ir.Expr:
        """Of a warp in the `nth` split. It also finds the tile's keys, and where the split stops."""
        self.begin, self.end = self._visible(0)[0], bind(self._visible(ROWS)[1])
        first = self.begin // _KEYS
        steps = T.max(ceil_div(self.end, _KEYS) - first, 0)
        each = bind(T.truncdiv(steps + splits - 1, splits))
        self.stop = bind(first + T.min((nth + 1) * each, steps))
        return register("int32", first + nth * each + self.warp)

    def _attend(self, nth: ir.Expr, splits: ir.Expr) -> None:
        step, warps = self._first_step(nth, splits), self.config.warps
        page, next_page, *_ = pages = [register("int32") for _ in range(self.config.prefetch + 1)]
        self.k_words = [[self.k.registers(self.k_run) for _ in self.k_starts] for _ in range(2)]
        self.v_words = [[self.v.registers(self.v_run) for _ in self.v_starts] for _ in range(4)]
        self.scales = {
            name: [register("float32") for _ in range(4)]
            for name in "kv"
            if self.problem.scaling(name) == "row"
        }
        with when(step < self.stop):
            for ahead, held in enumerate(pages):
                assign(held, self._page(step + ahead * warps))
            if self.loads_ahead:
                self._load_k(step, page)
                self._load_v(step, page)
        with when(self.warp == 0):
            self._stage_queries()
        ptx.sync()

        self.top = [register("float32", T.float32(NO_KEY_YET)) for _ in range(2)]
        self.total = [register("float32", T.float32(0)) for _ in range(2)]
        self.v_unit = register("float32", T.float32(MIN_SCALE))  # the largest row scale of v so far
        self.sums = [[register("float32", T.float32(0)) for _ in range(4)] for _ in range(self.columns // 8)]
        with T.While(step < self.stop):
            later_page, has_next = bind(self._page(step + len(pages) * warps)), step + warps < self.stop
            self._prefetch(step + self.config.prefetch * warps, pages[-1])
            if not self.loads_ahead:
                self._load_scales(step, page)
            logits = self._logits(step, page)
            weights = self._weights(logits)
            if self.loads_ahead:
                with when(has_next):
                    self._load_k(step + warps, next_page)
            self._add_values(weights, step, page)
            if self.loads_ahead:
                with when(has_next):
                    self._load_v(step + warps, next_page)
            for held, later in zip(pages, [*pages[1:], later_page], strict=True):
                assign(held, later)
            assign(step, step + warps)
        self._share()

    def _page(self, step: ir.Expr) -> ir.Expr:
        return self.sequences.page(self.tile.sequence, T.min(step, self.stop - 1) * _KEYS)

    def _row(self, step: ir.Expr, page: ir.Expr, slot: Any) -> ir.Expr:
        """A key that no query of the tile sees may be NaN, so another is read in its place."""
        key = T.min(T.max(step * _KEYS + slot, self.begin), self.end - 1)
        return bind(self.sequences.key_row(page, key, self.tile.kv_head))

    def _own_slots(self) -> list[Any]:
        """The keys of a step whose weights a lane holds."""
        return [self.lane % 4 * 2 + each for each in (0, 1, 8, 9)]

    def _prefetch(self, step: ir.Expr, page: ir.Expr) -> None:
        with when(step < self.stop):
            row = self._row(step, page, self.lane % _KEYS)
            for half, (name, operand) in enumerate((("k", self.k), ("v", self.v))):
                with when(self.lane // _KEYS == half):
                    for column in range(0, self.problem.width, 128 // operand.item_bytes):
                        emit(
                            "prefetch.global.L2",
                            self.tensors[name].ptr_to([offset(row, self.problem.width, column)]),
                        )
                    if self.problem.scaling(name) == "row":
                        emit("prefetch.global.L2", self.tensors[f"{name}_scale"].ptr_to([row]))

    def _load_scales(self, step: ir.Expr, page: ir.Expr) -> None:
        rows = [self._row(step, page, slot) for slot in self._own_slots()] if self.scales else []
        for name, registers in self.scales.items():
            for held, row in zip(registers, rows, strict=True):
                assign(held, self.sequences.scale(name, row))

    def _load_k(self, step: ir.Expr, page: ir.Expr, only: int | None = None) -> None:
        for half, runs in enumerate(self.k_words):
            row = self._row(step, page, 8 * half + self.lane // 4)
            for nth in range(len(runs)) if only is None else [only]:
                self.k.read(
                    runs[nth], self.tensors["k"], row, self.k_starts[nth] + self.lane % 4 * self.k_run
                )
        if only is None:
            self._load_scales(step, page)

    def _load_v(self, step: ir.Expr, page: ir.Expr, only: int | None = None) -> None:
        for slot, runs in zip(self._own_slots(), self.v_words, strict=True):
            row, first = self._row(step, page, slot), self.tile.first_column + self.lane // 4 * self.v_run
            for nth in range(len(runs)) if only is None else [only]:
                self.v.read(runs[nth], self.tensors["v"], row, first + self.v_starts[nth])

    def _stage_queries(self) -> None:
        """One warp writes q's fragments, each row times a power of two that suits float16."""
        tile, width, halves = self.tile, self.problem.width, []
        columns = [start + self.lane % 4 * self.k_run for start in self.k_starts]
        for own in (self.lane // 4, self.lane // 4 + 8):
            row = bind(
                self.sequences.query_row(
                    tile.sequence, tile.kv_head, tile.first_row + T.min(own, tile.rows - 1)
                )
            )
            runs = [self.q.registers(self.k_run) for _ in columns]
            for words, column in zip(runs, columns, strict=True):
                self.q.read(words, self.tensors["q"], row, column)
            halves.append((own, runs, self.sequences.scale("q", row)))
        tensor_scale = self.sequences.scale("k", 0) if "k" not in self.scales else T.float32(1)
        for half, (own, runs, scale) in enumerate(halves):
            values = [
                bind(T.Select(column + nth < width, value, T.float32(0)))
                for words, column in zip(runs, columns, strict=True)
                for nth, value in enumerate(self.q.values(words))
            ]
            factor = T.float32(self.problem.logit_scale) * scale * tensor_scale
            if self.k.dtype == "float16":
                largest = T.max(
                    across_quad(tree(T.max, [T.abs(each) for each in values]), T.max), T.float32(2.0**-100)
                )
                exponent = bind(T.min(T.reinterpret("uint32", largest) >> 23, T.uint32(254)))
                up, down = (
                    T.reinterpret("float32", each << 23)
                    for each in (T.uint32(268) - exponent, exponent - T.uint32(14))
                )
                values, factor = [value * up for value in values], factor * down
            with when(self.lane % 4 == 0):
                assign(self.row_factors[own], factor)
            for term, pairs in enumerate(split(values, self.k.dtype, self.q_terms)):
                for nth, pair in enumerate(pairs):
                    assign(self.fragments[nth // 2, term, self.lane, nth % 2 * 2 + half], pair)

    def _multiply(self, dtype: str, sums: list[ir.Expr], a: Terms, b: Terms) -> None:
        for left, right in _products(len(a), len(b)):
            emit(mma.instruction(dtype, dtype), *sums, *a[left], *b[right], *sums)

    def _logits(self, step: ir.Expr, page: ir.Expr) -> list[list[ir.Expr]]:
        """For each of a lane's two rows, those of its own four keys."""
        scores = [[register("float32", T.float32(0)) for _ in range(4)] for _ in range(2)]
        for run in range(len(self.k_starts)):
            if not self.loads_ahead:
                self._load_k(step, page, only=run)
            keys = [self.k.pairs(runs[run]) for runs in self.k_words]
            for nth in range(self.k_run // 4):
                queries = [[register("uint32") for _ in range(4)] for _ in range(self.q_terms)]
                for term, words in enumerate(queries):
                    mma.load_words(
                        "shared",
                        words,
                        self.fragments.ptr_to([run * self.k_run // 4 + nth, term, self.lane, 0]),
                    )
                for sums, terms in zip(scores, keys, strict=True):
                    self._multiply(
                        self.k.dtype, sums, queries, [pairs[2 * nth : 2 * nth + 2] for pairs in terms]
                    )
        logits: list[list[ir.Expr]] = [[], []]
        for half, row in enumerate((self.lane // 4, self.lane // 4 + 8)):
            (begin, end), factor = self._visible(row), bind(self.row_factors[row])
            for nth, slot in enumerate(self._own_slots()):
                logit, key = scores[nth // 2][2 * half + nth % 2] * factor, step * _KEYS + slot
                logit = logit * self.scales["k"][nth] if "k" in self.scales else logit
                logit = capped(logit, self.problem.largest_logit) if self.problem.softcap else logit
                logits[half].append(bind(T.Select(tirx.all(key >= begin, key < end), logit, MINUS_INFINITY)))
        return logits

    def _weights(self, logits: list[list[ir.Expr]]) -> Terms:
        """As mma's A, times v's row scales. It also brings the sums so far to their unit."""
        factors, growth = [T.float32(_HEADROOM)] * 4, T.float32(1)
        if scales := self.scales.get("v"):
            unit = bind(T.max(self.v_unit, across_quad(tree(T.max, [T.abs(each) for each in scales]), T.max)))
            inverse = reciprocal(unit)
            growth = bind(T.Select(unit > self.v_unit, self.v_unit * inverse, T.float32(1)))
            factors = [bind(each * inverse) * T.float32(_HEADROOM) for each in scales]
            assign(self.v_unit, unit)
        weights, rescales = [], []
        for own, top, total in zip(logits, self.top, self.total, strict=True):
            new_top = bind(T.max(top, across_quad(tree(T.max, own), T.max)))
            rescale, raised = exp2(top - new_top), [exp2(logit - new_top) for logit in own]
            assign(top, new_top)
            assign(total, total * rescale + tree(operator.add, raised))
            weights.append([bind(each) for each in map(operator.mul, raised, factors)])
            rescales.append(bind(rescale * growth))
        with when(ptx.in_any_lane(tirx.any(*(each != T.float32(1) for each in rescales)))):
            for sums, index in itertools.product(self.sums, range(4)):
                assign(sums[index], sums[index] * rescales[index // 2])
        upper, lower = weights
        terms = max(self.v.terms, 1 if self.q.format else 2)  # a float32 query asks for more than 16 bits
        return split([*upper[:2], *lower[:2], *upper[2:], *lower[2:]], self.v.dtype, terms)

    def _add_values(self, weights: Terms, step: ir.Expr, page: ir.Expr) -> None:
        for run in range(len(self.v_starts)):
            if not self.loads_ahead:
                self._load_v(step, page, only=run)
            per_word = 4 // self.v.item_bytes
            for word in range(self.v_run // per_word):
                words = [runs[run][word : word + 1] for runs in self.v_words]
                low, high = self.v.pairs_across(*words[:2]), self.v.pairs_across(*words[2:])
                for nth in range(per_word):
                    values = [[first[nth], second[nth]] for first, second in zip(low, high, strict=True)]
                    self._multiply(
                        self.v.dtype, self.sums[run * self.v_run + word * per_word + nth], weights, values
                    )

    def _share(self) -> None:
        """A warp puts its rows in shared memory."""
        unit = self.v_unit if "v" in self.scales else self.sequences.scale("v", 0)
        for half, row in enumerate((self.lane // 4, self.lane // 4 + 8)):
            total = across_quad(self.total[half], operator.add)
            with when(row < self.tile.rows):
                for nth, sums in enumerate(self.sums):
                    for second in (0, 1):
                        column = (
                            self.v_starts[nth // self.v_run]
                            + (self.lane % 4 * 2 + second) * self.v_run
                            + nth % self.v_run
                        )
                        assign(
                            self.shares[self.warp, row, column],
                            bind(sums[2 * half + second] * T.float32(1 / _HEADROOM)) * unit,
                        )
                with when(self.lane % 4 == 0):
                    assign(self.shares[self.warp, row, self.columns], self.top[half])
                    assign(self.shares[self.warp, row, self.columns + 1], total)

    def _merge_warps(self, block: ir.Expr, splits: ir.Expr) -> None:
        shares, columns, partials = self.shares, self.columns, self.tensors["partials"]
        element = register("int32", self.thread)
        with T.While(element < self.tile.rows * columns):
            row, column = bind(element // columns), bind(element % columns)
            warps = range(self.config.warps)
            whole = merged(
                [
                    Partial(shares[w, row, columns], shares[w, row, columns + 1], [shares[w, row, column]])
                    for w in warps
                ]
            )

            def keep_for_the_merge() -> None:
                assign(partials[self.tiles.partial_index(block, row, column)], whole.sums[0])
                with when(column < 2):
                    value = T.Select(column == 0, whole.top, whole.total)
                    assign(partials[self.tiles.partial_index(block, row, columns + column)], value)

            ptx.either(
                splits > 1, keep_for_the_merge, lambda: self.tiles.store(self.tile, row, column, whole)
            )
            assign(element, element + self.config.warps * WARP)
