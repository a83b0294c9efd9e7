"""How a kernel sees its tensors: flat buffers, 64-bit offsets, and the sizes that are known at run time."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from ...lowering.datatypes import format_of

FLOAT_DTYPES = ("float32", "float16", "bfloat16")

# Kernels count rows, columns and blocks in int32, with room to round up to a tile.
MAX_EXTENT = 2**31 - 2**16


class Tensors:
    """A kernel's tensors by name, and its operator's free sizes."""

    def __init__(
        self, extents: Sequence[Any], params: Mapping[str, ir.Var], as_codes: Container[str]
    ) -> None:
        # The host checks each size in 64 bits, as an extent, before a kernel gets it in 32.
        self.extents = [offset(0, 0, extent) for extent in extents]
        self.sizes = [tirx.Var(f"size{nth}", "int32") for nth in range(len(extents))]
        self.shapes = {name: list(param.shape) for name, param in params.items()}
        self.buffers: dict[str, ir.Var] = {}
        self.declarations: list[tirx.Stmt] = []
        for name, param in params.items():
            fmt, size = format_of(param.ty.dtype), math.prod(param.shape, start=tirx.const(1, "int64"))
            self.buffers[name] = parameter(
                (size,), fmt.storage if fmt and name in as_codes else param.dtype, name
            )
            self.declarations.append(tirx.DeclBuffer(self.buffers[name], data=param.data))

    @property
    def m(self) -> ir.Var:
        """The first free size, which counts rows."""
        return self.sizes[0]

    @property
    def static_sizes(self) -> tuple[int | None, ...]:
        """The free sizes, with None for each that is symbolic."""
        return tuple(each.value if isinstance(each, tirx.IntImm) else None for each in self.extents)

    def __getitem__(self, name: str) -> ir.Var:
        """The flat buffer. Index it with `offset`."""
        return self.buffers[name]


def ceil_div(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


def item_bytes(dtype: str) -> int:
    return ir.PrimType(dtype).dtype.bits // 8


def offset(row: Any, width: Any, column: Any = 0) -> ir.Expr:
    """A flat index in 64 bits, since a matrix may pass 2^31 elements."""
    row, width, column = (
        tirx.const(part, "int64") if isinstance(part, int) else part.astype("int64")
        for part in (row, width, column)
    )
    return row * width + column


def spaced(start: ir.Expr, lanes: int, step: Any = 1) -> ir.Expr:
    """The index of a vector."""
    return tirx.Ramp(start, offset(0, 0, step), lanes) if lanes > 1 else start


def unravel(index: Any, extents: Sequence[Any]) -> list[ir.Expr]:
    """The coordinates of a flat index, in 32 bits, where a GPU divides many times faster."""
    rest, coordinates = int32(index), []
    for extent in map(int32, reversed(extents[1:])):
        coordinates.append(tirx.truncmod(rest, extent))
        rest = tirx.truncdiv(rest, extent)
    return [rest, *reversed(coordinates)][: len(extents)]


def int32(value: Any) -> ir.Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def parameter(shape: Sequence[Any], dtype: str, name: str) -> ir.Var:
    return tirx.decl_buffer(shape, dtype, name, data_alignment=1, layout=None)
