"""From a Hopper kernel's sums to the values that it stores."""

from collections.abc import Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import floats
from ...ops.linear import Linear
from ..core.tensors import GPU_OPERATIONS, Tensors, scale_index, source_index
from .block_scales import changes_along_k


def factors_of(op: Linear) -> list[str]:
    """The operands that wait for the whole sum: scales that span K, and the bias."""
    scales = [f"{name}_scale" for name in op.encodings if not changes_along_k(op, name)]
    return scales + (["bias"] if op.bias_dtype else [])


def load_factor(op: Linear, tensors: Tensors, name: str, index: ir.Expr) -> ir.Expr:
    """Past an edge it repeats the last one."""
    scaling = {"x_scale": op.x_scaling, "w_scale": op.w_scaling, "bias": "row"}[name]
    last = (tensors.m if name == "x_scale" else op.n) - 1
    return floats.load(tensors[name], scale_index(scaling, T.min(index, last)))[0]


def with_factors(total: ir.Expr, factors: dict[str, ir.Expr]) -> ir.Expr:
    for name, factor in factors.items():
        total = total + factor if name == "bias" else total * factor
    return total


def finish(op: Linear, tensors: Tensors, row: Any, column: Any, values: Sequence[ir.Expr]) -> list[ir.Expr]:
    """The epilogue of neighbours in a row, all before column N. Past row M it repeats the last one."""
    row = T.min(row, tensors.m - 1)
    if tensors.epilogue:
        return [tensors.epilogue(row, column + nth, value) for nth, value in enumerate(values)]
    if op.epilogue is None:
        return list(values)
    loaded = {
        source: floats.load(
            tensors[source.name], source_index(source, row, column), min(len(values), source.width)
        )
        for source in op.epilogue.sources
    }
    return [
        op.epilogue.evaluate(
            value, {each: loaded[each][nth % each.width] for each in loaded}.__getitem__, GPU_OPERATIONS
        )
        for nth, value in enumerate(values)
    ]
