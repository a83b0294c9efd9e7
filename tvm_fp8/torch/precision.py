"""Chooses the 16-bit type for a torch model's activations, by trying it on an example."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from ..quantization.precision import (
    FLOAT16_LIMIT,
    LEAST_WIDTH,
    MOST_ROUNDING_ERROR,
    SMALL_VALUES,
    WIDE_RANGE,
    Precision,
)
from .probes import CONVOLUTIONS


def _is_convolutional(model: Module) -> bool:
    kinds = [each for each in model.modules() if isinstance(each, (*CONVOLUTIONS, torch.nn.Linear))]
    return 2 * sum(isinstance(each, CONVOLUTIONS) for each in kinds) > len(kinds) + 1


def _run_with(model: Module, run: Callable[[], torch.Tensor], change: Callable[[Any], Any]) -> torch.Tensor:
    """`change` gets each activation that an inner module takes or gives."""

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        is_wide = torch.is_tensor(value) and value.dtype == torch.float32 and value.ndim
        return change(value) if is_wide and value.shape[axis(value)] >= LEAST_WIDTH else value

    def axis(value: torch.Tensor) -> int:
        return 1 if is_convolutional and value.ndim > 2 else -1

    is_convolutional = _is_convolutional(model)
    inner = list(model.modules())[1:]
    hooks = [each.register_forward_pre_hook(lambda _, args: changed(args)) for each in inner]
    hooks += [each.register_forward_hook(lambda _, __, output: changed(output)) for each in inner]
    try:
        with torch.no_grad():
            return run().double().nan_to_num(0, 0, 0)
    finally:
        for each in hooks:
            each.remove()


def precision_of(original: Module, wide: Module, run: Callable[[], torch.Tensor]) -> Precision:
    """`wide` is the original in float32, and `run` gives its main output for an example."""
    matrices = (each for each in original.parameters() if each.ndim == 2)
    dtypes = {each.dtype for each in matrices if each.is_floating_point() and each.itemsize > 1}
    if dtypes == {torch.bfloat16}:
        return Precision("bfloat16", "as in the original")
    largest = [0.0]

    def measure(x: torch.Tensor) -> torch.Tensor:
        largest.extend([float(x.nan_to_num(0, 0, 0).abs().max())] if x.numel() else [])
        return x

    exact = _run_with(wide, run, measure)
    if dtypes == {torch.float16} and max(largest) <= FLOAT16_LIMIT:
        return Precision("float16", "as in the original")
    # Most convolutions stay in 16 bits, where bfloat16 would add a third to the error of the FP8 ones.
    if _is_convolutional(wide) and max(largest) <= SMALL_VALUES:
        return Precision(
            "float16", "which is more exact for convolutions, and has ample range for an example"
        )
    error = (_run_with(wide, run, lambda x: x.bfloat16().float()) - exact).norm()
    if error > MOST_ROUNDING_ERROR * exact.norm():
        return Precision(
            "float32", f"since bfloat16 changes an example's output by {error / exact.norm():.0%}"
        )
    return WIDE_RANGE
