"""Quantization to e4m3 or e5m2 within rows, in one pass: the values wait in registers for their scale.

The values may be those of a formula, such as a normalization or a gated activation.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.mma import store_words
from ...intrinsics.ptx import WARP, assign, bind, emit, register, when
from ...lowering.paths import FP8_CAPABILITY
from ...numerics.formats import NATIVE
from ..core.formula import GPU_OPERATIONS, Formula, Source, Step
from ..core.matrix import scale_value
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, function
from .problem import Quantization

LANES = 8
_MOST_THREADS, _MOST_VECTORS = 1024, 4
_SEGMENT_THREADS = 128

Combine = Callable[[ir.Expr, ir.Expr], ir.Expr]


@dataclass(frozen=True)
class Config:
    threads: int
    vectors: int  # for each thread

    @property
    def span(self) -> int:
        return self.threads * self.vectors * LANES


def _needs_whole_rows(op: Quantization) -> bool:
    return op.encoding.block[1] is None or bool(op.prologue and op.prologue.spans_rows)


def decline(op: Quantization, capability: int) -> str:
    height, width = op.encoding.block
    if capability < FP8_CAPABILITY:
        return f"no instruction casts to FP8 before sm_{FP8_CAPABILITY}"
    if op.encoding.format not in NATIVE:
        return f"no instruction casts to {op.encoding.format.name}"
    if height != 1 or width not in (None, *(LANES << power for power in range(6))):
        return "one pass needs a scale for each row, or for 8, 16, 32, 64, 128 or 256 values of a row"
    if op.k % LANES or not op.k:
        return f"one pass needs K to be a multiple of {LANES}"
    if _needs_whole_rows(op) and op.k > (most := Config(_MOST_THREADS, _MOST_VECTORS).span):
        return f"a row of more than {most} values does not fit in registers"
    return ""


def configs(op: Quantization) -> Iterator[Config]:
    """The one with the most threads comes first."""
    for vectors in range(1, _MOST_VECTORS + 1):
        threads = ceil_div(op.k, vectors * LANES * WARP) * WARP
        if not _needs_whole_rows(op):
            threads = min(threads, _SEGMENT_THREADS)
        if threads <= _MOST_THREADS and (vectors - 1) * threads * LANES < op.k:
            yield Config(threads, vectors)


def variant(op: Quantization, config: Config, dependent_launch: bool) -> Variant:
    return Variant(
        f"cuda_quantize_rows, {config.threads} threads x {config.vectors * LANES} values",
        "cvt.rn.satfinite",
        lambda tensors: function(lambda: _Kernel(op, config, tensors).emit(dependent_launch)),
        dependent_launch=dependent_launch,
        family="cuda_quantize_rows",
        knobs=asdict(config),
    )


def variants(op: Quantization, sm_count: int, dependent_launch: bool) -> list[Variant]:
    """With few rows the time is that of one thread's work, and with many that of the memory."""
    first, *others = configs(op)
    few = variant(op, first, dependent_launch).up_to(sm_count)
    best = (1, 2, 4) if _needs_whole_rows(op) else (1, 2)
    many = [config for config in (first, *others) if config.vectors in best][-1]
    return [few] * (many != first) + [variant(op, many, dependent_launch)]


def _largest(values: list[ir.Expr]) -> ir.Expr:
    return functools.reduce(floats.maximum, (T.abs(value) for value in values))


