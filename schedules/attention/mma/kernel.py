"""Attention by mma, for few queries. k and v are cast in registers.

Each warp keeps a softmax of its own, over steps of 16 keys. A block's warps are merged at the end.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T
from tvm.target import Target

from ....intrinsics import mma, ptx
from ....intrinsics.floats import exp2, reciprocal
from ....intrinsics.mma import ROWS
from ....intrinsics.ptx import WARP, assign, bind, emit, named, register, when
from ....intrinsics.tma import SHARED_MEMORY_BYTES
from ....lowering.targets import compute_capability, has_dependent_launch
from ....numerics.scaling import MIN_SCALE
from ...core.loads import gpu_load
from ...core.tensors import Tensors
from ...core.variant import Variant, function
from ..problem import NO_KEY_YET, AttentionProblem
from ..sequences import gpu_sequences
from ..softmax import MINUS_INFINITY, across_quad, capped, in_base_2, tree
from .loader import KEYS, Layout, Loader, PipelinedLoader, Steps, own_slots, prefetch
from .operands import Operand, Terms, split
from .queries import Queries
from .tiles import MOST_SPLIT_BLOCKS, MOST_SPLITS, QUAD, Partial, PartialRow, Tiles, merged

_LEAST_SHARED_BYTES = 99 * 1024  # any GPU from sm_80 on gives a block this much
_RESERVED_BYTES = 1024  # the driver keeps this much for each block
_HEADROOM = 2.0**14  # puts the largest weight high in float16's range


@dataclass(frozen=True)
class Config:
    warps: int = 4
    blocks_per_sm: int = 2  # the splits aim for this many, which share the SM's shared memory
    # The stages of each warp, if they fit. Leaving room for a further block is slower: a dependent
    # launch then puts three blocks on some SMs, and one on others.
    stages: int = 5
    prefetch: int = 2  # steps that a warp asks for in L2 while the kernel before ends


def configs(capability: int) -> Iterator[Config]:
    """Eight warps may need more shared memory than other cards give a block."""
    shapes = [(4, 2), (2, 4), (4, 3), *[(8, 1)] * (capability == 90)]
    return (Config(*shape, stages) for shape in shapes for stages in (3, 5))


def variant(problem: AttentionProblem, config: Config, target: Target, sm_count: int) -> Variant:
    capability, dependent_launch = compute_capability(target), has_dependent_launch(target)

    def build(tensors: Tensors) -> tirx.PrimFunc:
        kernel = _Kernel(problem, config, capability, tensors)
        splits = kernel.splits(sm_count)
        merge = function(lambda: kernel.tiles.emit_merge(splits, dependent_launch))
        attend = function(lambda: kernel.emit(splits, dependent_launch))
        return tirx.PrimFunc([], tirx.SeqStmt([attend.body, tirx.IfThenElse(splits > 1, merge.body, None)]))

    dtype = Operand(problem.format("k"), problem.width, capability).dtype
    return Variant(
        f"attention_mma {ROWS}x{config.warps * KEYS}, keys split",
        mma.short_name(mma.instruction(dtype, dtype)),
        build,
        family="attention_mma",
        knobs=asdict(config),
        dependent_launch=dependent_launch,
    )


def _products(a: int, b: int) -> list[tuple[int, int]]:
    """The pairs of terms that matter to a float32, the smallest first."""
    pairs = itertools.product(range(a), range(b))
    return sorted((pair for pair in pairs if sum(pair) < 3), key=sum, reverse=True)


class _Kernel:
    def __init__(self, problem: AttentionProblem, config: Config, capability: int, tensors: Tensors) -> None:
        self.problem, self.config, self.capability, self.tensors = problem, config, capability, tensors
        self.sequences = gpu_sequences(problem, tensors)
        self.tiles, self.layout = Tiles(self.sequences), Layout(problem, capability)
        self.queries, self.columns = Queries(self.sequences, self.layout, capability), self.tiles.columns
        self.k, self.v = self.layout.operands.values()
        self.stages = self._fitting_stages() if self.layout.is_aligned else 0

    def _fitting_stages(self) -> int:
        """The stages that fit. Fewer blocks share an SM where each would have less than two."""
        whole = SHARED_MEMORY_BYTES if self.capability == 90 else _LEAST_SHARED_BYTES
        shared, alone = (
            (whole // blocks - self.queries.shared_bytes - _RESERVED_BYTES)
            // (self.config.warps * self.layout.stage_bytes)
            for blocks in (self.config.blocks_per_sm, 1)
        )
        return min(self.config.stages, shared) if shared >= 2 else min(alone, 2)

    def splits(self, sm_count: int) -> ir.Expr:
        """The keys are split as often as fills the card, as long as each warp still has a step."""
        keys = T.min(self.sequences.most_keys, self.problem.window or self.sequences.most_keys)
        room = T.truncdiv(min(MOST_SPLIT_BLOCKS, sm_count * self.config.blocks_per_sm), self.tiles.count)
        return T.max(T.min(T.min(room, keys // (self.config.warps * KEYS)), MOST_SPLITS), 1)

    def emit(self, splits: ir.Expr, dependent_launch: bool) -> None:
        is_lean = self.stages and self.k.terms == self.v.terms == 1
        ptx.enter_device(self.config.blocks_per_sm if is_lean and self.problem.width <= 128 else 1)
        self.index, self.split = map(named, ("tile", "split"), T.cta_id([self.tiles.count, splits]))
        self.thread = named("thread", T.thread_id([self.config.warps * WARP]))
        self.warp, self.lane = ptx.warp_uniform(self.thread // WARP), self.thread % WARP
        pool = SMEMPool()
        self.queries.allocate(pool, self.lane)
        start = pool.offset
        self.stage_buffers = pool.alloc(
            (self.config.warps, self.stages * self.layout.stage_bytes or 1), "uint8", align=128
        )
        pool.move_base_to(start)
        self.shares = pool.alloc((self.config.warps, ROWS, self.columns + QUAD), "float32", align=16)
        pool.commit()
        turn, stride = bind(self.split * self.config.warps + self.warp), splits * self.config.warps
        if dependent_launch:
            if self.problem.page_tokens:
                self._warm_l2(turn, stride)
            emit("griddepcontrol.wait")
            emit("griddepcontrol.launch_dependents")
        self.tile = self.tiles.at(self.index, self.lane)
        with when(self.tile.rows > 0):
            self._attend(Steps(self.sequences, self.tile, turn, stride))
            ptx.sync()  # the shares lie over the stages
            self._share()
            ptx.sync()
            self._merge_warps(splits)

    def _warm_l2(self, turn: ir.Expr, stride: ir.Expr) -> None:
        """While the kernel before ends, it follows the table to a warp's first steps.

        What it reads may be out of date, so the loads bypass L1 and serve only to prefetch.
        """
        guess = replace(self.sequences, load=functools.partial(gpu_load, space="global.cg"))
        batch, kv_head = self.tiles.likely_sequence(self.index), self.tiles.kv_head(self.index)
        with when(tirx.all(self.lane < self.config.prefetch, guess.most_keys > 0)):
            emit("prefetch.global.L2", self.tensors["ends"].ptr_to([batch]))
            prefetch(self.layout, guess, batch, kv_head, turn + self.lane * stride)

    def _attend(self, steps: Steps) -> None:
        sequences, tile = self.sequences, self.tile
        self.loader = (
            PipelinedLoader(
                self.layout, steps, self.lane, self.stage_buffers.ptr_to([self.warp, 0]), self.stages
            )
            if self.stages
            else Loader(self.layout, steps, self.lane)
        )
        self.queries.stage(tile, self.warp, self.config.warps)
        ptx.sync()

        self.top = [register("float32", T.float32(NO_KEY_YET)) for _ in range(2)]
        self.total = [register("float32", T.float32(0)) for _ in range(2)]
        self.v_unit = register("float32", T.float32(MIN_SCALE))  # the largest row scale of v so far
        self.sums = [[register("float32", T.float32(0)) for _ in range(4)] for _ in range(self.columns // 8)]
        bias_rows = [
            bind(tile.bias_row(sequences, self.lane // 4 + half)) for half in (0, 8) if self.problem.bias
        ]
        step = register("int32", steps.first)
        with T.While(step < steps.stop):
            keys = [step * KEYS + slot for slot in own_slots(self.lane)]
            biases = [[sequences.bias(tile.sequence, row, key) for key in keys] for row in bias_rows]
            self.loader.acquire(step)
            self.scales = {name: self.loader.scales(name) for name in self.layout.scaled}
            self._add_values(self._weights(self._logits(keys, biases)))
            self.loader.release()
            assign(step, step + steps.stride)

    def _multiply(self, dtype: str, sums: list[ir.Expr], a: Terms, b: Terms) -> None:
        for left, right in _products(len(a), len(b)):
            emit(mma.instruction(dtype, dtype), *sums, *a[left], *b[right], *sums)

    def _logits(self, keys: list[ir.Expr], biases: list[list[ir.Expr]]) -> list[list[ir.Expr]]:
        """The logits of a lane's own four keys, for each of its two rows."""
        scores, run = (
            [[register("float32", T.float32(0)) for _ in range(4)] for _ in range(2)],
            self.layout.runs["k"],
        )
        for start in self.layout.starts["k"]:
            column = start + self.lane % 4 * run
            halves = [self.k.pairs(self.loader.read("k", half + self.lane // 4, column)) for half in (0, 8)]
            for nth in range(run // 4):
                queries = self.queries.fragment(start // 16 + nth)
                for sums, terms in zip(scores, halves, strict=True):
                    self._multiply(
                        self.k.dtype, sums, queries, [pairs[2 * nth : 2 * nth + 2] for pairs in terms]
                    )
        logits: list[list[ir.Expr]] = [[], []]
        for half, row in enumerate((self.lane // 4, self.lane // 4 + 8)):
            (begin, end), factor = self.tile.visible(self.sequences, row), bind(self.queries.factors[row])
            for nth, key in enumerate(keys):
                logit = scores[nth // 2][2 * half + nth % 2] * factor
                logit = logit * self.scales["k"][nth] if "k" in self.scales else logit
                logit = capped(logit, self.problem.largest_logit) if self.problem.softcap else logit
                logit = logit + in_base_2(biases[half][nth]) if biases else logit
                logits[half].append(bind(T.Select(tirx.all(key >= begin, key < end), logit, MINUS_INFINITY)))
        return logits

    def _weights(self, logits: list[list[ir.Expr]]) -> Terms:
        """Gives the weights times v's row scales, as mma's A. It also rescales the sums so far."""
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
        terms = max(
            self.v.terms, 1 if self.problem.format("q") else 2
        )  # a float32 query asks for more than 16 bits
        return split([*upper[:2], *lower[:2], *upper[2:], *lower[2:]], self.v.dtype, terms)

    def _add_values(self, weights: Terms) -> None:
        run, per_word = self.layout.runs["v"], 4 // self.v.item_bytes
        for start in self.layout.starts["v"]:
            rows = [
                self.loader.read("v", slot, start + self.lane // 4 * run) for slot in own_slots(self.lane)
            ]
            for word in range(run // per_word):
                words = [row[word : word + 1] for row in rows]
                low, high = self.v.pairs_across(*words[:2]), self.v.pairs_across(*words[2:])
                for nth in range(per_word):
                    values = [[first[nth], second[nth]] for first, second in zip(low, high, strict=True)]
                    self._multiply(
                        self.v.dtype, self.sums[start // 8 + word * per_word + nth], weights, values
                    )

    def _share_of(self, warp: Any, row: ir.Expr) -> PartialRow:
        return PartialRow("shared", lambda at: self.shares.ptr_to([warp, row, at]))

    def _share(self) -> None:
        """A warp puts its rows in shared memory."""
        unit = self.v_unit if "v" in self.layout.scaled else self.sequences.scale("v", 0)
        run = self.layout.runs["v"]
        for half, row in enumerate((self.lane // 4, self.lane // 4 + 8)):
            total = across_quad(self.total[half], operator.add)
            with when(row < self.tile.rows):
                for start, second, nth in itertools.product(
                    self.layout.starts["v"], (0, 1), range(0, run, QUAD)
                ):
                    sums = [each[2 * half + second] for each in self.sums[start // 8 + nth :][:QUAD]]
                    sums = [bind(each * T.float32(1 / _HEADROOM)) * unit for each in sums]
                    column = start + (self.lane % 4 * 2 + second) * run + nth
                    self._share_of(self.warp, row).write(column, Partial(self.top[half], total, sums))

    def _merge_warps(self, splits: ir.Expr) -> None:
        quads, quad = self.columns // QUAD, register("int32", self.thread)
        with T.While(quad < self.tile.rows * quads):
            row, column = bind(quad // quads), bind(quad % quads * QUAD)
            whole = merged([self._share_of(warp, row).read(column) for warp in range(self.config.warps)])
            ptx.either(
                splits > 1,
                lambda: self.tiles.kept(self.index, self.split, row).write(column, whole),
                lambda: self.tiles.store(self.tile, row, column, whole),
            )
            assign(quad, quad + self.config.warps * WARP)
