"""A layer in one call from the host: it quantizes its input, and multiplies that by its weight."""

import dataclasses
import functools
from collections.abc import Callable

from tvm import tirx
from tvm.target import Target

from ..compat.ptx_cycles import release_callers
from ..lowering.pipeline import build
from ..ops import CastRows, Linear, Quantize
from ..schedules.core.records import Records
from ..schedules.core.tensors import parameter
from ..schedules.core.variant import Variant, dispatch
from ..schedules.gemm.problem import Unquantized
from ..schedules.gemm.selection import for_a_lone_row
from .kernels import eager_kernel, target_of
from .tensors import Device

_LAUNCH = "tirx.kernel_launch_params"


def layer_function(first: Quantize | CastRows, second: Linear, target: Target) -> tirx.PrimFunc:
    """Its arguments are a flag, the unquantized input, and then the operands of `second`.

    With the flag at 0, it takes the quantized input as it finds it. A static scale is that input's scale.
    """
    m, quantizes = tirx.Var("m", "int64"), tirx.Var("quantizes", "int32")
    operands = {"input": first.operands(m)["x"]} | second.operands(m)
    params = {name: parameter(shape, dtype, name) for name, (shape, dtype) in operands.items()}
    scale = "scale" if isinstance(first, CastRows) else "data_scale"
    of_first = {"x": params["input"], "data": params["x"], scale: params["x_scale"]}
    signature, records, steps = [quantizes, *params.values()], Records.open(None, target), []
    for op, own in ((first, of_first), (second, {name: params[name] for name in second.unit_operands})):
        tensors = op.tensors(own)
        steps.append(dispatch(records.variants(op, target), tensors, signature, op.has_output(tensors)))
    body = tirx.SeqStmt([tirx.IfThenElse(quantizes != 0, steps[0].body, None), steps[1].body])
    attrs = {"global_symbol": "main", "tirx.is_scheduled": True}
    if all(_LAUNCH in each.attrs for each in steps):
        attrs[_LAUNCH] = steps[0].attrs[_LAUNCH]
    return tirx.PrimFunc(signature, body).with_attr(attrs)


def lone_row_variant(first: Quantize | CastRows, second: Linear, target: Target) -> Variant | None:
    """The one kernel that does the work of both for a single row, if there is one."""
    gemm, find_scale = second.gemm, first.stored_scale if isinstance(first, Quantize) else None
    scale_loads = gemm.epilogue.of_kind("row")
    source = Unquantized("input", scale_loads[0], find_scale) if scale_loads else None
    return source and for_a_lone_row(dataclasses.replace(gemm, unquantized_a=source), target)


def lone_row_function(first: Quantize | CastRows, second: Linear, rank: int, target: Target) -> tirx.PrimFunc:
    """Its arguments are the unquantized input, a static scale, and the operands of `second` from w on.

    The input and the output have `rank` axes, which saves the caller a view of each.
    """
    variant, ones = lone_row_variant(first, second, target), (1,) * (rank - 1)
    assert variant
    operands = {"input": ((*ones, second.k), first.x_dtype), **second.unit_operands}
    operands["out"] = (*ones, second.n), second.out_dtype
    made = ("x", "x_scale") if isinstance(first, Quantize) else ("x",)
    params = {name: parameter(*each, name) for name, each in operands.items() if name not in made}
    tensors = second.tensors(params)
    func = dispatch([variant], tensors, list(params.values()), second.has_output(tensors))
    return func.with_attr("global_symbol", "main")


@functools.cache
def compiled_lone_row(
    first: Quantize | CastRows, second: Linear, rank: int, device: Device
) -> Callable[..., None] | None:
    if lone_row_variant(first, second, target := target_of(device)) is None:
        return None
    release_callers()
    return eager_kernel(
        repr(("lone row", first, second, rank)),
        target,
        lambda: build(lone_row_function(first, second, rank, target), target),
    )


@functools.cache
def compiled_layer(first: Quantize | CastRows, second: Linear, device: Device) -> Callable[..., None]:
    target = target_of(device)
    records = Records.open(None, target)

    def compile_kernels() -> object:
        func = layer_function(first, second, target)
        if device.kind == "cuda":
            release_callers()
        return build(func, target)

    description = repr([(op, records.ranges(op)) for op in (first, second)])
    return eager_kernel(description, target, compile_kernels)
