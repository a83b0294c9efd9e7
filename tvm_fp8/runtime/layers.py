"""A layer in one call from the host: it quantizes its input, and multiplies that by its weight."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.target import Target

from ..compat.ptx_cycles import release_callers
from ..lowering.pipeline import build
from ..ops import CastRows, Linear, Quantize
from ..schedules.core.records import Records
from ..schedules.core.tensors import parameter
from ..schedules.core.variant import Variant, dispatch
from ..schedules.gemm.hopper import swapped
from ..schedules.gemm.problem import Gemm, Unquantized
from ..schedules.gemm.selection import for_lone_rows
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


def _lone_row(first: Quantize | CastRows, second: Linear) -> Gemm | None:
    """The GEMM that does the work of both for a single row."""
    gemm, find_scale = second.gemm, first.stored_scale if isinstance(first, Quantize) else None
    scale_loads = gemm.epilogue.of_kind("row")
    source = Unquantized("input", scale_loads[0], find_scale) if scale_loads else None
    return source and dataclasses.replace(gemm, unquantized_a=source)


def lone_row_function(
    first: Quantize | CastRows, layers: Sequence[Linear], rank: int, target: Target
) -> Callable[[], tirx.PrimFunc] | None:
    """What makes the one kernel for layers that read the same single row, if there is one.

    It takes the unquantized input, and then for each layer a static scale and its operands from w on.
    The input and the outputs have `rank` axes, which saves the caller a view of each.
    """
    gemms = [gemm for layer in layers if (gemm := _lone_row(first, layer))]
    if not gemms or not (config := for_lone_rows(gemms, target)):
        return None

    def make() -> tirx.PrimFunc:
        ones, made = (1,) * (rank - 1), ("x", "x_scale") if isinstance(first, Quantize) else ("x",)
        signature, problems = [parameter((*ones, first.k), first.x_dtype, "input")], []
        for layer, gemm in zip(layers, gemms, strict=True):
            operands = {**layer.unit_operands, "out": ((*ones, layer.n), layer.out_dtype)}
            params = {name: parameter(*each, name) for name, each in operands.items() if name not in made}
            problems.append((gemm, layer.tensors({"input": signature[0]} | params)))
            signature += params.values()
        tensors = problems[0][1]
        for _, other in problems[1:]:
            other.sizes = tensors.sizes
            tensors.declarations += other.declarations
        variant = Variant("", "", lambda _: swapped.kernel(config, problems), dependent_launch=True)
        return dispatch([variant], tensors, signature, tirx.const(True)).with_attr("global_symbol", "main")

    return make


@functools.cache
def compiled_lone_row(
    first: Quantize | CastRows, layers: tuple[Linear, ...], rank: int, device: Device
) -> Callable[..., None] | None:
    if (make := lone_row_function(first, layers, rank, target := target_of(device))) is None:
        return None
    release_callers()
    return eager_kernel(repr(("lone row", first, layers, rank)), target, lambda: build(make(), target))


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
