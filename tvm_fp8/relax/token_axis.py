"""Proves that an operator treats each token apart, so that tokens of any sequences may lie side by side."""

from collections.abc import Collection
from typing import Any

from tvm import ir, relax

from ..support.search import find
from . import graph, operators
from .views import RESHAPES, Size

_ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "floor_divide", "floor_mod"),
    *("negative", "abs", "sign", "square", "sqrt", "rsqrt", "exp", "log", "cos", "sin", "tanh", "erf"),
    *("sigmoid", "floor", "ceil", "round", "clip", "astype", "where", "isnan", "isinf"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")),
    *("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softplus", "nn.leakyrelu"),
)
# If these worked along the tokens, their result would not have as many.
_SHOWN_BY_SHAPE = (
    "permute_dims",
    "broadcast_to",
    "matmul",
    "mean",
    "variance",
    "sum",
    "max",
    "min",
)
# Their last axis is static. Those of experts move a token's rows among the others, and bring them back.
_BY_ROW = (
    *(operators.QUANTIZE, operators.LINEAR, operators.GROUPED_LINEAR),
    *(operators.TOP_K, operators.ROUTE, operators.TAKE_ROWS, operators.COMBINE_ROWS),
)
_ALONG_AXES = ("strided_slice", "concat", "take", "nn.softmax", "nn.layer_norm", "nn.rms_norm")


class TokenAxis:
    """For a graph whose input is (batch, length), and which will run with a batch of one."""

    def __init__(self, batch: ir.Var, length: ir.Var, picks: Collection[int]) -> None:
        """`picks` has each number of experts that a layer gives a token to."""
        self.batch, self.length, self._picks = batch, length, picks

    def is_in(self, value: Any) -> bool:
        return any(each.same_as(self.length) for each in find(value, ir.Var))

    def _axes(self, tensor: ir.Expr) -> list[int]:
        sizes = enumerate(graph.shape_of(tensor) or ())
        return [axis for axis, size in sizes if not isinstance(size, int) and self.is_in(size)]

    def of(self, tensor: ir.Expr, or_picks: bool = False) -> int | None:
        """The one axis that counts tokens, or their picks of experts, if there is one."""
        axes, counts = self._axes(tensor), {1, *self._picks} if or_picks else {1}
        forms = [Size.of(*batch, self.length, count) for batch in ((), (self.batch,)) for count in counts]
        return (
            axes[0] if len(axes) == 1 and Size.of((graph.shape_of(tensor) or ())[axes[0]]) in forms else None
        )

    def _outer(self, tensor: ir.Expr) -> int:
        return Size.of(*(graph.shape_of(tensor) or ())[: self.of(tensor, or_picks=True)]).number

    def keeps_tokens_apart(self, call: ir.Call) -> bool:
        name = graph.op_name(call)
        if name in _BY_ROW:
            return True
        parts = [
            each for arg in call.args for each in (arg.fields if isinstance(arg, relax.Tuple) else [arg])
        ]
        tensors = [each for each in (call, *parts) if graph.dtype_of(each)]
        if not graph.dtype_of(call) or any(graph.shape_of(each) is None for each in tensors):
            return False
        if name not in ("reshape", "broadcast_to") and self.is_in(
            [p for p in parts if not graph.dtype_of(p)]
        ):
            return False
        tensors = [each for each in tensors if self._axes(each)]
        if not tensors:
            return True
        if any(self.of(each, or_picks=True) is None for each in (call, *tensors)):
            return False
        if name in RESHAPES:
            is_alike = (self.of(call) is None) == (self.of(call.args[0]) is None)
            return (
                is_alike and bool(self._axes(call.args[0])) and self._outer(call) == self._outer(call.args[0])
            )
        if name in _ALONG_AXES:
            return self.of(parts[0], or_picks=True) not in _worked_axes(call, parts[0].ty.ndim)
        return name in _ELEMENTWISE or name in _SHOWN_BY_SHAPE


def _worked_axes(call: ir.Call, rank: int) -> list[int]:
    if graph.op_name(call) == "strided_slice":
        axes = call.args[1].fields
    else:
        axes = call.attrs.axes if "norm" in graph.op_name(call) else [call.attrs.axis or 0]
    return [int(axis) % rank for axis in axes]
