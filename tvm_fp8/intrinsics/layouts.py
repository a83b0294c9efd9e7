"""Where each thread's registers lie in a tile. All functions take integers or expressions."""

from dataclasses import dataclass
from typing import Any

SWIZZLE_BYTES = 128


@dataclass(frozen=True)
class Fragment:
    """16 rows in the registers of a warp. A lane holds `run` neighbours of a row, then those 8 rows down.

    B is held as its transpose, so that it has the layout of A.
    """

    run: int

    def position(self, lane: Any, index: Any) -> tuple[Any, Any]:
        """The row and column of a lane's `index`-th element."""
        group, slot = index // self.run, index % self.run
        return lane // 4 + group % 2 * 8, group // 2 * (4 * self.run) + lane % 4 * self.run + slot

    def owner(self, row: Any, column: Any) -> tuple[Any, Any]:
        """The inverse of `position`."""
        span = 4 * self.run
        index = column // span * (2 * self.run) + row // 8 * self.run + column % self.run
        return row % 8 * 4 + column % span // self.run, index


# The layout of accumulators and of 16-bit operands.
PAIRS = Fragment(2)
# FP8 operands. Widened where they lie, they reach a 16-bit mma with K in another order, which
# changes no sum as long as both operands have it.
QUADS = Fragment(4)


def accumulator_position(thread: Any, index: Any) -> tuple[Any, Any]:
    """The row and column of a thread's `index`-th float32 in a wgmma tile. Each warp has 16 rows."""
    row, column = PAIRS.position(thread % 32, index)
    return thread // 32 * 16 + row, column


def accumulator_owner(row: Any, column: Any) -> tuple[Any, Any]:
    """The inverse of `accumulator_position`."""
    lane, index = PAIRS.owner(row % 16, column)
    return row // 16 * 32 + lane, index


def swizzled(row: Any, byte: Any, row_bytes: int = SWIZZLE_BYTES) -> Any:
    """Where TMA's swizzle puts this byte within its row, which has 32, 64 or 128."""
    return ((byte // 16) ^ (row % 8 // (SWIZZLE_BYTES // row_bytes))) * 16 + byte % 16


def shared_offset(row: Any, byte: Any, row_bytes: int) -> Any:
    """Where an mma tile keeps this byte, so that no access has a bank conflict.

    ldmatrix reads 16 bytes of each of 8 rows at once, and a load of quads 32 bytes of each of 4.
    """
    shuffle = row // 2 % 4 if row_bytes == 64 else row % 4 * 2 + row // 4 % 2
    return row * row_bytes + ((byte // 16) ^ shuffle) * 16 + byte % 16


def row_for_quads(k: Any) -> Any:
    """Where a tile whose rows run across K keeps row `k`, for a transposing ldmatrix to give quads."""
    lane, index = QUADS.owner(0, k)
    return PAIRS.position(lane, index // 8 * 8 + index % 4 // 2 * 4 + index % 2)[1]
