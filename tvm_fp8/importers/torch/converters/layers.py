"""Matrix products, convolutions and normalizations, in the forms that quantization and fusion look for."""

from typing import Any

from tvm.relax import op as R

from ....relax.graph import dtype_of
from .elementwise import promoted
from .shapes import spread
from .table import Context, Tensor, axis_of, converts, is_empty, name_of, sizes


@promoted("mm", "bmm", operands=2)
def matmul(c: Context, x: Tensor, y: Tensor) -> Tensor:
    return c.full(c.shape, 0, dtype_of(x)) if is_empty(sizes(x)) else c.emit(R.matmul(x, y))


@promoted("addmm", operands=3)
def addmm(c: Context, bias: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = matmul(c, x, y)
    product = product if alpha == 1 else c.op(R.multiply, product, alpha)
    if beta == 0:  # which leaves out a NaN too
        return product
    return c.op(R.add, bias if beta == 1 else c.op(R.multiply, bias, beta), product)


def per_axis(values: Any, count: int) -> list[Any]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


@promoted("convolution", operands=2)
def convolution(
    c: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    rank, groups = x.ty.ndim - 2, c.size(groups)
    stride, padding, dilation = ([*map(c.size, per_axis(each, rank))] for each in (stride, padding, dilation))
    if is_empty(sizes(x)) or not all(
        isinstance(each, int) for each in (groups, *stride, *padding, *dilation)
    ):
        raise NotImplementedError("its input is empty, or its groups, stride, padding or dilation vary")
    if transposed:
        # That is a plain convolution of the input with gaps, by the mirrored kernel.
        inputs, outputs, *kernel = sizes(weight)
        weight = c.reshape(weight, [groups, inputs // groups, outputs, *kernel])
        weight = c.permute(weight, [0, 2, 1, *range(3, rank + 3)])
        weight = c.reshape(weight, [groups * outputs, inputs // groups, *kernel])
        for nth, axis in enumerate(range(2, rank + 2)):
            weight, reach = c.emit(R.flip(weight, axis)), dilation[nth] * (kernel[nth] - 1)
            zero = c.cast(0, dtype_of(x))
            x = spread(c, x, axis, reach - padding[nth], stride[nth], zero, c.shape[axis] + reach)
        stride, padding = [1] * rank, [0] * rank
    op = (R.nn.conv1d, R.nn.conv2d, R.nn.conv3d)[rank - 1]
    y = c.reshape(c.emit(op(x, weight, stride, padding * 2, dilation, groups)), c.shape)
    return y if bias is None else c.op(R.add, y, c.reshape(bias, [*sizes(bias), *[1] * rank]))


@converts("native_layer_norm")
def layer_norm(
    c: Context, x: Tensor, shape: list[Any], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    if is_empty(sizes(x)):
        raise NotImplementedError("its input is empty")
    (x,), axes = c.operands(x), list(range(x.ty.ndim - len(shape), x.ty.ndim))
    weight, bias = (
        c.full(sizes(x)[axes[0] :], default if each is None else each, dtype_of(x))
        for each, default in ((weight, 1), (bias, 0))
    )
    results = (
        c.emit(R.nn.layer_norm(x, weight, bias, axes, eps)),
        c.emit(R.mean(x, axes, True)),
        c.op(R.rsqrt, c.op(R.add, c.emit(R.variance(x, axes, True)), eps)),
    )
    dtypes = (name_of(each.dtype) for each in c.node.meta["val"])
    return [c.cast(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]


@promoted("_softmax")
def softmax(c: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return c.reshape(c.emit(R.nn.softmax(c.reshape(x, sizes(x) or [1]), axis_of(x, dim))), c.shape)


@promoted("_log_softmax")
def log_softmax(c: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x, axes = c.reshape(x, sizes(x) or [1]), [axis_of(x, dim)]
    shifted = c.op(R.subtract, x, c.emit(R.max(x, axes, True)))
    total = c.emit(R.sum(c.op(R.exp, shifted), axes, True))
    return c.reshape(c.op(R.subtract, shifted, c.op(R.log, total)), c.shape)
