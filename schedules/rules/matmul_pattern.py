"""Recognises a matmul on small floats in an unscheduled function, however it is written."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight.analysis import get_root_block

from ...lowering.datatypes import format_of
from ...numerics.exact import holds
from ...numerics.formats import BUILT_IN, Format
from ...support.search import find
from ..core.tensors import FLOAT_DTYPES


class NotAMatmul(Exception):
    """Says why the tensor cores cannot take a function."""


@dataclass(frozen=True)
class Factor:
    """One of the two matrices, and whatever changes along K that its elements are multiplied by."""

    load: ir.TensorLoad
    format: Format | None  # None is float32
    scales: tuple[ir.Expr, ...]

    @property
    def axes(self) -> list[ir.Expr]:
        return list(self.load.indices)


@dataclass(frozen=True)
class Matmul:
    """out[axes] = result, in which `total` is the sum of a * b over k."""

    a: Factor
    b: Factor  # has the last of the axes
    axes: list[ir.Var]
    k: ir.Var
    extents: Mapping[ir.Var, ir.Expr]
    out: ir.Var
    total: ir.Var
    result: ir.Expr


def substitute(expr: ir.Expr, values: Mapping[ir.Var, Any]) -> ir.Expr:
    def value_of(var: ir.Var) -> ir.Expr:
        return tirx.Cast(var.ty.dtype, values[var]) if var in values else var

    return tvm_ffi.structural_map(expr, (ir.Var, value_of))


def has(items: Iterable[ir.Expr], var: ir.Expr) -> bool:
    return any(item.same_as(var) for item in items)


def span_of(scale: ir.Expr, k: ir.Var) -> int:
    """How many neighbours along K are sure to share a value."""
    divisors = [
        d.b.value for d in find(scale, tirx.FloorDiv) if d.a.same_as(k) and isinstance(d.b, tirx.IntImm)
    ]
    return math.gcd(*divisors) if len(divisors) == sum(var.same_as(k) for var in find(scale, ir.Var)) else 1


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise NotAMatmul(reason)


def same(left: Iterable[Any], right: Iterable[Any]) -> bool:
    def plain(items: Iterable[Any]) -> list[Any]:
        return [item.value if isinstance(item, tirx.IntImm) else item for item in items]

    return bool(tvm_ffi.structural_equal(plain(left), plain(right)))


def _inlined(func: tirx.PrimFunc) -> list[s_tir.SBlock]:
    """The blocks that are left when elementwise stages are folded into those that read them."""
    schedule, left = s_tir.Schedule(func, error_render_level="none"), []
    root = get_root_block(schedule)
    for block in schedule.get_child_blocks(root):
        loops = [schedule.get(loop) for loop in schedule.get_loops(block)]
        realize, axes = loops[-1].body if loops else None, schedule.get(block).iter_vars
        extents = {loop.loop_var: loop.extent for loop in loops}
        is_plain = (
            isinstance(realize, s_tir.SBlockRealize)
            and same([realize.predicate], [1])
            and len(axes) == len(loops)
            and set(realize.iter_values) == set(extents)
            and same([extents[var] for var in realize.iter_values], [axis.dom.extent for axis in axes])
            and same([loop.min for loop in loops], [0] * len(loops))
            and all(outer.body.same_as(inner) for outer, inner in itertools.pairwise(loops))
        )
        _require(is_plain, "its loops are split, fused or guarded")
    for block in schedule.get_child_blocks(root):
        try:
            schedule.compute_inline(block)
        except s_tir.ScheduleError:
            left.append(block)
    blocks = [schedule.get(block) for block in left]
    _require(
        all(isinstance(block.body, tirx.BufferStore) for block in blocks), "a block is more than one store"
    )
    statements = find(schedule.mod["main"].body, tirx.BufferStore) + find(
        schedule.mod["main"].body, tirx.Evaluate
    )
    _require(
        len(statements) == sum(1 + bool(block.init) for block in blocks), "it has statements outside blocks"
    )
    return blocks


def _factors(expr: ir.Expr) -> list[ir.Expr]:
    return [*_factors(expr.a), *_factors(expr.b)] if isinstance(expr, tirx.Mul) else [expr]


def _format(ty: ir.Type) -> Format | None:
    dtype = str(ty.dtype)
    _require(format_of(ty) or dtype in FLOAT_DTYPES, f"an operand passes through {dtype}")
    return format_of(ty) or BUILT_IN.get(dtype)


def _matrix_under(factor: ir.Expr, k: ir.Var) -> ir.TensorLoad | None:
    casts = []
    while isinstance(factor, tirx.Cast):
        casts.append(factor.ty)
        factor = factor.value
    if not isinstance(factor, ir.TensorLoad) or not has(factor.indices, k):
        return None
    is_exact = all(holds(_format(ty), _format(factor.ty)) for ty in casts)
    _require(is_exact, "an operand is rounded inside the sum: store the rounded values first")
    return factor


def _summand(block: s_tir.SBlock) -> ir.Expr:
    store, start = block.body, block.init
    _require(
        str(store.buffer.dtype) == "float32",
        f"it adds in {store.buffer.dtype}, where each step rounds: add in float32",
    )
    is_zero = (
        isinstance(start, tirx.BufferStore)
        and isinstance(start.value, tirx.FloatImm)
        and start.value.value == 0
    )
    _require(is_zero and isinstance(store.value, tirx.Add), "it is not a sum from zero")
    for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
        if tvm_ffi.structural_equal(total, store.buffer[tuple(store.indices)]):
            return term
    raise NotAMatmul("it is not a sum from zero")


def _epilogue(product: s_tir.SBlock, last: s_tir.SBlock, axes: list[ir.Var], total: ir.Var) -> ir.Expr:
    own = [axis.var for axis in last.iter_vars]
    is_elementwise = same(last.body.indices, own) and same(
        [axis.dom.extent for axis in last.iter_vars], product.body.buffer.shape
    )
    _require(is_elementwise, "what follows the sum is not elementwise")

    def read_total(load: ir.TensorLoad) -> ir.Expr:
        if not load.source.same_as(product.body.buffer):
            return load
        is_own = all(
            index.same_as(var) or same([index, size], [0, 1])
            for index, var, size in zip(load.indices, own, load.source.shape, strict=True)
        )
        _require(is_own, "what follows the sum is not elementwise")
        return total

    for load in find(last.body.value, ir.TensorLoad):
        read_total(load)  # TVM would turn an exception inside its own traversal into another
    result = tvm_ffi.structural_map(last.body.value, (ir.TensorLoad, read_total))
    return substitute(result, dict(zip(own, axes, strict=True)))


def match(func: tirx.PrimFunc) -> Matmul:
    has_sum = isinstance(func.body, s_tir.SBlockRealize) and any(
        block.init for block in find(func.body, s_tir.SBlock)
    )
    _require(has_sum, "it has no block with a reduction")
    product, *rest = _inlined(func)
    reduced = [axis.var for axis in product.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    _require(len(reduced) == 1 and len(rest) <= 1, "it is not one sum over one axis, with elementwise stages")
    (k,), axes = reduced, list(product.body.indices)
    _require(axes, "its result is a single number")
    extents = {axis.var: axis.dom.extent for axis in product.iter_vars}
    is_whole = len(set(axes)) == len(axes) == len(extents) - 1 and all(axis in extents for axis in axes)
    _require(
        is_whole and same([extents[axis] for axis in axes], product.body.buffer.shape),
        "it fills only a part of its output",
    )

    factors = _factors(_summand(product))
    matrices = [(factor, load) for factor in factors if (load := _matrix_under(factor, k)) is not None]
    _require(len(matrices) == 2, "it is not a product of two operands, each cast to float32")
    others = [factor for factor in factors if not has((each for each, _ in matrices), factor)]
    a, b = sorted((load for _, load in matrices), key=lambda load: has(load.indices, axes[-1]))
    _require(
        has(b.indices, axes[-1]) and not has(a.indices, axes[-1]),
        "the output's last axis is not one operand's own",
    )
    _require(format_of(a.ty) or format_of(b.ty), "neither operand is a small float")
    for load in (a, b):
        is_direct = all(
            same([extents[index]], [size]) if index in extents else same([index, size], [0, 1])
            for index, size in zip(load.indices, load.source.shape, strict=True)
        )
        variables = [index for index in load.indices if index in extents]
        _require(len(set(variables)) == len(variables), f"{load.source.name} is read along a diagonal")
        _require(is_direct, f"{load.source.name} is sliced, or indexed by more than its axes")

    value = total = tirx.Var("total", "float32")
    scales: tuple[list[ir.Expr], list[ir.Expr]] = [], []
    for factor in others:
        variables = find(factor, ir.Var)
        if not has(variables, k):
            value = value * factor
            continue
        is_of_b = has(variables, axes[-1])
        own = (b if is_of_b else a).indices
        _require(
            all(has(own, axis) for axis in axes if has(variables, axis)),
            "a scale varies with M, N and K at once",
        )
        scales[is_of_b].append(factor)

    out = (rest[0] if rest else product).body.buffer
    result = substitute(_epilogue(product, rest[0], axes, total), {total: value}) if rest else value
    read = [load.source for expr in (a, b, result, *others) for load in find(expr, ir.TensorLoad)]
    _require(
        all(has(func.params, buffer) for buffer in (out, *read)),
        "it reads or writes more than its parameters",
    )
    _require(not has(read, out), "it reads its own output")
    _require(not (rest and has(func.params, product.body.buffer)), "it has two outputs")
    left, right = (
        Factor(load, _format(load.ty), tuple(each)) for load, each in zip((a, b), scales, strict=True)
    )
    return Matmul(left, right, axes, k, extents, out, total, result)
