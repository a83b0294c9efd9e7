"""Relax operators on small floats, which TVM's own legalization gets wrong or refuses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, te, tirx
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..lowering.datatypes import format_of, travels_as_codes
from ..lowering.erase import erase_small_floats
from ..lowering.pipeline import uses_small_floats
from ..numerics.formats import Format
from ..schedules.core.tensors import FLOAT_DTYPES
from ..support.search import find
from . import graph
from .convolutions import AXES, with_attributes

# These pass elements on unread, so every code keeps its bits.
_MOVES = {
    *("broadcast_to", "concat", "dynamic_strided_slice", "expand_dims", "flatten", "flip", "gather_elements"),
    *(
        "gather_nd",
        "index_tensor",
        "nn.batch_flatten",
        "permute_dims",
        "repeat",
        "reshape",
        "split",
        "squeeze",
    ),
    *("stack", "strided_slice", "take", "tile", "where", "shape_of", "size", "wrap_param", "null_value"),
    *("to_vdevice", "hint_on_device", "print", "assert_op", "make_closure"),
}
_PLUMBING = ("call_", "invoke_", "builtin.", "memory.", "vm.", "inspect.", "tvm_fp8.")


def _format(ty: ir.Type) -> Format | None:
    return format_of(ty.dtype) if isinstance(ty, relax.TensorType) else None


def _holds_small_floats(ty: ir.Type) -> bool:
    return any(map(_holds_small_floats, ty.fields)) if isinstance(ty, ir.TupleType) else bool(_format(ty))


def _float32_for_small(dtype: tvm_ffi.dtype) -> tvm_ffi.dtype:
    return tvm_ffi.dtype("float32") if format_of(ir.PrimType(dtype)) else dtype


def _broadcast(at: Sequence[ir.Expr], shape: Sequence[ir.Expr]) -> list[Any]:
    """An operand's indices, from those of the result that it is broadcast to."""
    pairs = zip(at[len(at) - len(shape) :], shape, strict=True)
    return [0 if isinstance(size, tirx.IntImm) and size.value == 1 else index for index, size in pairs]


