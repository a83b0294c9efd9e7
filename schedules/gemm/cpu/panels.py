"""Many tokens on a CPU: a few weight rows are widened into the L1 cache, and meet transposed activations."""

from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics.ptx import assign, when
from ...core.matrix import Matrix
from ...core.tensors import Tensors, ceil_div, offset
from ...core.variant import function
from ...core.vectors import scratch
from ..problem import Gemm
from .products import Place, Product

_OWN_TOKENS = 128


class _Kernel:
    def __init__(self, gemm: Gemm, product: Product, tensors: Tensors) -> None:
        self.gemm, self.product, self.tensors, self.vectors = gemm, product, tensors, product.vectors
        self.lanes, self.config = product.vectors.lanes, product.config
        self.step = self.lanes * product.per_word  # of K, in one vector
        self.all_words = ceil_div(gemm.k, self.step) * self.lanes
        self.blocks, self.task_rows = (
            ceil_div(gemm.k, self.config.depth),
            self.config.rows * self.config.panels,
        )
        self.row_tasks = max(1, ceil_div(gemm.n, self.task_rows))
        self.padded_rows = ceil_div(self.task_rows, self.lanes) * self.lanes

    def depth(self, block: ir.Expr) -> ir.Expr:
        return T.min(self.config.depth, self.gemm.k - block * self.config.depth)

    def start_of(self, group: Any, block: ir.Expr) -> ir.Expr:
        """Where a block starts in the activations, which lie as [group of tokens][word][token]."""
        return (
            offset(group, self.all_words, block * (self.config.depth // self.product.per_word))
            * self.product.tokens
        )

    def widen(
        self, panel: ir.Var, matrix: Matrix, rows: int, first: ir.Expr, end: Any, block: ir.Expr
    ) -> None:
        """Past the `end`, the last row is repeated."""
        start, whole, rest = (
            block * self.config.depth,
            self.depth(block) // self.step,
            self.gemm.k % self.step,
        )
        with T.serial(rows) as j:
            row = T.min(first + j, end - 1)

            def put(nth: ir.Expr, values: ir.Expr) -> None:
                at = self.vectors.at(j * self.product.pitch + nth * self.lanes)
                T.buffer_store(panel, self.product.words(values), [at])

            with T.serial(whole) as nth:
                put(nth, matrix.load(self.tensors, row, start + nth * self.step, self.step))
            if rest:
                with when(block == self.blocks - 1):
                    last, every = scratch(self.step), tirx.Ramp(0, 1, self.step)
                    T.buffer_store(last, tirx.Broadcast(T.float32(0), self.step), [every])
                    with T.serial(rest) as column:
                        assign(last[column], matrix.load(self.tensors, row, self.gemm.k - rest + column))
                    put(whole, last[every])

    def transpose_activations(self, x: ir.Var, group: ir.Expr, top: ir.Expr) -> None:
        """The tokens from `top` on become one group of x."""
        tokens, pitch, lanes = self.product.tokens, self.product.pitch, self.lanes
        widened = scratch(tokens * pitch)
        with T.serial(self.blocks) as block:
            self.widen(widened, self.gemm.a, tokens, top, self.tensors.m, block)
            with (
                T.serial(ceil_div(self.depth(block), self.step)) as nth,
                T.serial(self.config.vectors) as part,
            ):
                into = self.start_of(group, block) + (nth * tokens + part) * lanes
                self.vectors.transpose(widened, (part * pitch + nth) * lanes, pitch, x, into, tokens)

    def multiply(
        self, totals: ir.Var, x: ir.Var, first: Any, left: ir.Expr, groups: ir.Expr, width: ir.Expr
    ) -> None:
        product, rows = self.product, self.config.rows
        panel = scratch(rows * product.pitch)
        with T.serial(groups * product.tokens * self.padded_rows) as index:
            assign(totals[index], T.float32(0))
        with product.in_task(), T.serial(self.blocks) as block, T.serial(ceil_div(width, rows)) as nth:
            self.widen(panel, self.gemm.b, rows, left + nth * rows, self.gemm.n, block)
            with T.serial(groups) as group:
                sums = Place(totals, (group * self.padded_rows + nth * rows) * product.tokens)
                activations = Place(x, self.start_of(first + group, block))
                product.add(sums, Place(panel, 0), activations, ceil_div(self.depth(block), product.per_word))

    def store(self, totals: ir.Var, top: ir.Expr, left: ir.Expr, height: ir.Expr, width: ir.Expr) -> None:
        """Each token's sums are first put side by side, so that the epilogue works on vectors."""
        lanes, tokens, pitch = self.lanes, self.product.tokens, self.padded_rows
        by_token = scratch(lanes * pitch)
        with T.serial(ceil_div(height, lanes)) as part:
            first = part * lanes
            with T.serial(ceil_div(width, lanes)) as nth:
                corner = (first // tokens * pitch + nth * lanes) * tokens + first % tokens
                self.vectors.transpose(totals, corner, tokens, by_token, nth * lanes, pitch)
            with T.serial(T.min(lanes, height - first)) as i:

                def finish(j: ir.Expr) -> None:
                    self.gemm.store(self.tensors, top + first + i, left + j, by_token[i * pitch + j])

                with T.serial(width // lanes) as nth, T.vectorized(lanes) as lane:
                    finish(nth * lanes + lane)
                if self.gemm.n % lanes or self.task_rows % lanes:
                    with T.serial(width // lanes * lanes, width) as j:
                        finish(j)

    def run_task(self, x: ir.Var, first: Any, top: ir.Expr, most: int, nth: ir.Expr) -> None:
        """Multiplies up to so many tokens, whose groups in x begin at `first`, by the nth rows of weights."""
        left = nth * self.task_rows
        height, width = T.min(most, self.tensors.m - top), T.min(self.task_rows, self.gemm.n - left)
        totals = scratch(most * self.padded_rows)  # [group of tokens][weight row][token]
        self.multiply(totals, x, first, left, ceil_div(height, self.product.tokens), width)
        self.store(totals, top, left, height, width)

    def emit(self) -> None:
        m, tokens, most = self.tensors.m, self.product.tokens, self.product.task_tokens
        with self.product.in_kernel():
            x = scratch(offset(ceil_div(m, tokens) * tokens, self.all_words, 1))
            with T.parallel(ceil_div(m, tokens)) as group:
                self.transpose_activations(x, group, group * tokens)
            with T.parallel(ceil_div(m, most) * self.row_tasks) as task:
                top = task // self.row_tasks * most
                self.run_task(x, top // tokens, top, most, task % self.row_tasks)

    def emit_by_rows(self) -> None:
        m, tokens = self.tensors.m, self.product.tokens
        with self.product.in_kernel(), T.parallel(ceil_div(m, _OWN_TOKENS)) as task:
            x, top = scratch(_OWN_TOKENS * self.all_words), task * _OWN_TOKENS
            with T.serial(ceil_div(T.min(_OWN_TOKENS, m - top), tokens)) as group:
                self.transpose_activations(x, group, top + group * tokens)
            with T.serial(self.row_tasks) as nth:
                self.run_task(x, 0, top, _OWN_TOKENS, nth)


def kernel_of(gemm: Gemm, product: Product, tensors: Tensors) -> tirx.PrimFunc:
    return function(_Kernel(gemm, product, tensors).emit)


def kernel_by_rows(gemm: Gemm, product: Product, tensors: Tensors) -> tirx.PrimFunc:
    """Each task transposes a few tokens for itself, and multiplies them by all the weights."""
    return function(_Kernel(gemm, product, tensors).emit_by_rows)
