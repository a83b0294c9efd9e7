"""A quantized model as data, for any target: its graph, its weights, and what it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from tvm import ir

from ..quantization.report import Report
from ..runtime.tensors import aligned_copy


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


def split_weights(mod: ir.IRModule) -> tuple[ir.IRModule, dict[str, np.ndarray]]:
    """Takes the values of the parameters out of the main function's attributes."""
    func, graph = mod["main"], mod.clone()
    values = list(func.attrs["params"])
    params = list(func.params)[len(func.params) - len(values) :]
    graph["main"] = func.without_attr("params")
    return graph, {
        str(each.name): aligned_copy(value.numpy()) for each, value in zip(params, values, strict=True)
    }


@dataclass(frozen=True)
class Program:
    graph: ir.IRModule  # "main" takes the inputs, then the weights
    weights: Mapping[str, np.ndarray]
    inputs: tuple[Input, ...]
    bounds: Mapping[str, tuple[int, int | None]]  # of each free size, inclusive
    report: Report
    tokenizer: str | None = None  # the text of a tokenizer.json
    arch: str | None = None  # of the GPU that it was compiled for, on a machine without one

    def checked_inputs(self, given: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Compiled code does not check indices, so every input is checked here, and defaults filled in."""
        arrays: dict[str, np.ndarray] = {}
        sizes: dict[str, int] = {}
        for spec in self.inputs:
            if spec.name not in given:
                if spec.default is None:
                    raise TypeError(f"the input {spec.name} is missing")
                shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
                arrays[spec.name] = np.full(shape, spec.default, spec.dtype)
                continue
            arrays[spec.name] = spec.checked(given[spec.name])
            for size, got in zip(spec.shape, given[spec.name].shape, strict=True):
                if isinstance(size, str):
                    self._check_size(spec.name, size, got, sizes.setdefault(size, got))
        return list(arrays.values())

    def _check_size(self, name: str, size: str, got: int, earlier: int) -> None:
        least, most = self.bounds[size]
        if got != earlier:
            raise ValueError(f"{name} has a {size} of {got}, but an earlier input has {earlier}")
        if got < least or (most is not None and got > most):
            limit = f"at least {least}" if got < least else f"at most {most}"
            raise ValueError(f"{name} has a {size} of {got}, but the model takes {limit}")
