"""Recognises what one kernel computes, for both the partitioner and the code generator."""

import dataclasses

from tvm import ir

from ..ops.linear import FLOAT_DTYPES, Linear
from .graph import Bindings, before_widening, dtype_of, last_size, producer, static_shape_of, transposed
from .operators import LINEAR, QUANTIZE, Match, read_call


def _unquantized(root: ir.Expr, bindings: Bindings) -> Match | None:
    """matmul(x, permute_dims(w)), in float32."""
    product = producer(root, "matmul", bindings)
    w = None if product is None else transposed(product.args[1], bindings)
    if w is None or dtype_of(product) != "float32":
        return None
    x, w = product.args[0], before_widening(w, bindings)
    shape = static_shape_of(w)
    if not shape or last_size(x) != shape[1] or not {dtype_of(x), dtype_of(w)} <= set(FLOAT_DTYPES):
        return None
    return Match(Linear(shape[0], shape[1], dtype_of(x), dtype_of(w), None, "float32"), {"x": x, "w": w})


def match(root: ir.Expr, bindings: Bindings) -> Match | None:
    """One of our operators or an unquantized linear layer, with the bias that may be added to it."""
    if (addition := producer(root, "add", bindings)) is None:
        for name in (QUANTIZE, LINEAR):
            if (call := producer(root, name, bindings)) is not None:
                return read_call(call)
        return _unquantized(root, bindings)
    product, bias = addition.args if addition.args[0] in bindings else reversed(addition.args)
    inner = match(product, bindings)
    if inner is None or not isinstance(inner.op, Linear) or static_shape_of(bias) != [inner.op.n]:
        return None
    return Match(dataclasses.replace(inner.op, bias_dtype=dtype_of(bias)), inner.inputs | {"bias": bias})