class _Kernel:
    def __init__(self, op: Quantization, config: Config, tensors: Tensors) -> None:
        self.op, self.config, self.tensors = op, config, tensors

    def emit(self, dependent_launch: bool) -> None:
        op, config, segments = self.op, self.config, ceil_div(self.op.k, self.config.span)
        ptx.enter_device()
        block = ptx.named("block", T.cta_id([self.tensors.m * segments]))
        self.thread = ptx.named("thread", T.thread_id([config.threads]))
        self.row, first = block // segments, block % segments * config.span + self.thread * LANES
        self.columns = [first + nth * config.threads * LANES for nth in range(config.vectors)]
        if dependent_launch:
            ptx.wait_for_kernel_before()

        plain = Formula((Step("load", op.x_dtype, source=Source("x", op.x_dtype, op.k)),))
        values, width = self._evaluate(op.prologue or plain), op.encoding.block[1]
        vectors = [values[start : start + LANES] for start in range(0, len(values), LANES)]
        for column, vector in zip(self.columns, vectors if op.keeps_values else (), strict=False):
            with when(column < op.k):
                floats.store(self.tensors["values"], offset(self.row, op.k, column), vector)
        if width is None:
            self._encode(values, self._along_row(_largest(values), floats.maximum), self.columns)
            return
        for column, vector in zip(self.columns, vectors, strict=True):
            self._encode(vector, ptx.among_lanes(_largest(vector), floats.maximum, width // LANES), [column])

    def _load(self, step: Step) -> list[ir.Expr]:
        """Past the end of the row it repeats the last vector, which changes no maximum."""
        assert step.source
        if step.source.width == 1:
            return floats.load(self.tensors[step.source.name], step.source.index(self.row, 0))
        buffer, starts = (
            self.tensors[step.source.name],
            (T.min(at, self.op.k - LANES) for at in self.columns),
        )
        indices = (step.source.index(self.row, step.start + start) for start in starts)
        return [value for index in indices for value in floats.load(buffer, index, LANES)]

    def _evaluate(self, formula: Formula) -> list[ir.Expr]:
        """Each step has a value for each of the thread's elements, or one for them all."""
        done = {index: self._load(step) for index, step in enumerate(formula.steps) if step.source}
        for index, step in enumerate(formula.steps):
            args = [done[arg] for arg in step.args]
            if step.op == "mean":
                done[index] = [bind(step.rounded(self._sum(args[0]) / T.float32(self.op.k)))]
            elif not step.source:
                elements = range(max(map(len, args), default=1))
                done[index] = [
                    bind(step.apply([arg[nth % len(arg)] for arg in args], GPU_OPERATIONS))
                    for nth in elements
                ]
        return done[len(formula.steps) - 1]

    def _sum(self, values: list[ir.Expr]) -> ir.Expr:
        shares = (
            T.Select(column < self.op.k, functools.reduce(operator.add, values[nth * LANES :][:LANES]), 0.0)
            for nth, column in enumerate(self.columns)
        )
        return self._along_row(bind(functools.reduce(operator.add, shares)), operator.add)

    def _along_row(self, value: ir.Expr, combine: Combine) -> ir.Expr:
        """Zero must change nothing when it is combined."""
        value, warps, lane = (
            ptx.among_lanes(value, combine, WARP),
            self.config.threads // WARP,
            self.thread % WARP,
        )
        if warps == 1:
            return value
        of_warps, lanes = T.alloc_shared((warps,), "float32"), 1 << (warps - 1).bit_length()
        with when(lane == 0):
            assign(of_warps[self.thread // WARP], value)
        ptx.sync()
        mine = T.Select(lane % lanes < warps, of_warps[T.min(lane % lanes, warps - 1)], T.float32(0))
        return ptx.among_lanes(bind(mine), combine, lanes)

    def _encode(self, values: list[ir.Expr], largest: ir.Expr, columns: list[ir.Expr]) -> None:
        """Of values that share a scale."""
        op, encoding = self.op, self.op.encoding
        stored = bind(op.stored_scale(T.reinterpret("uint32", largest)))
        down, across = encoding.block_of(self.row, columns[0])
        with when(tirx.all(columns[0] % (encoding.block[1] or op.k) == 0, columns[0] < op.k)):
            assign(self.tensors["data_scale"][offset(down, encoding.grid(1, op.k)[1], across)], stored)
        quotients = floats.divide_all(values, bind(scale_value(stored, encoding)))
        pairs = [register("uint16") for _ in quotients[::2]]
        for pair, low, high in zip(pairs, quotients[::2], quotients[1::2], strict=True):
            emit(f"cvt.rn.satfinite.{ptx.PTX_TYPES[encoding.format.name]}x2.f32", pair, high, low)
        words = [register("uint32") for _ in pairs[::2]]
        for word, low, high in zip(words, pairs[::2], pairs[1::2], strict=True):
            emit("mov.b32", word, low, high)
        for nth, column in enumerate(columns):
            with when(column < op.k):
                pointer = self.tensors["data"].ptr_to([offset(self.row, op.k, column)])
                store_words("global", pointer, words[2 * nth : 2 * nth + 2])
