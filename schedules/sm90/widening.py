"""Mixed inputs: a narrow operand is widened in registers, and meets a 16-bit one that lies in shared memory.

Nothing is rounded on the way. A value that needs more than 16 bits is multiplied as several bfloat16 terms.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.script import tirx as T

from ...intrinsics import wgmma, widen
from ...intrinsics.layouts import SWIZZLE_BYTES, swizzled
from ...intrinsics.mma import CHUNK_BYTES, load_words, store_words
from ...intrinsics.ptx import WARP, assign, bind, emit, register, when
from ...lowering.casts import decode
from ...numerics import codec
from ...numerics.exact import bfloat16_terms, holds
from ...numerics.formats import BUILT_IN, E2M1, E4M3, NATIVE, Format
from ..core.matrix import Matrix, ScaleGrid
from ..core.tensors import ceil_div
from .accumulator import Steps
from .block_scales import is_promoted
from .folded_scales import FoldedScales

PANEL_K, STEP_K = 64, 16  # the 16-bit values in a row of shared memory, and in one instruction
_COPIES = WARP
_HEADROOM = 128  # which keeps e4m3's largest scale finite, once it includes the correction of e2m1's bias


@dataclass(frozen=True)
class Widening:
    """How the two operands become 16-bit values. The narrow one has a byte or half of one for each code."""

    narrow: Matrix
    wide: Matrix

    @property
    def format(self) -> Format:
        assert self.narrow.format
        return self.narrow.format

    @property
    def folded(self) -> ScaleGrid | None:
        """The narrow operand's scales, if each value is multiplied by its own."""
        grid = self.narrow.scales
        return grid if isinstance(grid, ScaleGrid) and not is_promoted(grid) else None

    @functools.cached_property
    def dtype(self) -> str:
        fmt, half = self.format, BUILT_IN["float16"]
        fits = self.wide.format == half and not self.wide.scales and holds(half, fmt)
        if self.folded:
            is_in_range = fmt.max * E4M3.max <= half.max and fmt.min_subnormal >= 2**-15
            is_short = self.folded.encoding.scale_format == E4M3 and self.narrow.scaled_terms == 1
            fits = fits and is_short and is_in_range
        return "float16" if fits else "bfloat16"

    @property
    def narrow_terms(self) -> int:
        if self.dtype == "float16":
            return 1
        return self.narrow.scaled_terms if self.folded else bfloat16_terms(self.format)

    @property
    def copies_wide(self) -> bool:
        """Whether threads must convert it on its way to shared memory, which TMA cannot do."""
        return self.wide.dtype != self.dtype or bool(self.wide.scales)

    @property
    def wide_terms(self) -> int:
        return self.wide.scaled_terms if self.copies_wide else 1

    @property
    def has_table(self) -> bool:
        """Whether the codes are looked up in shared memory, for want of a quicker way."""
        fills_its_bits = self.format.bits == self.narrow.bits
        return self.narrow_terms > 1 or not (fills_its_bits and widen.by_bits(self.format, self.dtype))

    @property
    def defers(self) -> bool:
        """Whether one multiply both corrects the bias and applies the scale.

        The scale is divided by `deferred_headroom` to stay finite.
        """
        is_short = bool(self.folded and self.folded.encoding.scale_format == E4M3)
        return is_short and self.format == E2M1 and not self.has_table

    @property
    def deferred_headroom(self) -> float:
        """What the scales are divided by.

        A wide operand's factor, which the epilogue undoes, serves for it.
        """
        return _HEADROOM if self.wide.factor == 1 else 1 / self.wide.factor

    @property
    def table_copies(self) -> int:
        """Each lane reads a copy in its own bank, unless the codes are so few that no two share a bank."""
        return _COPIES if self.narrow.bits > 4 else 1

    @property
    def table_bytes(self) -> int:
        return (4 << self.narrow.bits) * self.table_copies * self.has_table

    def panels(self, tile_k: int) -> int:
        """The 128-byte columns that a K tile of the wide operand takes up in shared memory."""
        return self.wide_terms * tile_k // PANEL_K

    def scales(self, rows: int, tile_k: int) -> FoldedScales | None:
        return FoldedScales(self.folded, rows, tile_k) if self.folded else None

    def decline(self) -> str:
        if not np.isfinite(codec.decode(0, self.format)):
            return f"TMA fills a tile's edge with code 0, which is no number in {self.format.name}"
        if self.wide.packed:
            return "the wgmma kernels take no packed activations"
        if (grid := self.wide.scales) and not (isinstance(grid, ScaleGrid) and grid.encoding.scale_format):
            return f"wgmma needs FP8 operands whose scales span K or a multiple of {wgmma.TILE_K} of it"
        if self.folded and (width := self.folded.encoding.block[1]) and (width < STEP_K or width & width - 1):
            return f"wgmma needs a block's width to be a power of two from {STEP_K}, not {width}"
        return ""


