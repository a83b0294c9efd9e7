"""Exact and fast FP8 for stock Apache TVM. The names in `__all__` are the whole public interface."""

import importlib
from types import ModuleType

from . import compat  # noqa: F401  (checks TVM's version before anything imports it)

# isort: split
from . import old_names as _old_names
from .intrinsics.by_path import tensor_intrins
from .lowering.constructors import apply, const, max, min, sum
from .lowering.datatypes import register
from .model.compile import compile_model
from .model.model import load_model
from .numerics.codec import decode, encode
from .numerics.formats import Format, get_format
from .programs import compile, explain
from .quantization.recipe import Recipe
from .relax.quantize import quantize_module
from .runtime.attention import attention
from .runtime.grouped_linear import grouped_linear
from .runtime.linear import linear
from .runtime.quantize import quantize
from .runtime.quantized import QuantizedTensor
from .schedules.rules.matmul import MatmulRule
from .tuning.rule import TuningRule
from .tuning.tune import tune

__all__ = [
    "Format",
    "MatmulRule",
    "QuantizedTensor",
    "Recipe",
    "TuningRule",
    "apply",
    "attention",
    "compile",
    "compile_model",
    "const",
    "decode",
    "encode",
    "explain",
    "get_format",
    "grouped_linear",
    "linear",
    "load_model",
    "max",
    "min",
    "quantize",
    "quantize_module",
    "register",
    "sum",
    "tensor_intrins",
    "tune",
]

_old_names.install()


def __getattr__(name: str) -> ModuleType:
    """`tvm_fp8.torch` imports torch, and so waits until it is asked for."""
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".torch", __name__)
