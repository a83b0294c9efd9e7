"""A warpgroup that attends with 64 queries.

The tensor cores add FP8 products in about 14 bits, so each tile of those with v is promoted to float32.
"""

import operator
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import floats, ptx, wgmma
from ....intrinsics.layouts import SWIZZLE_BYTES, accumulator_position
from ....intrinsics.mma import store_words
from ....intrinsics.ptx import WARP, WARPGROUP, assign, bind, emit, register, when
from ....numerics.formats import E4M3
from ...core.tensors import offset
from ...sm90.accumulator import Accumulator, Steps
from ..sequences import Sequences
from ..softmax import NAN, normalizer
from . import staging
from .config import MOST_PROMOTED, TILE_M, Config
from .online_softmax import OnlineSoftmax, Rows, Scores, Step, rescale
from .operands import dtype_of, element_bytes, has_row_scales, in_fp8, padded_width, tile_keys
from .scheduler import WorkTile
from .stages import ONES_ROWS, Stages

_FIRST_TURN_BARRIER = 2
_LEAST_FACTOR = 2.0**-100  # so that a masked score stays minus infinity


def _promote(sums: list[ir.Expr], product: list[ir.Expr], shares: Rows) -> None:
    for nth, (total, value) in enumerate(zip(sums, product, strict=False)):
        assign(total, total + value * shares[nth // 2 % 2])


class Consumer:
    def __init__(
        self, sequences: Sequences, config: Config, stages: Stages, thread: ir.Expr, warp: ir.Expr
    ) -> None:
        self.sequences, self.config, self.stages, problem = sequences, config, stages, sequences.problem
        self.problem, self.in_fp8, self.keys = problem, in_fp8(problem), tile_keys(problem)
        self.thread, self.lane, self.nth = thread, thread % WARP, warp // (WARPGROUP // WARP)
        self.starts = {
            name: wgmma.position(tiles.ptr_to([0, 0, 0, 0])) for name, tiles in stages.tiles.items()
        }
        self.weights_dtype, width = (
            E4M3.name if self.in_fp8 else dtype_of(problem, "v"),
            padded_width(problem),
        )
        self.scores = self._new_scores()
        self.product = self._new_product(min(width, MOST_PROMOTED) if self.in_fp8 else width)
        self.sums = wgmma.registers(width) if self.in_fp8 else self.product.values
        self.weights = [register("uint32") for _ in range(self.keys * element_bytes(problem) // 8)]
        self.shares = [register("float32"), register("float32")]
        with when(self.nth == 1):
            self._pass_turn()

    def attend(self, tile: WorkTile) -> None:
        self.tile, self.first_query = tile, tile.first_query + self.nth * wgmma.ROWS
        self.softmax, self.factors = OnlineSoftmax(self.problem, self.in_fp8), self._factors()
        for value in self.sums:
            assign(value, T.float32(0))
        self.stages.wait("q")
        (self._overlapped_loop if self.config.overlaps else self._plain_loop)()
        self._store()

    def _take_turn(self) -> None:
        if self.config.takes_turns:
            emit("bar.sync", T.Cast("uint32", _FIRST_TURN_BARRIER + self.nth), T.uint32(2 * WARPGROUP))

    def _pass_turn(self) -> None:
        if self.config.takes_turns:
            barrier = _FIRST_TURN_BARRIER + (self.nth + 1) % 2
            emit("bar.arrive", T.Cast("uint32", barrier), T.uint32(2 * WARPGROUP))

    def _release(self, name: str) -> None:
        self.stages.release(name, self.lane)

    def _plain_loop(self) -> None:
        key_tile = register("int32", T.int32(0))
        with T.While(key_tile < self.tile.key_tiles):
            self.stages.wait("k")
            if self.config.pairs:
                ptx.either(
                    self._starts_pair(key_tile), lambda: self._pair(key_tile), lambda: self._single(key_tile)
                )
            else:
                self._single(key_tile)
        self._release("q")

    def _single(self, key_tile: ir.Expr) -> None:
        self._issue_scores(self.scores)
        self.stages.wait("v")
        wgmma.wait(self.scores.values)
        scores, step = self._logits(key_tile)
        self._take_turn()
        self._exponentiate(scores, step)
        self._hold_weights(scores, step)
        if not self.in_fp8:
            rescale(self.sums, step.rescales)
        self._issue_product(0)
        self._pass_turn()
        if self.in_fp8:
            rescale(self.sums, step.rescales)
        self._finish_products()
        assign(key_tile, key_tile + 1)

    def _starts_pair(self, key_tile: ir.Expr) -> ir.Expr:
        """Whether all the block's queries see this tile and the next whole, unbiased and at common scales."""
        tile, stages, end = self.tile, self.stages, self.tile.end - key_tile * self.keys
        least, most = self._seen_by_all(tile.first_query, TILE_M)
        most = T.min(most, tile.sequence.unbiased) if self.problem.bias else most
        is_pair = bind(tirx.all(end - 2 * self.keys >= least, end <= most))
        if has_row_scales(self.problem):
            with when(is_pair):
                stages.wait("k", ahead=1)
                own, other = (stages.units(ahead) for ahead in (0, 1))
                assign(is_pair, ptx.in_any_lane(tirx.all(*map(operator.eq, own, other))))
        return is_pair

    def _pair(self, key_tile: ir.Expr) -> None:
        """Two tiles with one softmax and one promotion. The tensor cores also add up their weights."""
        stages, factors, v_unit = self.stages, self.factors, T.float32(1)
        if has_row_scales(self.problem):
            v_unit, k_unit = stages.units(0)
            factors = [each * k_unit for each in factors]
        else:
            stages.wait("k", ahead=1)
        halves = [self._new_scores() for _ in range(2)]
        for ahead, half in enumerate(halves):
            self._issue_scores(half, ahead)
        scores, largest = [Scores(self.problem, half.values, factors) for half in halves], []
        for ahead, (half, own) in enumerate(zip(halves, scores, strict=True)):
            stages.wait("v", ahead)
            wgmma.wait(half.values, pending=1 - ahead)
            own.cap()
            largest.append(own.largest_logits())
        for _ in halves:
            self._release("k")
        step = self.softmax.step([T.max(*each) for each in zip(*largest, strict=True)])
        self._take_turn()
        product = self._new_product(2 * len(self.sums) + ONES_ROWS)
        for ahead, own in enumerate(scores):
            product.issue(self._product_steps(own.e4m3_weights(step.shifts), 0, ahead), keep_sums=ahead > 0)
        self._pass_turn()
        rescale(self.sums, step.rescales)
        wgmma.wait(product.values)
        for _ in halves:
            self._release("v")
        # Each of a row's four lanes has the whole total, and they add theirs up in the end.
        self.softmax.add(step, [each * T.float32(0.25) for each in product.values[-4::2]])
        _promote(self.sums, product.values, [bind(each * v_unit) for each in step.shares])
        assign(key_tile, key_tile + 2)

    def _overlapped_loop(self) -> None:
        self.stages.wait("k")
        self._issue_scores(self.scores)
        wgmma.wait(self.scores.values)
        scores, step = self._logits(0)
        self._exponentiate(scores, step)
        self._hold_weights(scores, step)
        with T.serial(1, self.tile.key_tiles, unroll=False) as key_tile:
            self.stages.wait("k")
            self._take_turn()
            self._issue_scores(self.scores)
            self.stages.wait("v")
            self._issue_product(0)
            self._pass_turn()
            wgmma.wait(self.scores.values, pending=1)
            scores, step = self._logits(key_tile)
            self._exponentiate(scores, step)
            # ptxas would move the wait for the product above the softmax. It cannot pass a branch that
            # depends on every weight, although that is never taken.
            with when(self.softmax.has_negative_total()):
                self.stages.wait("v")
            self._finish_products()
            self._hold_weights(scores, step)
            rescale(self.sums, step.rescales)
        self._release("q")
        self.stages.wait("v")
        self._issue_product(0)
        self._finish_products()

    def _finish_products(self) -> None:
        """Waits for the first product with v, which has been issued, and runs any others."""
        for first in range(0, len(self.sums), len(self.product.values)):
            if first:
                self._issue_product(first)
            wgmma.wait(self.product.values)
            if self.in_fp8:
                _promote(self.sums[first:], self.product.values, self.shares)
        self._release("v")

    def _new_scores(self) -> Accumulator:
        instruction = wgmma.instruction(self.keys, *(dtype_of(self.problem, name) for name in "qk"))
        return Accumulator(self.keys, instruction, False, self.thread)

    def _new_product(self, columns: int) -> Accumulator:
        """16-bit values are multiplied as they lie, with their width last."""
        instruction = wgmma.instruction(columns, self.weights_dtype, dtype_of(self.problem, "v"))
        panel_bytes = 0 if self.in_fp8 else self.keys * SWIZZLE_BYTES
        return Accumulator(columns, instruction, False, self.thread, transposed_panel_bytes=panel_bytes)

    def _issue_scores(self, scores: Accumulator, ahead: int = 0) -> None:
        q = self.stages.offset("q") + self.nth * (wgmma.ROWS * SWIZZLE_BYTES)
        k, steps = self.stages.offset("k", ahead), []
        for byte in range(0, self.problem.width * element_bytes(self.problem), wgmma.STEP_BYTES):
            panel, at = divmod(byte, SWIZZLE_BYTES)
            a = wgmma.descriptor(self.starts["q"], q + (panel * TILE_M * SWIZZLE_BYTES + at))
            steps.append(
                ([a], wgmma.advanced(self.starts["k"], k + (panel * self.keys * SWIZZLE_BYTES + at)))
            )
        scores.issue(steps, keep_sums=False)

    def _product_steps(self, weights: list[ir.Expr], first: int, ahead: int) -> Steps:
        """The steps of the product with v, for the sums from `first` on."""
        start = self.stages.offset("v", ahead) + 2 * first * SWIZZLE_BYTES
        step = wgmma.STEP_BYTES if self.in_fp8 else 16 * SWIZZLE_BYTES
        return [
            (weights[4 * nth : 4 * nth + 4], wgmma.advanced(self.starts["v"], start + nth * step))
            for nth in range(len(weights) // 4)
        ]

    def _issue_product(self, first: int) -> None:
        self.product.issue(self._product_steps(self.weights, first, 0), keep_sums=not self.in_fp8)

    def _queries(self) -> list[ir.Expr]:
        return [self.tile.first_query + accumulator_position(self.thread, index)[0] for index in (0, 2)]

    def _row(self, query: ir.Expr) -> ir.Expr:
        return bind((self.tile.sequence.first_query + T.max(query, 0)) * self.problem.heads + self.tile.head)

    def _factors(self) -> list[ir.Expr]:
        """A negative scale would turn the largest score into the least, so it gives NaN."""
        factor = T.float32(self.problem.logit_scale)
        if not self.problem.encodings:
            return [factor, factor]
        factor = factor if has_row_scales(self.problem) else factor * self.sequences.scale("k", 0)
        factors = [bind(factor * self.sequences.scale("q", self._row(query))) for query in self._queries()]
        return [
            bind(T.Select(each >= T.float32(0), T.max(each, T.float32(_LEAST_FACTOR)), NAN))
            for each in factors
        ]

    def _scale_columns(self, scores: Scores, start: int) -> None:
        pointer = self.stages.scales.ptr_to([self.stages.pipelines["k"].stage, start + self.lane % 4 * 4])
        scores.scale_columns(bind(T.cuda.cvta_generic_to_shared(pointer)))

    def _seen_by_all(self, first_query: ir.Expr, count: int) -> tuple[Any, Any]:
        """The last query has the latest first key, and the first query the earliest last one."""
        first, last = (
            self.sequences.visible(self.tile.sequence, first_query + nth) for nth in (0, count - 1)
        )
        return last[0], first[1]

    def _logits(self, key_tile: Any) -> tuple[Scores, Step]:
        scores = Scores(self.problem, self.scores.values, self.factors)
        first_key = bind(self.tile.end - (key_tile + 1) * self.keys)
        if has_row_scales(self.problem):
            self._scale_columns(scores, staging.K_SCALES)
        else:
            self._release("k")
        scores.cap()
        if self.problem.bias:
            self._add_bias(scores, first_key)
        self._mask(scores, first_key)
        return scores, self.softmax.step(scores.largest_logits())

    def _mask(self, scores: Scores, first_key: ir.Expr) -> None:
        begin, end = self._seen_by_all(self.first_query, wgmma.ROWS)
        edges = [(first_key < begin, operator.ge), (first_key + self.keys > end, operator.lt)]
        for nth, (is_crossed, is_seen) in enumerate(edges[: 1 + self.problem.is_causal]):
            with when(is_crossed):
                visible = [self.sequences.visible(self.tile.sequence, query) for query in self._queries()]
                scores.mask(is_seen, [each[nth] - first_key - self.lane % 4 * 2 for each in visible])

    def _add_bias(self, scores: Scores, first_key: ir.Expr) -> None:
        assert self.problem.bias
        sequence, own_key = self.tile.sequence, first_key + self.lane % 4 * 2
        with when(first_key + self.keys > sequence.unbiased):
            starts = [
                bind(self.sequences.bias_row(sequence, self.tile.head, T.max(query, 0)) + own_key)
                for query in self._queries()[: 1 + self.problem.bias.queries]
            ]
            scores.add_bias(self.sequences.tensors["bias"], starts, bind(sequence.unbiased - own_key))

    def _exponentiate(self, scores: Scores, step: Step) -> None:
        scores.exponentiate(step.shifts)
        self.softmax.add(step, scores.totals())

    def _hold_weights(self, scores: Scores, step: Step) -> None:
        """The scales of v came with k's stage, which is free after this."""
        shares = step.shares
        if has_row_scales(self.problem):
            self._scale_columns(scores, staging.V_RATIOS)
            if self.in_fp8:
                shares = [bind(each * self.stages.units(0)[0]) for each in shares]
            self._release("k")
        new = *scores.packed(self.weights_dtype), *shares
        for held, value in zip([*self.weights, *self.shares], new, strict=True):
            assign(held, value)

    def _store(self) -> None:
        # The shuffle makes the compiler work out the rows again, and not hold them all through the loop.
        self.tile = self.tile._replace(first_query=ptx.warp_uniform(self.tile.first_query))
        problem, tile, softmax = self.problem, self.tile, self.softmax
        unit = T.float32(1) if has_row_scales(problem) else self.sequences.scale("v", 0)
        for half, query in enumerate(self._queries()):
            factor = normalizer(
                self.sequences, tile.sequence, tile.head, softmax.top[half], softmax.total(half)
            )
            factor, start = bind(unit * factor), bind(offset(self._row(query), problem.width))
            stores = [
                (left, *store)
                for left in range(0, problem.width, 16)
                for store in self._pairs(
                    [self.sums[left // 2 + 2 * half + nth] * factor for nth in (0, 1, 4, 5)]
                )
            ]
            with when(query >= 0):
                for left, column, words in stores:
                    with when(left + column < problem.width):
                        store_words(
                            "global", self.sequences.tensors["out"].ptr_to([start + column + left]), words
                        )

    def _pairs(self, values: list[ir.Expr]) -> list[tuple[ir.Expr, list[ir.Expr]]]:
        """A lane's four of 16 columns, as pairs of words, each with its column.

        Two lanes trade halves of their 16-bit values, so that each store fills whole sectors.
        """
        words, lane, is_odd = floats.pack(values, self.problem.out_dtype), self.lane, self.lane % 2 == 1
        if self.problem.out_dtype == "float32":
            return [(8 * nth + lane % 4 * 2, words[2 * nth : 2 * nth + 2]) for nth in (0, 1)]
        other = ptx.exchange(T.Select(is_odd, words[0], words[1]), 1)
        pair = [bind(T.Select(is_odd, other, words[0])), bind(T.Select(is_odd, words[1], other))]
        return [(lane % 2 * 8 + lane % 4 // 2 * 4, pair)]