class NarrowOperand:
    """A stage of its `tiles` is (rows, the bytes of a K tile), as TMA swizzles them."""

    def __init__(self, plan: Widening, tiles: ir.Var, scales: FoldedScales | None, pool: SMEMPool) -> None:
        self._plan, self._tiles, self._row_bytes = plan, tiles, int(tiles.shape[2])
        self._tile_k = 8 * self._row_bytes // plan.narrow.bits
        self._table = pool.alloc((plan.table_bytes // 4,), "float32", align=16) if plan.has_table else None
        self.scales = scales

    def initialize(self, thread: ir.Expr, threads: int) -> None:
        """The whole block calls this, before a barrier."""
        if self._table is None:
            return
        codes, copies = 1 << self._plan.narrow.bits, self._plan.table_copies
        for turn in range(ceil_div(codes, threads)):
            with when((code := turn * threads + thread) < codes):
                value = bind(
                    T.reinterpret(
                        "uint32", decode(code.astype("uint8"), self._plan.format) * self._plan.wide.factor
                    )
                )
                for first in range(0, copies, 4):  # neighbours start in different banks
                    pointer = self._table.ptr_to([code * copies + (first + 4 * thread) % copies])
                    store_words("shared", pointer, [value] * min(copies, 4))

    def begin(self, rows: Sequence[ir.Expr], lane: ir.Expr) -> None:
        """`rows` are the two of a tile that a consumer thread holds, which may be any."""
        first, member = T.cuda.cvta_generic_to_shared(self._tiles.ptr_to([0, 0, 0])), lane % 4
        byte = 0 if self._plan.narrow.packed else 2 * member
        offsets = (row * self._row_bytes + swizzled(row, byte, self._row_bytes) for row in rows)
        self._starts = [bind(first + each.astype("uint32")) for each in offsets]
        self._member = bind(member.astype("uint32"))
        if self._table is not None:
            self._own_copy = bind(
                T.cuda.cvta_generic_to_shared(self._table.ptr_to([lane % self._plan.table_copies]))
            )

    def _looked_up(self, word: ir.Expr, nth: int) -> ir.Expr:
        """One of the two codes at the bottom of a word."""
        value, address, pitch = register("float32"), register("uint32"), 4 * self._plan.table_copies
        if self._plan.narrow.packed:
            assign(address, self._own_copy + (word >> 4 * nth & T.uint32(15)) * T.uint32(pitch))
        else:  # one instruction picks the byte, multiplies and adds
            emit("dp4a.u32.u32", address, word, T.uint32(pitch << 8 * nth), self._own_copy)
        emit("ld.shared.f32", value, address)
        return value

    def batches(self, stage: ir.Expr, wide_start: ir.Expr, wide_rows: int, at_once: int) -> Iterator[Steps]:
        """The batches of one K tile, each of `at_once` steps.

        One is widened while the one before it is multiplied.
        """
        plan, steps, per_panel = self._plan, self._tile_k // STEP_K, PANEL_K // STEP_K
        stage_start = (stage * (int(self._tiles.shape[1]) * self._row_bytes)).astype("uint32")
        starts = [bind(each + stage_start) for each in self._starts]
        wide_start = bind(
            wgmma.advanced(wide_start, stage * (plan.panels(self._tile_k) * wide_rows * SWIZZLE_BYTES))
        )
        # The smallest terms go first, so that the tensor core's truncation costs the least.
        terms = sorted(itertools.product(range(plan.narrow_terms), range(plan.wide_terms)), key=sum)[::-1]
        at_once = 2 if plan.narrow_terms > 1 else min(at_once, steps // 2)
        for first in range(0, steps, at_once):
            own = range(first, first + at_once)
            codes = [self._codes(start, own) for start in starts]
            wgmma.wait([], pending=1)  # for the registers of the batch before last
            fragments = {
                step: [self._pair(codes[row][2 * nth + half], row, step) for half in (0, 1) for row in (0, 1)]
                for nth, step in enumerate(own)
            }
            batch = []
            for (own_term, wide_term), step in itertools.product(terms, own):
                fragment = [each[own_term] for each in fragments[step]]
                if wide_term and plan.format.special == "ieee":
                    fragment = [widen.clamp_bfloat16_pair(pair) for pair in fragment]
                panel, inner = divmod(wide_term * steps + step, per_panel)
                byte = panel * wide_rows * SWIZZLE_BYTES + inner * wgmma.STEP_BYTES
                batch.append((fragment, wgmma.advanced(wide_start, byte)))
            yield batch

    def _codes(self, start: ir.Expr, steps: range) -> list[ir.Expr]:
        """Loads a row's codes. A pair is two bytes or, if it is packed, a word that holds its byte."""
        if self._plan.narrow.packed:
            codes = [register("uint32") for _ in range(2 * len(steps))]
            for nth, step in enumerate(steps[::2]):
                load_words("shared", codes[4 * nth : 4 * nth + 4], start ^ T.uint32(step // 2 * CHUNK_BYTES))
            return codes
        codes = [register("uint32" if self._plan.has_table else "uint16") for _ in range(2 * len(steps))]
        for own, (step, byte) in zip(codes, itertools.product(steps, (0, 8)), strict=True):
            emit("ld.shared.u16", own, (start ^ T.uint32(step * CHUNK_BYTES)) + T.uint32(byte))
        return codes

    def _pair(self, codes: ir.Expr, row: int, step: int) -> list[ir.Expr]:
        """Widens a pair of codes, and gives a word for each of its bfloat16 terms."""
        plan, k, factor = self._plan, step * STEP_K, self._plan.wide.factor
        if self._table is not None:
            word = bind(codes >> self._member * T.uint32(8)) if plan.narrow.packed else codes
            values = [self._looked_up(word, nth) for nth in (0, 1)]
            if plan.narrow_terms > 1:
                scaled = (
                    [bind(each * self.scales.value(row, k)) for each in values] if self.scales else values
                )
                return [pairs[0] for pairs in widen.bfloat16_terms(scaled, plan.narrow_terms)]
            pair = widen.pack_pair(values, plan.dtype)
        elif plan.narrow.packed:
            own = 1 / widen.correction(plan.format, plan.dtype) if plan.defers else factor
            pair = widen.widen_nibbles(codes, self._member, plan.format, plan.dtype, own)
        elif plan.format in NATIVE:
            pair = widen.widen_pair(codes, plan.format.name, plan.dtype)
            pair = pair if factor == 1 else widen.scale_pair(pair, factor, plan.dtype)
        else:
            pair = widen.widen_bytes(codes.astype("uint32"), 0, plan.format, plan.dtype, factor)
        if not self.scales:
            return [pair]
        factor = widen.correction(plan.format, plan.dtype) / plan.deferred_headroom if plan.defers else 1
        return [widen.scale_pair(pair, self.scales.pair(row, k, plan.dtype, factor), plan.dtype)]

    def finish(self, sums: Sequence[ir.Expr]) -> None:
        """Undoes the scales' headroom, after the last K tile."""
        for each in sums if self._plan.defers and self._plan.wide.factor == 1 else ():
            assign(each, each * T.float32(_HEADROOM))
