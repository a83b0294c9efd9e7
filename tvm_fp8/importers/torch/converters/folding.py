"""Works out small constants at import, such as the positions of a window, which spares TVM their kernels."""

import math
from typing import Any

import numpy as np
from tvm import ir, relax

from ....relax.graph import constant_value, dtype_of, op_name, static_shape_of

_MOST_VALUES = 4096
# NumPy rounds these as a kernel would.
_EXACT: dict[str, Any] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "equal": np.equal, "less": np.less,
    "less_equal": np.less_equal, "greater": np.greater, "greater_equal": np.greater_equal, "abs": np.abs,
    "logical_and": np.logical_and, "logical_or": np.logical_or, "logical_xor": np.logical_xor,
    "floor": np.floor, "isnan": np.isnan, "where": np.where, "astype": np.asarray,
}  # fmt: skip
_ON_INTEGERS = {"minimum": np.minimum, "maximum": np.maximum, "floor_divide": np.floor_divide}
_KEEPS_ORDER = ("reshape", "expand_dims", "squeeze")


def folded(call: ir.Expr) -> ir.Expr:
    """The constant that a normalized call gives, or else the call."""
    name, shape, dtype = op_name(call), static_shape_of(call), dtype_of(call)
    function = _EXACT.get(name) or (_ON_INTEGERS.get(name) if "int" in dtype else None)
    if shape is None or not 0 < math.prod(shape) <= _MOST_VALUES or not (function or name in _KEEPS_ORDER):
        return call
    tensors = [constant_value(each) for each in call.args if dtype_of(each)]
    if any(each is None for each in tensors):
        return call
    arrays = [each.numpy() for each in tensors if each is not None]
    with np.errstate(all="ignore"):
        return relax.const(np.asarray(function(*arrays) if function else arrays[0]).reshape(shape), dtype)
