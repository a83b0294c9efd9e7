"""The loaders of a convolution. Both count K in taps whose channels are rounded up to whole K tiles."""

from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import tma
from ...intrinsics.layouts import SWIZZLE_BYTES
from ..core.matrix import BatchAxis, Matrix
from ..core.tensors import Tensors, ceil_div, unravel
from ..core.windows import Patches, taps_of
from .loader import TmaLoader

# TMA's limits, from the driver's and PTX's manuals. That on a corner depends on the image's axes.
_MOST_CORNER, _MOST_STRIDE = {1: 2**15 - 1, 2: 2**7 - 1}, 8


def tap_depth(patches: Patches) -> int:
    tile_k = SWIZZLE_BYTES // patches.item_bytes
    return ceil_div(patches.channels, tile_k) * tile_k


def decline(patches: Patches) -> str:
    most = _MOST_CORNER[len(patches.window)]
    if patches.channels * patches.item_bytes % tma.ROW_ALIGNMENT:
        return f"TMA needs pixels of a multiple of 16 bytes, which {patches.channels} channels do not give"
    if 4 * patches.channels <= tap_depth(patches):
        return f"{patches.channels} channels would leave most of each K tile empty"
    if any(each.stride > _MOST_STRIDE for each in patches.window):
        return f"TMA takes strides of up to {_MOST_STRIDE}"
    if any(max(abs(x.before), abs(x.after - x.reach), x.reach // 2) > most for x in patches.window):
        return f"TMA takes padding of up to {most}, and windows that reach no further past it"
    return ""


class Im2colLoader(TmaLoader):
    """TMA itself walks the pixels of a tile, across rows and images, and gives zeros for the padding."""

    def __init__(self, tensors: Tensors, patches: Patches, tile_rows: int) -> None:
        self._tensors, self._patches, self._tile_rows, self._row_bytes = (
            tensors,
            patches,
            tile_rows,
            SWIZZLE_BYTES,
        )
        window, extents = patches.window[::-1], tensors.shapes[patches.name][::-1]
        corners = [-each.before for each in window], [each.after - each.reach for each in window]
        steps = [each.stride for each in window]
        self._maps = [tma.im2col_map(tensors[patches.name], extents, corners, steps, tile_rows)]

    def load(
        self, into: ir.Expr, batch: Any, row: ir.Expr, k: Any, barrier: ir.Expr, evict_first: bool = False
    ) -> None:
        corner = self._patches.corner(self._tensors, row)
        tap, channel = unravel(k, [1, tap_depth(self._patches)])
        at, shifts = [channel, *corner.at[::-1], corner.image], self._patches.shifts(tap)[::-1]
        tma.load_im2col(into, self._maps[0], at, [T.Cast("uint16", each) for each in shifts], barrier)


class FilterLoader(TmaLoader):
    """The taps are an axis of the tensor map, so that zeros follow each one's last channel."""

    def __init__(self, tensors: Tensors, matrix: Matrix, patches: Patches, n: int, tile_rows: int) -> None:
        self._patches = patches
        super().__init__(tensors, matrix, (n, patches.channels), tile_rows)

    def _outer_axes(self) -> Sequence[BatchAxis]:
        return [BatchAxis(taps_of(self._patches.window), self._patches.channels)]

    def _coordinates(self, batch: Any, row: ir.Expr, k: Any) -> list[Any]:
        tap, channel = unravel(k, [1, tap_depth(self._patches)])
        return [channel, row, tap]
