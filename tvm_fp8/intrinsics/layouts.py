"""Where each thread's registers lie in a wgmma tile. All functions take integers or expressions."""

from typing import Any

SWIZZLE_BYTES = 128


def accumulator_position(thread: Any, index: Any) -> tuple[Any, Any]:
    """The row and column of a thread's `index`-th float32. Each further warpgroup has 64 more rows."""
    warp, lane = thread // 32, thread % 32
    return warp * 16 + lane // 4 + index // 2 % 2 * 8, index // 4 * 8 + lane % 4 * 2 + index % 2


def a_fragment_position(thread: Any, index: Any) -> tuple[Any, Any]:
    """The row and first column of the two 16-bit values in a thread's `index`-th register of A.

    It is the accumulator's layout, two values to a register.
    """
    return accumulator_position(thread, index * 2)


def swizzled(row: Any, byte: Any) -> Any:
    """Where TMA's 128-byte swizzle puts this byte within its row."""
    return ((byte // 16) ^ (row % 8)) * 16 + byte % 16