@mutator
class _Widener(PyExprMutator):
    def visit_call_(self, call: ir.Call) -> ir.Expr:
        name, visited = graph.op_name(call), super().visit_call_(call)
        if not name or name in _MOVES or name.startswith(_PLUMBING):
            return visited
        if not any(_holds_small_floats(expr.ty) for expr in (call, *call.args)):
            return visited
        if name == "astype":
            return self._cast(visited.args[0], call.ty)
        if name in ("quantize", "dequantize"):
            return self._cast(self._rescale(visited, name), call.ty)
        are_floats = all(_format(arg.ty) or graph.dtype_of(arg) in FLOAT_DTYPES for arg in call.args)
        if name == "matmul" and are_floats:
            return self._cast(self._matmul(*visited.args), call.ty)
        if name in AXES and are_floats and call.attrs.groups == 1:  # the rule reads the codes as they are
            return self._cast(with_attributes(call, list(visited.args), out_dtype="float32"), call.ty)
        attrs = tvm_ffi.structural_map(call.attrs, (tvm_ffi.dtype, _float32_for_small))
        return self._cast(ir.Call(call.op, [self._widen(arg) for arg in visited.args], attrs=attrs), call.ty)

    def _matmul(self, x: ir.Expr, y: ir.Expr) -> ir.Expr:
        """To float32, with no widened or transposed copy of an operand."""
        product = self.builder_.normalize(R.matmul(x, y, out_dtype="float32"))
        source = self.lookup_binding(y) if isinstance(y, relax.Var) else None
        if source is None or graph.op_name(source) != "permute_dims" or y.ty.ndim < 2:
            return product
        w, axes = source.args[0], source.attrs.axes
        order = [int(axis) % y.ty.ndim for axis in axes] if axes is not None else range(y.ty.ndim)[::-1]
        if any(graph.shape_of(each) is None for each in (x, w, product)):
            return product

        def matmul(x: te.Tensor, w: te.Tensor, shape: Sequence[ir.Expr]) -> te.Tensor:
            k, y_shape = te.reduce_axis((0, x.shape[-1])), [w.shape[axis] for axis in order]

            def element(*at: ir.Expr) -> ir.Expr:
                batch, row = (at[:-2], at[-2:-1]) if len(x.shape) > 1 else (at[:-1], ())
                in_y = [*_broadcast(batch, y_shape[:-2]), k, at[-1]]
                right = w(*(in_y[order.index(axis)] for axis in range(len(order))))
                left = x(*_broadcast(batch, list(x.shape)[:-2]), *row, k)
                return te.sum(tirx.Cast("float32", left) * tirx.Cast("float32", right), k)

            return te.compute(list(shape), element, "linear")

        return self.builder_.call_te(matmul, x, w, product.ty.shape, primfunc_name_hint="linear")

    def _widen(self, value: ir.Expr) -> ir.Expr:
        if not _holds_small_floats(value.ty):
            return value
        if isinstance(value.ty, ir.TupleType):
            return relax.Tuple([self._widen(field) for field in self._fields(value)])
        return self._as_float32(value)

    def _as_float32(self, value: ir.Expr) -> ir.Expr:
        return self.builder_.emit(self._cast(value, relax.TensorType(dtype="float32")))

    def _fields(self, value: ir.Expr) -> list[ir.Expr]:
        return [self.builder_.emit(relax.TupleGetItem(value, index)) for index in range(len(value.ty.fields))]

    def _cast(self, value: ir.Expr, ty: ir.Type) -> ir.Expr:
        value = self.builder_.normalize(value)
        if isinstance(ty, ir.TupleType):
            return relax.Tuple(
                [self._cast(*pair) for pair in zip(self._fields(value), ty.fields, strict=True)]
            )
        if not isinstance(ty, relax.TensorType) or value.ty.dtype == ty.dtype:
            return value

        def cast(x: te.Tensor) -> te.Tensor:
            return te.compute(x.shape, lambda *at: tirx.Cast(ty.dtype.dtype, x(*at)), "cast")

        if graph.shape_of(value) is None:
            raise ValueError("an operator on small floats needs a known shape: give it one with match_cast")
        return self.builder_.call_te(cast, self.builder_.emit(value))

    def _rescale(self, call: ir.Call, name: str) -> ir.Expr:
        x, scale, zero_point = map(self._as_float32, call.args)
        along_axis = [1] * x.ty.ndim
        if along_axis:
            along_axis[call.attrs.axis] = -1
        scale, zero_point = (
            R.reshape(part, along_axis) if part.ty.ndim else part for part in (scale, zero_point)
        )
        return (
            R.add(R.divide(x, scale), zero_point)
            if name == "quantize"
            else R.multiply(R.subtract(x, zero_point), scale)
        )


def _has_type(node: Any, wanted: Any) -> bool:
    return any(fmt and wanted(fmt) for fmt in map(_format, find(node, relax.TensorType)))


def widen_operators(mod: ir.IRModule) -> ir.IRModule:
    """Makes each operator compute in float32 and round once."""
    widener = _Widener(mod)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and _has_type(func, bool):
            widener.builder_.update_func(name, widener.visit_expr(func))
    return widener.builder_.get()


def _retype(ty: ir.PrimType) -> ir.PrimType:
    fmt = format_of(ty)
    return ir.PrimType(fmt.storage) if fmt and travels_as_codes(fmt) else ty


def _unpack(constant: ir.GenericConst) -> ir.Expr:
    tensor = graph.constant_value(constant)
    is_packed = tensor is not None and tensor.dtype.bits < 8
    return relax.const(constant.value.numpy().view(np.uint8)) if is_packed else constant


def retype_as_codes(mod: ir.IRModule) -> ir.IRModule:
    """Gives each tensor whose dtype TVM's runtime cannot carry the dtype of its codes."""
    functions = dict(mod.functions_items())
    if not any(isinstance(f, relax.Function) and _has_type(f, travels_as_codes) for f in functions.values()):
        return mod
    # A function's name holds its type, so the names are made anew.
    builder, renamed = relax.BlockBuilder(ir.IRModule(attrs=mod.attrs, global_infos=mod.global_infos)), {}
    for name, func in functions.items():
        if isinstance(func, relax.Function):
            func = tvm_ffi.structural_map(func, [(ir.PrimType, _retype), (ir.GenericConst, _unpack)])
        elif isinstance(func, tirx.PrimFunc) and uses_small_floats(func):
            func = erase_small_floats(func)
        renamed[name.name_hint] = builder.add_func(func, name.name_hint)
    for name, func in builder.get().functions_items():
        if isinstance(func, relax.Function):
            builder.update_func(
                name, tvm_ffi.structural_map(func, (ir.GlobalVar, lambda old: renamed[old.name_hint]))
            )
    return builder.get()
