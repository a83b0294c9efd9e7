"""A quantized model as data, for any target: its graph, its weights, and what it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from tvm import ir

from ..importers.signature import Input
from ..quantization.report import Report
from ..runtime.tensors import aligned_copy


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
