"""Recognises a matmul on small floats in a sum, however it is written."""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...lowering.datatypes import format_of
from ...numerics.formats import Format
from ...support.search import find
from .sums import Sum, has, operand_format, require, require_exact, same, under_casts


@dataclass(frozen=True)
class Factor:
    """One of the two matrices, and whatever changes along K that its elements are multiplied by."""

    load: ir.TensorLoad
    format: Format | None  # None is float32
    scales: tuple[ir.Expr, ...]

    @property
    def axes(self) -> list[ir.Expr]:
        return list(self.load.indices)


def span_of(scale: ir.Expr, k: ir.Var) -> int:
    """How many neighbours along K are sure to share a value."""
    divisors = [
        d.b.value for d in find(scale, tirx.FloorDiv) if d.a.same_as(k) and isinstance(d.b, tirx.IntImm)
    ]
    return math.gcd(*divisors) if len(divisors) == sum(var.same_as(k) for var in find(scale, ir.Var)) else 1


def _matrix_under(factor: ir.Expr, k: ir.Var) -> ir.TensorLoad | None:
    load, casts = under_casts(factor)
    if not isinstance(load, ir.TensorLoad) or not has(load.indices, k):
        return None
    require_exact(load, casts)
    return load


def matrices_in(found: Sum) -> tuple[Factor, Factor]:
    """The two matrices of a sum over one axis. The second has the output's last axis."""
    (k,), factors, axes, extents = found.reduced, found.factors, found.axes, found.extents
    matrices = [(factor, load) for factor in factors if (load := _matrix_under(factor, k)) is not None]
    require(len(matrices) == 2, "it is not a product of two operands, each cast to float32")
    others = [factor for factor in factors if not has((each for each, _ in matrices), factor)]
    a, b = sorted((load for _, load in matrices), key=lambda load: has(load.indices, axes[-1]))
    require(
        has(b.indices, axes[-1]) and not has(a.indices, axes[-1]),
        "the output's last axis is not one operand's own",
    )
    require(format_of(a.ty) or format_of(b.ty), "neither operand is a small float")
    for load in (a, b):
        is_direct = all(
            same([extents[index]], [size]) if index in extents else same([index, size], [0, 1])
            for index, size in zip(load.indices, load.source.shape, strict=True)
        )
        variables = [index for index in load.indices if index in extents]
        require(len(set(variables)) == len(variables), f"{load.source.name} is read along a diagonal")
        require(is_direct, f"{load.source.name} is sliced, or indexed by more than its axes")

    scales: tuple[list[ir.Expr], list[ir.Expr]] = [], []
    for factor in others:
        variables = find(factor, ir.Var)
        is_of_b = has(variables, axes[-1])
        own = (b if is_of_b else a).indices
        require(
            all(has(own, axis) for axis in axes if has(variables, axis)),
            "a scale varies with M, N and K at once",
        )
        scales[is_of_b].append(factor)
    left, right = (
        Factor(load, operand_format(load.ty), tuple(each)) for load, each in zip((a, b), scales, strict=True)
    )
    return left, right
