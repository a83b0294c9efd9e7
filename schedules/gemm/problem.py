"""The one description of a GEMM, for a linear layer and for a user's matmul alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tvm import ir

from ...intrinsics.ptx import assign
from ...lowering.paths import Path
from ..core.epilogue import Epilogue, Load
from ..core.groups import GroupTable
from ..core.matrix import Matrix
from ..core.scheduler import BatchedTileScheduler, GroupedTileScheduler, Raster, TileScheduler
from ..core.tensors import Tensors, offset

Accumulate = Literal["float32", "fast"]


class Unquantized(NamedTuple):
    """The floats that an A of one row stands for."""

    name: str  # of their tensor
    scale_load: Load  # how the epilogue gets the row's scale
    # Makes the scale from the bits of the row's largest magnitude. If None, that load's tensor holds it.
    find_scale: Callable[[ir.Expr], ir.Expr] | None


@dataclass(frozen=True, eq=False)
class Gemm:
    """out[batch, row, column] = epilogue(the sum over k of a[batch, row, k] * b[batch, column, k]).

    M is its operator's first free size.
    """

    a: Matrix
    b: Matrix
    n: int
    k: int
    epilogue: Epilogue
    batches: int | None = 1  # None is the operator's second free size
    accumulate: Accumulate = "float32"
    cast: Path | None = None
    # Whether a kernel may start while the one before it ends. The compiler could move a plain load
    # ahead of the wait for that kernel, so the epilogue must read nothing that it does not list.
    dependent_launch: bool = False
    # Whether the epilogue combines the sums of B's rows j and N / 2 + j. Only Hopper's kernels can.
    is_gated: bool = False
    unquantized_a: Unquantized | None = None  # where M is 1, for the one kernel that quantizes it too
    # The tensor "ends" divides A's rows among so many groups. B and the epilogue take a group as their batch.
    groups: int | None = None
    # In a convolution, the rows that one image is likely to give. A is `Patches`, unless it is pointwise.
    image_rows: int | None = None
    origin: tuple[Any, Any] = 0, 0  # the batch and the row that `store` counts from

    @property
    def parts_of_b(self) -> int:
        return 2 if self.is_gated else 1

    @property
    def out_columns(self) -> int:
        return self.n // self.parts_of_b

    @property
    def is_batched(self) -> bool:
        return self.batches != 1

    def batch_count(self, tensors: Tensors) -> Any:
        return tensors.sizes[1] if self.batches is None else self.batches

    def scheduler(self, tensors: Tensors, tile: tuple[int, int], raster: Raster) -> TileScheduler:
        """For tiles of the output. With no columns there is still one tile, since a grid cannot be empty."""
        shape = tensors.m, max(self.out_columns, 1)
        if self.groups:
            return GroupedTileScheduler(tensors, self.groups, shape[1], tile, raster)
        if self.is_batched:
            return BatchedTileScheduler(self.batch_count(tensors), shape, tile, raster)
        return TileScheduler(shape, tile, raster)

    @property
    def scheduler_words(self) -> int:
        """The words of shared memory that the scheduler takes."""
        return GroupTable.words(self.groups) if self.groups else 0

    def of_group(self, group: Any, first_row: Any) -> "Gemm":
        """The dense GEMM of one group, for a kernel that reads by `Matrix.load` and writes by `store`."""
        a, b = replace(self.a, first_row=first_row), replace(self.b, batch=(), first_row=group * self.n)
        return replace(self, a=a, b=b, groups=None, origin=(group, first_row))

    def out_index(self, tensors: Tensors, batch: Any, row: Any, column: Any) -> ir.Expr:
        return offset(offset(batch, tensors.m, row) if self.is_batched else row, self.n, column)

    def store(self, tensors: Tensors, row: Any, column: Any, total: ir.Expr) -> None:
        """Finishes one element, by plain loads."""
        batch, row = self.origin[0], self.origin[1] + row
        value = self.epilogue.evaluate(tensors, batch, row, column, total)
        assign(tensors["out"][self.out_index(tensors, batch, row, column)], value)
