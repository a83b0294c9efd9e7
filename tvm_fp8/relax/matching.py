"""Recognises the calls that our kernels compute, for our own pipeline and for BYOC's patterns alike."""

from tvm import ir
from tvm.target import Target

from ..lowering.targets import is_cuda
from ..ops import Convolution, Linear
from ..schedules.core.tensors import FLOAT_DTYPES
from .convolutions import window_of
from .graph import Bindings, before_widening, dtype_of, last_size, op_name, static_shape_of, transposed
from .operators import Match, operand_of, read_call, registered


def match_call(value: ir.Expr) -> Match | None:
    return read_call(value) if op_name(value) in registered else None


def match_convolution(value: ir.Expr) -> Match | None:
    if (window := window_of(value)) is None:
        return None
    x, w = value.args
    layer = Linear(last_size(value) or 0, 0, dtype_of(x), dtype_of(w), None, dtype_of(value))
    return Match(Convolution.of(layer, window, operand_of(x)), {"x": x, "w": w})


def match_unquantized(value: ir.Expr, bindings: Bindings, target: Target) -> Match | None:
    """matmul(x, permute_dims(w)): in float32 on a CPU, and of two like 16-bit operands on a GPU."""
    w = transposed(value.args[1], bindings) if op_name(value) == "matmul" else None
    if w is None:
        return None
    x, w = value.args[0], before_widening(w, bindings)
    shape, dtypes = static_shape_of(w), [dtype_of(each) for each in (x, w, value)]
    if not shape or last_size(x) != shape[1] or not set(dtypes) <= set(FLOAT_DTYPES):
        return None
    if not (dtypes[0] == dtypes[1] != "float32" if is_cuda(target) else dtypes[2] == "float32"):
        return None
    return Match(Linear(shape[0], shape[1], dtypes[0], dtypes[1], None, dtypes[2]), {"x": x, "w": w})


def match_bias(layer: Match, result: ir.Var, user: ir.Expr) -> Match | None:
    """The layer with what `user` adds to its result, if that is a bias."""
    others = [each for each in user.args if not each.same_as(result)] if op_name(user) == "add" else []
    op = layer.op.with_bias(operand_of(others[0])) if len(others) == 1 else None
    return None if op is None else Match(op, layer.inputs | {"bias": others[0]})
