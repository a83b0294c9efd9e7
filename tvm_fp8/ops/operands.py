"""Operands that several operators have: tensors, quantized or not, and the sources of a formula."""

import math
from collections.abc import Mapping
from typing import Any

from ..numerics.formats import Format
from ..numerics.scaling import Encoding, scaling_name
from ..schedules.core.formula import Formula
from ..schedules.core.operator import Operand
from ..schedules.core.tensors import FLOAT_DTYPES

HeldAs = Encoding | str  # quantized, or unscaled in this dtype


def tensor_operands(name: str, held_as: HeldAs, shape: tuple[Any, ...]) -> dict[str, Operand]:
    if isinstance(held_as, str):
        return {name: Operand(shape, held_as)}
    rows = math.prod(shape[1:-1], start=shape[0])
    operands = (
        Operand(held_as.data_shape(*shape), held_as.data_dtype),
        Operand(held_as.grid(rows, shape[-1]), held_as.scale_dtype),
        Operand(held_as.tensor_scale_shape(rows), "float32"),
    )
    return {name + part: operand for part, operand in zip(held_as.parts, operands, strict=False)}


def source_operands(formula: Formula | None, m: Any) -> dict[str, Operand]:
    return {
        source.name: Operand((1 if source.is_shared else m, source.width), source.dtype)
        for source in (formula.sources if formula else ())
    }


def formats_of(encodings: Mapping[str, Encoding]) -> dict[str, Format]:
    scales = {f"{name}_scale": each.scale_format for name, each in encodings.items() if each.scale_format}
    return {name: each.format for name, each in encodings.items()} | scales


def held_key(held_as: HeldAs) -> str:
    """An encoding or a dtype, as an operator's key spells it."""
    if isinstance(held_as, str):
        return held_as
    return f"{held_as.format.name}/{scaling_name(held_as.scaling)}{'/packed' * held_as.packed}"


def static_columns(operand: Operand) -> int:
    if not operand.shape or not isinstance(operand.shape[-1], int):
        raise ValueError("needs the last dimension of its input to be known")
    return operand.shape[-1]


def out_dtype_in(attributes: Mapping[str, str]) -> str:
    if (dtype := attributes["out_dtype"]) not in FLOAT_DTYPES:
        raise ValueError(f"cannot give {dtype}")
    return dtype


def float_dtype(operand: Operand) -> str:
    if operand.dtype not in FLOAT_DTYPES:
        raise ValueError(f"cannot take {operand.dtype}")
    return operand.dtype
