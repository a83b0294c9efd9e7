"""The innermost loop of the CPU's panel kernel, in the fastest instruction that is exact for its operands.

It works on 32-bit words. A word is a float32, or else two bfloat16 that are neighbours along K.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import x86
from ....intrinsics.ptx import either, when
from ....intrinsics.x86 import TILE
from ....lowering.lanes import convert, reinterpret
from ...core.matrix import Matrix
from ...core.tensors import ceil_div, offset
from ...core.vectors import Vectors, variable
from ..problem import Gemm

# The instructions flush subnormals. Between these magnitudes, no product or sum is one.
_LEAST, _MOST = 2.0**-50, 2.0**50
_BFLOAT16_MANTISSA_BITS, _ROWS_IN_REGISTERS = 7, 8


@dataclass(frozen=True)
class Panels:
    vectors: int  # of tokens
    rows: int  # of the weights, in a panel
    depth: int = 512  # of K at a time, so that a task's activations stay in L2
    panels: int = 8  # in a task


ON_TILES = Panels(2, 2 * TILE, panels=2)


class Place(NamedTuple):
    buffer: ir.Var
    start: Any


class Product:
    """Multiplies in float32.

    The sums lie as [row][token], the panel as [row][word], and the activations as [word][token].
    """

    per_word, task_tokens, name = 1, 256, "float32 multiply-add"

    def __init__(self, vectors: Vectors, config: Panels) -> None:
        self.vectors, self.config, self.tokens = vectors, config, config.vectors * vectors.lanes
        self.instruction = f"{vectors.name} {self.name}"
        # Rows that are a power of two apart would share cache sets.
        self.pitch = config.depth // self.per_word + vectors.lanes

    def words(self, values: ir.Expr) -> ir.Expr:
        """Turns float32 values into a vector of words."""
        return values

    def in_kernel(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def in_task(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def _step(self, sums: ir.Expr, activations: ir.Expr, weights: ir.Expr) -> ir.Expr:
        return activations * weights + sums

    def add(self, totals: Place, panel: Place, x: Place, words: ir.Expr) -> None:
        """Zeros follow the last of the `words`, up to a whole vector."""
        self._add_rows(self.config.rows, totals, panel, x, words)

    def _add_rows(self, rows: int, totals: Place, panel: Place, x: Place, words: ir.Expr) -> None:
        vectors, across = self.vectors, self.config.vectors
        sums = vectors.zeros(rows, across)
        with T.serial(words) as word, T.unroll(rows) as j, T.unroll(across) as part:
            activations = x.buffer[vectors.at(x.start + offset(word, self.tokens, part * vectors.lanes))]
            weight = vectors.splat(panel.buffer[panel.start + j * self.pitch + word])
            T.buffer_store(sums, self._step(sums[j, part], activations, weight), [j, part])
        with T.unroll(rows) as j, T.unroll(across) as part:
            at = vectors.at(totals.start + j * self.tokens + part * vectors.lanes)
            T.buffer_store(totals.buffer, totals.buffer[at] + sums[j, part], [at])


class _Pairs(Product):
    per_word, name = 2, "bfloat16 dot product"

    def words(self, values: ir.Expr) -> ir.Expr:
        bits = reinterpret("uint32", values)
        halves = convert("uint16", bits >> tirx.Broadcast(T.uint32(16), bits.ty.dtype.lanes))
        return T.reinterpret(f"float32x{self.vectors.lanes}", halves)

    def in_kernel(self) -> contextlib.AbstractContextManager:
        return x86.with_dots()

    def _step(self, sums: ir.Expr, activations: ir.Expr, weights: ir.Expr) -> ir.Expr:
        return x86.dot(sums, activations, weights)


class _Tiles(_Pairs):
    """Four tiles hold the sums, two the weights and two the activations."""

    task_tokens, name = 512, "bfloat16 dot product, on AMX's tiles where the system allows"

    @contextlib.contextmanager
    def in_kernel(self) -> Iterator[None]:
        with super().in_kernel():
            self._is_allowed = T.Bind(variable(x86.may_use_tiles().astype("int32"))) > 0
            yield

    @contextlib.contextmanager
    def in_task(self) -> Iterator[None]:
        with when(self._is_allowed):
            x86.configure_tiles()
        yield
        with when(self._is_allowed):
            x86.release_tiles()

    def add(self, totals: Place, panel: Place, x: Place, words: ir.Expr) -> None:
        corners = {2 * i + j: totals.start + (i * self.tokens + j) * TILE for i in (0, 1) for j in (0, 1)}

        def on_tiles() -> None:
            for tile, corner in corners.items():
                x86.load_tile(tile, totals.buffer, corner, self.tokens)
            with T.serial(ceil_div(words, TILE)) as step:
                for tile in corners:
                    i, j = divmod(tile, 2)
                    if not j:
                        at = panel.start + (i * self.pitch + step) * TILE
                        x86.load_tile(4 + i, panel.buffer, at, self.pitch)
                    if not i:
                        at = x.start + offset(step, self.tokens, j) * TILE
                        x86.load_tile(6 + j, x.buffer, at, self.tokens, is_reused=False)
                    x86.multiply_tiles(tile, 4 + i, 6 + j)
            for tile, corner in corners.items():
                x86.store_tile(tile, totals.buffer, corner, self.tokens)

        def on_vectors() -> None:
            with T.serial(self.config.rows // _ROWS_IN_REGISTERS) as part:
                row = part * _ROWS_IN_REGISTERS
                sums = Place(totals.buffer, totals.start + row * self.tokens)
                weights = Place(panel.buffer, panel.start + row * self.pitch)
                self._add_rows(_ROWS_IN_REGISTERS, sums, weights, x, words)

        either(self._is_allowed, on_tiles, on_vectors)


def _fits_bfloat16(matrix: Matrix) -> bool:
    fmt = matrix.format
    if fmt is None or matrix.scales or not fmt.exponent_bits:
        return False
    return fmt.mantissa_bits <= _BFLOAT16_MANTISSA_BITS and fmt.min_subnormal >= _LEAST and fmt.max <= _MOST


def _takes_pairs(gemm: Gemm, vectors: Vectors) -> bool:
    return vectors.has_pairs and _fits_bfloat16(gemm.a) and _fits_bfloat16(gemm.b)


def takes_tiles(gemm: Gemm, vectors: Vectors) -> bool:
    return vectors.has_tiles and _takes_pairs(gemm, vectors)


def product_of(gemm: Gemm, vectors: Vectors, config: Panels) -> Product:
    if config == ON_TILES and takes_tiles(gemm, vectors):
        return _Tiles(vectors, config)
    return (_Pairs if _takes_pairs(gemm, vectors) else Product)(vectors, config)
