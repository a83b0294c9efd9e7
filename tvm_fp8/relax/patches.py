"""Turns a convolution whose windows tile the image, as a vision transformer's first does, into a matmul."""

import math

from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from . import graph


def _tiles(call: ir.Call) -> bool:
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


@mutator
class _Patcher(PyExprMutator):
    def visit_call_(self, call: ir.Call) -> ir.Expr:
        if not _tiles(call):
            return super().visit_call_(call)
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


def multiply_patches(func: relax.Function) -> relax.Function:
    return _Patcher().visit_expr(func) if any(map(_tiles, graph.bindings_of(func).values())) else func
