"""The one description of a GEMM, for a linear layer and for a user's matmul alike."""

from dataclasses import dataclass
from typing import Any, Literal

from ...lowering.paths import Path
from ..core.epilogue import Epilogue
from ..core.matrix import Matrix
from ..core.tensors import Tensors

Accumulate = Literal["float32", "fast"]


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

    @property
    def is_batched(self) -> bool:
        return self.batches != 1

    def batch_count(self, tensors: Tensors) -> Any:
        return tensors.sizes[1] if self.batches is None else self.batches
