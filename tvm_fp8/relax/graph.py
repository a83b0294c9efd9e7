"""Reading Relax expressions."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import tvm_ffi
from tvm import ir, relax, tirx
from tvm.runtime import Tensor

Bindings = Mapping[ir.Var, ir.Expr]


def is_partitioned(func: relax.Function) -> bool:
    """Whether a user has set the function aside for another code generator."""
    return bool({"Codegen", "Composite"} & set(func.attrs.keys()))


def functions_of(mod: ir.IRModule) -> dict[str, relax.Function]:
    """A module's Relax functions, in the order of their names."""
    items = sorted(mod.functions_items(), key=lambda item: item[0].name_hint)
    return {name.name_hint: func for name, func in items if isinstance(func, relax.Function)}


def bindings_of(func: relax.Function) -> dict[ir.Var, ir.Expr]:
    return {binding.var: binding.value for block in func.body.blocks for binding in block.bindings}


def users_of(bindings: Bindings) -> dict[ir.Expr, set[ir.Var]]:
    """The bindings that read each variable, those that hold a branch or a closure included."""
    users = collections.defaultdict(set)
    for var, value in bindings.items():
        for used in relax.analysis.free_vars(value):
            users[used].add(var)
    return users


def constant_results(func: relax.Function) -> list[bool]:
    """For each result of a function, whether it comes from constants alone."""
    bindings, varying, result = bindings_of(func), set(func.params), func.body.body
    for var, value in bindings.items():
        if varying.intersection(relax.analysis.free_vars(value)):
            varying.add(var)
    while result in bindings:
        result = bindings[result]
    results = result.fields if isinstance(result, relax.Tuple) else [result]
    return [not varying.intersection(relax.analysis.free_vars(each)) for each in results]


def op_name(expr: ir.Expr) -> str:
    is_op = isinstance(expr, ir.Call) and isinstance(expr.op, ir.Op)
    return expr.op.name.removeprefix("relax.") if is_op else ""


def producer(expr: ir.Expr, name: str, bindings: Bindings) -> Any:
    """The call that computes `expr` if it is to the operator `name`, and otherwise None."""
    while isinstance(expr, ir.Var) and expr in bindings:
        expr = bindings[expr]
    return expr if op_name(expr) == name else None


def is_same_value(a: ir.Expr, b: ir.Expr, bindings: Bindings) -> bool:
    """Importers reshape an input anew for each layer that reads it."""
    for name in ("reshape", "astype"):
        first, second = (producer(each, name, bindings) for each in (a, b))
        if first is not None and second is not None and shape_of(first) is not None:
            is_alike = tvm_ffi.structural_equal(first.ty, second.ty)
            return is_alike and is_same_value(first.args[0], second.args[0], bindings)
    return a.same_as(b)


def dtype_of(expr: ir.Expr) -> str:
    return str(expr.ty.dtype) if isinstance(expr.ty, relax.TensorType) else ""


def shape_of(expr: ir.Expr) -> list[int | ir.Expr] | None:
    """The shape, with an int for each dimension that is known. None if the shape is not known."""
    if not isinstance(expr.ty, relax.TensorType) or not isinstance(expr.ty.shape, relax.ShapeExpr):
        return None
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in expr.ty.shape.values]


def last_size(expr: ir.Expr) -> int | None:
    shape = shape_of(expr)
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def static_shape_of(expr: ir.Expr) -> list[int] | None:
    shape = shape_of(expr)
    return shape if shape is not None and all(isinstance(size, int) for size in shape) else None


def constant_value(expr: ir.Expr) -> Tensor | None:
    """The tensor of a constant, and None for anything else."""
    return expr.value if isinstance(expr, ir.GenericConst) and dtype_of(expr) else None


def transposed(expr: ir.Expr, bindings: Bindings) -> ir.Expr | None:
    """The matrix that `expr` is the transpose of."""
    call = producer(expr, "permute_dims", bindings)
    if call is None or call.ty.ndim != 2:
        return None
    return call.args[0] if call.attrs.axes is None or int(call.attrs.axes[0]) % 2 == 1 else None


def before_widening(expr: ir.Expr, bindings: Bindings) -> ir.Expr:
    """`expr`, or the 16-bit tensor that it is an exact float32 copy of."""
    call = producer(expr, "astype", bindings)
    is_widening = call is not None and dtype_of(expr) == "float32"
    return call.args[0] if is_widening and dtype_of(call.args[0]) in ("float16", "bfloat16") else expr


def number(expr: ir.Expr) -> float | None:
    """The value of a constant that has one element."""
    tensor = constant_value(expr)
    return None if tensor is None or math.prod(tensor.shape) != 1 else float(tensor.numpy().item())


def integers(expr: ir.Expr) -> list[int | None]:
    """The integers of a tuple, with None for each that is not known."""
    fields = expr.fields if isinstance(expr, relax.Tuple) else [None]
    return [int(each) if isinstance(each, tirx.IntImm) else None for each in fields]


def is_last_axis(axes: list | None, tensor: ir.Expr) -> bool:
    return axes is not None and [int(axis) % tensor.ty.ndim for axis in axes] == [tensor.ty.ndim - 1]
