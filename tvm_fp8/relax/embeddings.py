"""Cheaper forms of the steps that embed a model's input: its tokens, or the patches of an image."""

import math

from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from . import graph


def _tiles(call: ir.Call) -> bool:
    """Whether it is a convolution whose windows tile the image, and so a matmul."""
    if graph.op_name(call) != "nn.conv2d" or graph.dtype_of(call) != "float32":
        return False
    attrs, image, kernel = call.attrs, graph.shape_of(call.args[0]), graph.static_shape_of(call.args[1])
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if not image or not kernel or layouts != ("NCHW", "OIHW", "NCHW") or kernel[2:] == [1, 1]:
        return False
    is_plain = attrs.groups == 1 and not any(attrs.padding) and set(attrs.dilation) == {1}
    fits = all(
        isinstance(size, int) and size % step == 0 for size, step in zip(image[2:], kernel[2:], strict=True)
    )
    return is_plain and fits and list(attrs.strides) == kernel[2:]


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
        (batch, n, down, across), (_, *window) = graph.shape_of(call) or [], graph.shape_of(weight) or []
        k, (channels, height, width) = math.prod(window), window
        patches = R.permute_dims(
            R.reshape(image, [batch, channels, down, height, across, width]), [0, 2, 4, 1, 3, 5]
        )
        rows = R.matmul(
            R.reshape(patches, [batch * down * across, k]), R.permute_dims(R.reshape(weight, [n, k]))
        )
        return R.permute_dims(R.reshape(rows, [batch, down, across, n]), [0, 3, 1, 2])


def simplify_embeddings(func: relax.Function) -> relax.Function:
    bindings = graph.bindings_of(func)
    if not any(_tiles(each) or _widens_a_table(each, bindings) for each in bindings.values()):
        return func
    return relax.analysis.remove_all_unused(_Embedder(bindings).visit_expr(func))
