"""Reads Relax's convolutions, and makes them ready for our kernels."""

from typing import Any

from tvm import ir
from tvm.relax import op as R
from tvm.relax.expr_functor import mutator

from ..intrinsics.mma import CHUNK_BYTES
from ..schedules.core.tensors import FLOAT_DTYPES, item_bytes
from ..schedules.core.windows import Slide, Window, fits
from . import graph
from .rewriting import BlockRewriter, rewrite_blocks

AXES = {"nn.conv1d": "W", "nn.conv2d": "HW"}


def is_convolution(value: ir.Expr) -> bool:
    """Whether it convolves floats in one or two dimensions, in a usual layout and with filters of a known
    shape.
    """
    if (axes := AXES.get(graph.op_name(value))) is None or graph.shape_of(value.args[0]) is None:
        return False
    attrs, filters = value.attrs, graph.static_shape_of(value.args[1])
    return (
        all(graph.dtype_of(each) in FLOAT_DTYPES for each in (value, *value.args))
        and attrs.data_layout == attrs.out_layout in (f"NC{axes}", f"N{axes}C")
        and sorted(attrs.kernel_layout) == sorted(f"OI{axes}")
        and all(filters or [0])
    )


def filter_layout(call: ir.Call) -> str:
    """Our kernels read each filter as a row. TVM's loops, which take groups, run along the filters."""
    axes = AXES[graph.op_name(call)]
    return f"O{axes}I" if call.attrs.groups == 1 else f"{axes}IO"


def is_ready(value: ir.Expr) -> bool:
    """Whether it is a convolution with its channels last, and its filters in their layout."""
    if not is_convolution(value) or not value.attrs.data_layout.endswith("C"):
        return False
    return value.attrs.kernel_layout == filter_layout(value)


def window_of(value: ir.Expr) -> Window | None:
    """The window of a convolution that our kernels take, and None for anything else."""
    if not is_ready(value) or value.attrs.groups != 1:
        return None
    attrs, (_, *taps, channels) = value.attrs, graph.static_shape_of(value.args[1]) or []
    padding = attrs.padding[: len(taps)], attrs.padding[len(taps) :]
    window = tuple(
        Slide(*map(int, each)) for each in zip(taps, attrs.strides, attrs.dilation, *padding, strict=True)
    )
    return window if fits(window) and graph.last_size(value.args[0]) == channels else None


def with_attributes(call: ir.Call, args: list[ir.Expr], **changes: Any) -> ir.Call:
    kind = type(call.attrs).__tvm_ffi_type_info__
    fields = {each.name: getattr(call.attrs, each.name) for each in kind.fields}
    return ir.Call(call.op, args, attrs=ir.make_node(kind.type_key, **fields | changes))


@mutator
class _Padder(BlockRewriter):
    def rewrite(self, call: ir.Call) -> ir.Expr | None:
        if window_of(call) is None:
            return None
        x = call.args[0]
        if not (more := -(graph.last_size(x) or 0) % (CHUNK_BYTES // item_bytes(graph.dtype_of(x)))):
            return None
        widths = [*[0] * (2 * x.ty.ndim - 1), more]
        return ir.Call(
            call.op, [R.nn.pad(self.visit_expr(each), widths) for each in call.args], attrs=call.attrs
        )


def pad_channels(mod: ir.IRModule) -> ir.IRModule:
    """Adds channels of zeros up to 16 bytes a pixel, so that a picture's three colours load as one vector."""
    return rewrite_blocks(mod, _Padder())
