"""Cheaper forms of the steps that embed a model's input: its tokens, or the patches of an image."""

import math

from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..schedules.core.windows import Slide, taps_of
from . import graph
from .convolutions import window_of

_MOST_CHANNELS = 16  # with more, a convolution's own kernel reads whole vectors


def _tiles(call: ir.Call) -> bool:
    """Whether it is a convolution whose windows tile a picture, and so a matmul."""
    window = window_of(call)
    if window is None or len(window) != 2 or graph.dtype_of(call) != "float32" or taps_of(window) == 1:
        return False
    _, *image, channels = graph.shape_of(call.args[0]) or []
    return channels < _MOST_CHANNELS and all(
        each == Slide(each.taps, each.taps) and isinstance(size, int) and size % each.taps == 0
        for each, size in zip(window, image, strict=True)
    )


def _widens_a_table(call: ir.Call, bindings: graph.Bindings) -> bool:
    """TVM would widen all of it on each call, and not only the rows that are taken."""
    return graph.op_name(call) == "take" and not graph.before_widening(call.args[0], bindings).same_as(
        call.args[0]
    )


@mutator
class _Embedder(PyExprMutator):
    def __init__(self, bindings: graph.Bindings) -> None:
        super().__init__()
        self.bindings = bindings

    def visit_call_(self, call: ir.Call) -> ir.Expr:
        if _tiles(call):
            return self._multiplied(call)
        if _widens_a_table(call, self.bindings):
            table, indices = graph.before_widening(call.args[0], self.bindings), call.args[1]
            rows = ir.Call(call.op, [self.visit_expr(table), self.visit_expr(indices)], attrs=call.attrs)
            return R.astype(rows, "float32")
        return super().visit_call_(call)

    def _multiplied(self, call: ir.Call) -> ir.Expr:
        image, weight = map(self.visit_expr, call.args)
        (batch, down, across, n), (_, *window) = graph.shape_of(call) or [], graph.shape_of(weight) or []
        k, (height, width, channels) = math.prod(window), window
        patches = R.permute_dims(
            R.reshape(image, [batch, down, height, across, width, channels]), [0, 1, 3, 2, 4, 5]
        )
        rows = R.matmul(
            R.reshape(patches, [batch * down * across, k]), R.permute_dims(R.reshape(weight, [n, k]))
        )
        return R.reshape(rows, [batch, down, across, n])


def simplify_embeddings(func: relax.Function) -> relax.Function:
    bindings = graph.bindings_of(func)
    if not any(_tiles(each) or _widens_a_table(each, bindings) for each in bindings.values()):
        return func
    return relax.analysis.remove_all_unused(_Embedder(bindings).visit_expr(func))
