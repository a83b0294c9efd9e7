"""CUDA grids that are too large or empty.

TVM's schedules put batches and rows on y and z, which take no more than 65535 blocks.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx

from ..support.search import find

_MOST_BLOCKS = 65535
_TAGS = "blockIdx.x", "blockIdx.y", "blockIdx.z"


class _Axis(NamedTuple):
    tag: str
    var: ir.Var
    extent: ir.Expr


def _axis_of(statement: tirx.Stmt) -> _Axis | None:
    """Schedules bind an axis in a loop, and kernels that are written by hand in an attribute."""
    if isinstance(statement, tirx.For) and statement.thread_binding is not None:
        axis = _Axis(str(statement.thread_binding.thread_tag), statement.loop_var, statement.extent)
    elif isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent":
        axis = _Axis(str(statement.node.thread_tag), statement.node.var, statement.value)
    else:
        return None
    return axis if axis.tag in _TAGS else None


def _bindings(node: object) -> list[tirx.Stmt]:
    return [each for kind in (tirx.For, tirx.AttrStmt) for each in find(node, kind) if _axis_of(each)]


def _may_overflow(axis: _Axis) -> bool:
    is_small = isinstance(axis.extent, tirx.IntImm) and axis.extent.value <= _MOST_BLOCKS
    return axis.tag != _TAGS[0] and not is_small


def _folded(kernel: tirx.Stmt) -> tirx.Stmt:
    """`kernel` binds the first of a launch's axes. Blocks keep their order, in which x changes fastest."""
    axes = [axis for each in _bindings(kernel) if (axis := _axis_of(each))]
    if not any(map(_may_overflow, axes)):
        return kernel
    extents = dict(sorted({axis.tag: axis.extent.astype("int64") for axis in axes}.items()))
    block = rest = tirx.Var("block", "int64")
    positions = {}
    for tag, extent in extents.items():
        positions[tag], rest = (rest if tag == max(extents) else rest % extent), rest // extent
    values = {axis.var: positions[axis.tag].astype(axis.var.ty.dtype) for axis in axes}
    body = tvm_ffi.structural_map(kernel, ((tirx.For, tirx.AttrStmt), lambda s: s.body if _axis_of(s) else s))
    body = tvm_ffi.structural_map(body, (ir.Var, lambda var: values.get(var, var)))
    binding, blocks = (
        tirx.IterVar(None, block, tirx.IterVar.ThreadIndex, _TAGS[0]),
        math.prod(extents.values()),
    )
    if isinstance(kernel, tirx.AttrStmt):
        return tirx.AttrStmt(binding, "thread_extent", blocks, body)
    zero, kind = tirx.const(0, "int64"), tirx.ForKind.THREAD_BINDING
    return tirx.For(block, zero, blocks, kind, body, binding, kernel.annotations)


def _with_each_launch(func: tirx.PrimFunc, change: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.PrimFunc:
    bindings = _bindings(func.body)
    inner = {each for binding in bindings for each in _bindings(binding.body)}
    changed = {each: change(each) for each in bindings if each not in inner}
    return tvm_ffi.structural_map(func, ((tirx.For, tirx.AttrStmt), lambda each: changed.get(each, each)))


def fold_grids(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives each launch whose y or z could overflow a grid of one axis, which takes 2^31 blocks."""
    return _with_each_launch(func, _folded)


def skip_empty_grids(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Launches a kernel only if it has blocks. TVM would run one, which may not look at the sizes.

    TVM refuses a barrier under any condition, so this is only for kernels whose threads share nothing.
    """

    def guarded(kernel: tirx.Stmt) -> tirx.Stmt:
        extents = [axis.extent for each in _bindings(kernel) if (axis := _axis_of(each))]
        free = [each > 0 for each in extents if not isinstance(each, tirx.IntImm)]
        return tirx.IfThenElse(tirx.all(*free), kernel, None) if free else kernel

    return _with_each_launch(func, guarded)
