"""What a matmul and a convolution share in an unscheduled function: one sum of products, and an epilogue."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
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
class Sum:
    """out[axes] = result, in which `total` is the sum over the `reduced` axes of the product of `factors`."""

    factors: list[ir.Expr]  # those that stay the same along the sum are a part of `result`
    axes: list[ir.Var]
    reduced: list[ir.Var]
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


def require(condition: Any, reason: str) -> None:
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
        require(is_plain, "its loops are split, fused or guarded")
    for block in schedule.get_child_blocks(root):
        try:
            schedule.compute_inline(block)
        except s_tir.ScheduleError:
            left.append(block)
    blocks = [schedule.get(block) for block in left]
    require(
        all(isinstance(block.body, tirx.BufferStore) for block in blocks), "a block is more than one store"
    )
    statements = find(schedule.mod["main"].body, tirx.BufferStore) + find(
        schedule.mod["main"].body, tirx.Evaluate
    )
    require(
        len(statements) == sum(1 + bool(block.init) for block in blocks), "it has statements outside blocks"
    )
    return blocks


def _factors(expr: ir.Expr) -> list[ir.Expr]:
    return [*_factors(expr.a), *_factors(expr.b)] if isinstance(expr, tirx.Mul) else [expr]


def operand_format(ty: ir.Type) -> Format | None:
    dtype = str(ty.dtype)
    require(format_of(ty) or dtype in FLOAT_DTYPES, f"an operand passes through {dtype}")
    return format_of(ty) or BUILT_IN.get(dtype)


def under_casts(value: ir.Expr) -> tuple[ir.Expr, list[ir.Type]]:
    casts = []
    while isinstance(value, tirx.Cast):
        casts.append(value.ty)
        value = value.value
    return value, casts


def require_exact(load: ir.TensorLoad, casts: Sequence[ir.Type]) -> None:
    is_exact = all(holds(operand_format(ty), operand_format(load.ty)) for ty in casts)
    require(is_exact, "an operand is rounded inside the sum: store the rounded values first")


def _summand(block: s_tir.SBlock) -> ir.Expr:
    store, start = block.body, block.init
    require(
        str(store.buffer.dtype) == "float32",
        f"it adds in {store.buffer.dtype}, where each step rounds: add in float32",
    )
    is_zero = (
        isinstance(start, tirx.BufferStore)
        and isinstance(start.value, tirx.FloatImm)
        and start.value.value == 0
    )
    require(is_zero and isinstance(store.value, tirx.Add), "it is not a sum from zero")
    for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
        if tvm_ffi.structural_equal(total, store.buffer[tuple(store.indices)]):
            return term
    raise NotAMatmul("it is not a sum from zero")


def _epilogue(product: s_tir.SBlock, last: s_tir.SBlock, axes: list[ir.Var], total: ir.Var) -> ir.Expr:
    own = [axis.var for axis in last.iter_vars]
    is_elementwise = same(last.body.indices, own) and same(
        [axis.dom.extent for axis in last.iter_vars], product.body.buffer.shape
    )
    require(is_elementwise, "what follows the sum is not elementwise")

    def read_total(load: ir.TensorLoad) -> ir.Expr:
        if not load.source.same_as(product.body.buffer):
            return load
        is_own = all(
            index.same_as(var) or same([index, size], [0, 1])
            for index, var, size in zip(load.indices, own, load.source.shape, strict=True)
        )
        require(is_own, "what follows the sum is not elementwise")
        return total

    for load in find(last.body.value, ir.TensorLoad):
        read_total(load)  # TVM would turn an exception inside its own traversal into another
    result = tvm_ffi.structural_map(last.body.value, (ir.TensorLoad, read_total))
    return substitute(result, dict(zip(own, axes, strict=True)))


def read_sum(func: tirx.PrimFunc) -> Sum:
    has_sum = isinstance(func.body, s_tir.SBlockRealize) and any(
        block.init for block in find(func.body, s_tir.SBlock)
    )
    require(has_sum, "it has no block with a reduction")
    product, *rest = _inlined(func)
    reduced = [axis.var for axis in product.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    require(reduced and len(rest) <= 1, "it is not one sum, with elementwise stages")
    axes, extents = list(product.body.indices), {axis.var: axis.dom.extent for axis in product.iter_vars}
    require(axes, "its result is a single number")
    is_whole = len(set(axes)) == len(axes) == len(extents) - len(reduced) and all(x in extents for x in axes)
    require(
        is_whole and same([extents[axis] for axis in axes], product.body.buffer.shape),
        "it fills only a part of its output",
    )
    value = total = tirx.Var("total", "float32")
    factors = []
    for factor in _factors(_summand(product)):
        if any(has(reduced, var) for var in find(factor, ir.Var)):
            factors.append(factor)
        else:
            value = value * factor
    out = (rest[0] if rest else product).body.buffer
    result = substitute(_epilogue(product, rest[0], axes, total), {total: value}) if rest else value
    read = [load.source for load in find([result, *factors], ir.TensorLoad)]
    require(
        all(has(func.params, buffer) for buffer in (out, *read)),
        "it reads or writes more than its parameters",
    )
    require(not has(read, out), "it reads its own output")
    require(not (rest and has(func.params, product.body.buffer)), "it has two outputs")
    return Sum(factors, axes, reduced, extents, out, total, result)
