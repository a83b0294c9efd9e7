"""The order in which a GPU's blocks take the tiles of a matrix."""

from typing import Any

from tvm import ir, tirx

# Tile rows that are walked together, so that neighbouring blocks find their operands in L2.
GROUP_M = 32


def grouped(tile: ir.Expr, tiles_m: Any, tiles_n: int, rows: int = GROUP_M) -> tuple[ir.Expr, ir.Expr]:
    """The row and the column of a tile, when a group of rows is finished before the next starts."""
    group = rows * tiles_n
    first, inner = tirx.truncdiv(tile, group) * rows, tirx.truncmod(tile, group)
    height = tirx.min(tiles_m - first, rows)
    return first + tirx.truncmod(inner, height), tirx.truncdiv(inner, height)


def along_m(tile: ir.Expr, tiles_m: Any, tiles_n: int) -> tuple[ir.Expr, ir.Expr]:
    """The row and the column of a tile, when each column is finished first, so that B is read once."""
    return tirx.truncmod(tile, tiles_m), tirx.truncdiv(tile, tiles_m)
