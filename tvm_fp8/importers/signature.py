"""What a model accepts."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string names a size that is free
    rows: int | None = None  # of the embedding table that this input indexes
    default: int | None = None  # what it is filled with when left out

    def checked(self, array: np.ndarray) -> np.ndarray:
        is_float = "float" in self.dtype
        if is_float != ("float" in array.dtype.name) or (not is_float and array.dtype.kind not in "biu"):
            kind = "floating-point numbers" if is_float else "integers"
            raise TypeError(f"{self.name} must hold {kind}, not {array.dtype}")
        fixed = (
            isinstance(size, str) or size == got for size, got in zip(self.shape, array.shape, strict=False)
        )
        if array.ndim != len(self.shape) or not all(fixed):
            raise ValueError(
                f"{self.name} must have the shape ({', '.join(map(str, self.shape))}), not {array.shape}"
            )
        if self.rows is not None and array.size and not 0 <= array.min() <= array.max() < self.rows:
            bad = array.min() if array.min() < 0 else array.max()
            raise ValueError(f"{self.name} holds {bad}, but the model knows only 0 to {self.rows - 1}")
        return array.astype(self.dtype, order="C", copy=False)
