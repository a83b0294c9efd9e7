"""One operand of an mma kernel: from global memory to registers, and to the type that is multiplied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ....intrinsics import mma, widen
from ....intrinsics.ptx import assign, bind, register, when
from ....lowering.casts import decode
from ....lowering.paths import FP8_CAPABILITY
from ...core.matrix import Matrix
from ...core.tensors import Tensors, offset
from ...core.windows import Patches
from .plan import Plan, folds_scale


@dataclass(frozen=True)
class Run:
    """Neighbouring elements of a matrix. Those past an edge count as zero."""

    row: Any
    k: Any
    count: int
    along_k: bool = True
    # This is added to row and k. Since it is kept apart, it becomes a constant in each instruction.
    lead: tuple[int, int] = (0, 0)

    def shift(self, index: int) -> tuple[int, int]:
        return self.lead[0] + index * (not self.along_k), self.lead[1] + index * self.along_k

    def position(self, index: int) -> tuple[Any, Any]:
        return self.row + self.shift(index)[0], self.k + self.shift(index)[1]


@dataclass(frozen=True)
class Operand:
    plan: Plan
    tensors: Tensors
    matrix: Matrix
    rows: Any
    batch: Any
    is_b: bool

    @property
    def buffer(self) -> ir.Var:
        return self.tensors[self.matrix.name]

    @property
    def _factor(self) -> float:
        return self.plan.gemm.a.factor if self.is_b else 1

    def exists(self, row: Any, k: Any) -> ir.Expr:
        return tirx.all(row < self.rows, k < self.plan.gemm.k)

    def unit(self, run: Run) -> int:
        """The most bytes of a run that one access can take."""
        size = self.matrix.item_bytes
        whole = run.count * self.matrix.bits // 8
        unit = min(self.matrix.alignment, whole) if run.along_k != self.matrix.transposed else size
        return unit if unit >= 4 else size

    def accesses(self, run: Run) -> Iterator[tuple[int, ir.Expr, ir.Expr]]:
        """For each access: the byte of the run where it starts, its index in the buffer, and whether it
        exists.
        """
        across, along = self.matrix.strides
        origin = bind(self.matrix.index(self.batch, run.row, run.k))
        rows_left, ks_left = bind(self.rows - run.row), bind(self.plan.gemm.k - run.k)
        for byte in range(0, run.count * self.matrix.bits // 8, self.unit(run)):
            rows, ks = run.shift(8 * byte // self.matrix.bits)
            yield (
                byte,
                origin + offset(rows, across, offset(self.matrix.stored(ks), along)),
                tirx.all(rows < rows_left, ks < ks_left),
            )

    def read(self, run: Run) -> list[ir.Expr]:
        """Loads a run's bytes as uint32 words."""
        buffer, unit = self.buffer, self.unit(run)
        words = [register("uint32", T.uint32(0)) for _ in range(run.count * self.matrix.bits // 32)]
        for byte, index, exists in self.accesses(run):
            with when(exists):
                if unit >= 4:
                    mma.load_words("global", words[byte // 4 : (byte + unit) // 4], buffer.ptr_to([index]))
                else:
                    code = T.reinterpret(f"uint{8 * unit}", buffer[index]).astype("uint32")
                    assign(words[byte // 4], words[byte // 4] | (code << byte % 4 * 8))
        return words

    def _scale_at(self, row: Any, k: Any) -> ir.Expr:
        assert self.matrix.scales
        return self.matrix.scales.at(self.tensors, self.batch, row, k)

    def scale(self, row: Any, k: Any) -> ir.Expr:
        return bind(tirx.if_then_else(self.exists(row, k), self._scale_at(row, k), T.float32(0)))

    def regrouped(self, pairs: Sequence[ir.Expr]) -> list[ir.Expr]:
        """Pairs from a vector load, for mma. A needs them in other registers, which the assembler would
        fill again for every instruction; a product by one does it once.
        """
        return [pair if self.is_b else widen.scale_pair(pair, 1, self.plan.wide_dtype) for pair in pairs]

    def widen_fp8(self, words: Sequence[ir.Expr]) -> list[ir.Expr]:
        assert self.matrix.format is not None
        how = self.matrix.format.name, self.plan.wide_dtype, self.plan.capability >= FP8_CAPABILITY
        pairs = [pair for word in words for pair in widen.widen_quad(word, *how)]
        return pairs if self._factor == 1 else [widen.scale_pair(x, self._factor, how[1]) for x in pairs]

    def widen(self, run: Run, words: Sequence[ir.Expr]) -> list[list[ir.Expr]]:
        """The words of a run as 16-bit pairs, for each term."""
        if not self.plan.is_decoded(self.matrix):
            return [list(words) if self.plan.is_wide(self.matrix) else self.widen_fp8(words)]
        values = [self._value(run, words, index) for index in range(run.count)]
        if self.plan.terms(self.matrix) > 1:
            return widen.bfloat16_terms(values, self.plan.terms(self.matrix))
        return [[widen.pack_pair(values[i : i + 2], self.plan.wide_dtype) for i in range(0, run.count, 2)]]

    def _value(self, run: Run, words: Sequence[ir.Expr], index: int) -> ir.Expr:
        fmt, (word, bit) = self.matrix.format, divmod(index * self.matrix.bits, 32)
        if fmt is None:
            value = T.reinterpret("float32", words[word])
        else:
            code = words[word] >> bit & T.uint32(15) if self.matrix.packed else words[word] >> bit
            value = decode(code.astype(fmt.storage), fmt)
        if self._factor != 1:
            value = value * self._factor
        if folds_scale(self.matrix):
            value = value * self.scale(*run.position(index))
        # Code 0 is not zero in every format.
        return bind(T.Select(self.exists(*run.position(index)), value, T.float32(0)))


class PatchesOperand(Operand):
    """Its alignment divides a pixel, so no access spans two taps."""

    matrix: Patches

    def exists(self, row: Any, k: Any) -> ir.Expr:
        return tirx.all(super().exists(row, k), self.matrix.locate(self.tensors, row, k)[2])

    def accesses(self, run: Run) -> Iterator[tuple[int, ir.Expr, ir.Expr]]:
        for byte in range(0, run.count * self.matrix.item_bytes, self.unit(run)):
            row, k = run.position(byte // self.matrix.item_bytes)
            pixel, channel, _ = self.matrix.locate(self.tensors, row, k)
            yield byte, self.matrix.index(0, pixel, channel), self.exists(row, k)

    def _scale_at(self, row: Any, k: Any) -> ir.Expr:
        return super()._scale_at(*self.matrix.locate(self.tensors, row, k)[:2])


def operands_of(plan: Plan, tensors: Tensors, batch: Any) -> tuple[Operand, Operand]:
    kind = PatchesOperand if isinstance(plan.gemm.a, Patches) else Operand
    a = kind(plan, tensors, plan.gemm.a, tensors.m, batch, is_b=False)
    return a, Operand(plan, tensors, plan.gemm.b, plan.gemm.n, batch, is_b=True)
