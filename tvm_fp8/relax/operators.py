"""`quantize` and `linear` as Relax operators. Their attributes hold each encoding in full.

Only our code generator builds them, so a quantized module never meets TVM's inexact FP8 casts.
"""

import math
from typing import Any, NamedTuple

from tvm import ir, relax

from ..numerics.scaling import Encoding
from ..ops.linear import FLOAT_DTYPES, Linear, Operator, Quantize
from .graph import dtype_of, last_size, op_name, shape_of, static_shape_of

QUANTIZE, LINEAR = "tvm_fp8.quantize", "tvm_fp8.linear"


class Match(NamedTuple):
    op: Operator
    inputs: dict[str, ir.Expr]


def _call(name: str, args: list[ir.Expr], **attrs: str) -> ir.Call:
    return ir.Call(ir.Op.get(f"relax.{name}"), args, attrs=ir.make_node("ir.DictAttrs", **attrs))


def quantize(x: ir.Expr, encoding: Encoding) -> ir.Call:
    """Gives the data and the grid of scales."""
    return _call(QUANTIZE, [x], encoding=encoding.to_json())


def linear(operands: list[ir.Expr], x: Encoding | None, w: Encoding, out_dtype: str) -> ir.Call:
    """The operands are x, its scales if it is quantized, w as (N, K), and its scales."""
    return _call(LINEAR, operands, x=x.to_json() if x else "", w=w.to_json(), out_dtype=out_dtype)


def read_call(call: ir.Call) -> Match:
    x, k = call.args[0], last_size(call.args[0])
    if k is None:
        raise ValueError(f"{op_name(call)} needs the last dimension of its input to be known")
    op: Operator
    if op_name(call) == QUANTIZE:
        op, names = Quantize(k, dtype_of(x), Encoding.from_json(call.attrs["encoding"])), ["x"]
    else:
        held_as = Encoding.from_json(call.attrs["x"]) if call.attrs["x"] else dtype_of(x)
        n = (static_shape_of(call.args[-2]) or [0])[0]
        op = Linear(n, k, held_as, Encoding.from_json(call.attrs["w"]), None, str(call.attrs["out_dtype"]))
        names = list(op.operands(1))[:-1]
        if op.out_dtype not in FLOAT_DTYPES:
            raise ValueError(f"{LINEAR} cannot give {op.out_dtype}")
    if "x" not in op.encodings and dtype_of(x) not in FLOAT_DTYPES:
        raise ValueError(f"{op_name(call)} cannot take {dtype_of(x)}")
    inputs = dict(zip(names, call.args, strict=True))
    for name in {"w", "w_scale"} & inputs.keys():  # a saved graph may have been edited
        if (tuple(static_shape_of(inputs[name]) or ()), dtype_of(inputs[name])) != op.operands(1)[name]:
            raise ValueError(f"{name} does not fit {op}: it is {inputs[name].ty}")
    return Match(op, inputs)


def _infer_type(call: ir.Call, _: Any) -> ir.Type:
    op, shape = read_call(call).op, shape_of(call.args[0]) or []
    if isinstance(op, Linear):
        return relax.TensorType([*shape[:-1], op.n], op.out_dtype)
    grid = op.encoding.grid(math.prod(shape[1:-1], start=shape[0]) if len(shape) > 1 else 1, op.k)
    data, scale = (
        relax.TensorType(shape, op.encoding.data_dtype),
        relax.TensorType(grid, op.encoding.scale_dtype),
    )
    return ir.TupleType([data, scale])


def _refuse(_: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    raise ValueError(
        f"TVM's own pipeline cannot build {op_name(call)}: use tvm_fp8.compile, or unless "
        "its scales are static, first run FuseOpsByPattern with the 'tvm_fp8' patterns, and RunCodegen"
    )


for _name in (QUANTIZE, LINEAR):
    for _key, _value in (("FInferType", _infer_type), ("FPurity", True), ("FLegalize", _refuse)):
        ir.register_op_attr(f"relax.{_name}", _key, _value)
