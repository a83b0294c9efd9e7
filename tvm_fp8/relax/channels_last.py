"""Puts the channels last in each convolution, and keeps them there through the operators that follow."""

from collections.abc import Iterable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import mutator

from ..schedules.core.formula import OPERATIONS
from . import graph, views
from .convolutions import filter_layout, is_convolution, is_ready, with_attributes
from .rewriting import BlockRewriter, rewrite_blocks

_ELEMENTWISE = {
    *OPERATIONS,
    *("abs", "clip", "log", "maximum", "minimum", "power", "sign", "square", "where", "isinf", "isnan"),
    *("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
    *("logical_and", "logical_not", "logical_or"),
    *("nn.gelu", "nn.gelu_tanh", "nn.leakyrelu", "nn.relu", "nn.silu", "nn.softplus"),
}
_REDUCTIONS = "max", "mean", "min", "sum", "variance"
_POOLS = {f"nn.{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2)}


def _moved(items: Iterable[Any]) -> list[Any]:
    """Axes or their sizes, with the second one last."""
    first, channels, *rest = items
    return [first, *rest, channels]


def _places(axes: Iterable[Any], rank: int) -> list[int]:
    """Where these axes lie once the channels are last."""
    return [_moved(range(rank)).index(int(axis) % rank) for axis in axes]


def _axes_of(permutation: ir.Call) -> list[int]:
    rank, axes = permutation.ty.ndim, permutation.attrs.axes
    return list(range(rank))[::-1] if axes is None else [int(axis) % rank for axis in axes]


@mutator
class _Mover(BlockRewriter):
    """Each tensor that it moves is also transposed back, which is dropped if nothing reads that."""

    def finds_work(self) -> bool:
        self.last: dict[
            ir.Expr, ir.Expr
        ] = {}  # for a tensor of the old graph, whose second axis is its channels
        return any(is_convolution(each) and not is_ready(each) for each in self.bindings.values())

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if not self.bindings or (value := self._value(binding.var, binding.value)) is None:
            super().visit_var_binding_(binding)
        else:
            self.builder_.emit_normalized(relax.VarBinding(binding.var, self.builder_.normalize(value)))

    def _value(self, var: ir.Var, value: ir.Expr) -> ir.Expr | None:
        if graph.op_name(value) == "permute_dims" and value.args[0] in self.last:
            return self._permuted(value.args[0], _axes_of(value))
        if is_convolution(value) and value.attrs.data_layout.endswith("C"):
            return self._convolution(value, self.visit_expr(value.args[0]))
        if (
            graph.shape_of(var) is None
            or var.ty.ndim < 2
            or (moved := self._with_channels_last(value)) is None
        ):
            return None
        self.last[var] = self.builder_.emit(moved)
        return self._permuted(var, range(var.ty.ndim))

    def _permuted(self, tensor: ir.Expr, axes: Sequence[int]) -> ir.Expr:
        """Permutes a tensor of the old graph, by one transposition at most."""
        if tensor in self.last:
            source, axes = self.last[tensor], _places(axes, len(axes))
        elif (before := graph.producer(tensor, "permute_dims", self.bindings)) is not None:
            return self._permuted(before.args[0], [_axes_of(before)[axis] for axis in axes])
        else:
            source = self.visit_expr(tensor)
        return source if list(axes) == sorted(axes) else R.permute_dims(source, list(axes))

    def _operand(self, tensor: ir.Expr, rank: int) -> ir.Expr:
        """An operand with its channels last, ready to be broadcast to this rank."""
        if not (shape := graph.shape_of(tensor)):
            return self.visit_expr(tensor)
        *others, channels = _moved([*[1] * (rank - len(shape)), *shape])
        if tensor not in self.last and all(isinstance(size, int) and size == 1 for size in others):
            return R.reshape(self.visit_expr(tensor), [channels])
        if len(shape) == rank:
            return self._permuted(tensor, _moved(range(rank)))
        return R.permute_dims(
            R.expand_dims(self.visit_expr(tensor), [*range(rank - len(shape))]), _moved(range(rank))
        )

    def _whole(self, tensor: ir.Expr) -> ir.Expr:
        return self._permuted(tensor, _moved(range(tensor.ty.ndim)))

    def _convolution(self, call: ir.Call, x: ir.Expr) -> ir.Expr:
        filters, layout = filter_layout(call), f"N{call.attrs.data_layout[1:].replace('C', '')}C"
        w = self._permuted(call.args[1], [call.attrs.kernel_layout.index(axis) for axis in filters])
        return with_attributes(call, [x, w], data_layout=layout, out_layout=layout, kernel_layout=filters)

    def _with_channels_last(self, call: ir.Expr) -> ir.Expr | None:
        if is_convolution(call):
            return self._convolution(call, self._whole(call.args[0]))
        name = graph.op_name(call)
        if name in _ELEMENTWISE:
            is_moved = any(each in self.last and each.ty.ndim == call.ty.ndim for each in call.args)
            args = (self._operand(each, call.ty.ndim) for each in call.args)
            return ir.Call(call.op, list(args), attrs=call.attrs) if is_moved else None
        if name == "concat":
            parts = getattr(self.bindings.get(call.args[0], call.args[0]), "fields", ())
            if call.attrs.axis is None or not any(each in self.last for each in parts):
                return None
            return R.concat([*map(self._whole, parts)], *_places([call.attrs.axis], call.ty.ndim))
        return self._of_one(call) if name and call.args and call.args[0] in self.last else None

    def _of_one(self, call: ir.Call) -> ir.Expr | None:
        """Rewrites an operator whose first operand has its channels last."""
        name, attrs, (before, *rest) = graph.op_name(call), call.attrs, call.args
        x, rank, rest = self.last[before], before.ty.ndim, [*map(self.visit_expr, rest)]
        if name in views.RESHAPES and tvm_ffi.structural_equal(
            *(list(each.ty.shape)[:2] for each in (call, before))
        ):
            return R.reshape(x, _moved(call.ty.shape))
        if name in _POOLS and attrs.layout == attrs.out_layout and attrs.layout.startswith("NC"):
            layout = "".join(_moved(attrs.layout))
            return with_attributes(call, [x], layout=layout, out_layout=layout)
        if name == "strided_slice" and None not in (axes := graph.integers(rest[0])):
            return ir.Call(
                call.op,
                [x, relax.Tuple([*map(relax.prim_value, _places(axes, rank))]), *rest[1:]],
                attrs=attrs,
            )
        if name == "nn.pad" and attrs.pad_mode == "constant":
            pairs = _moved(zip(attrs.pad_width[::2], attrs.pad_width[1::2], strict=True))
            return with_attributes(call, [x], pad_width=[width for pair in pairs for width in pair])
        if name == "take" and attrs.axis is not None and int(attrs.axis) % rank > 1:
            return with_attributes(call, [x, *rest], axis=int(attrs.axis) % rank - 1)
        if (
            name in _REDUCTIONS
            and attrs.axis
            and (attrs.keepdims or min(int(x) % rank for x in attrs.axis) > 1)
        ):
            return with_attributes(call, [x], axis=_places(attrs.axis, rank))
        return None


def channels_last(mod: ir.IRModule) -> ir.IRModule:
    moved = rewrite_blocks(mod, _Mover())
    is_same = all(moved[name].same_as(func) for name, func in mod.functions_items())
    return mod if is_same else relax.transform.CanonicalizeBindings()(moved)
