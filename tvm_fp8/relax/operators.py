"""Our operators as Relax operators. Their attributes hold each encoding in full.

Only our code generator builds them, so a quantized module never meets TVM's inexact FP8 casts.
"""

from typing import Any, NamedTuple

from tvm import ir, relax

from ..numerics.scaling import Encoding
from ..ops import OPERATORS, GraphOperator
from ..schedules.core.operator import Operand
from ..schedules.core.tensors import MAX_EXTENT
from .graph import dtype_of, op_name, shape_of

QUANTIZE, LINEAR, CONVOLUTION = "tvm_fp8.quantize", "tvm_fp8.linear", "tvm_fp8.convolution"
ATTENTION, STORE_HEADS = "tvm_fp8.attention", "tvm_fp8.store_heads"
APPEND_HEADS, ROTARY, CAST_ROWS = "tvm_fp8.append_heads", "tvm_fp8.rotary", "tvm_fp8.cast_rows"
GROUPED_LINEAR, TOP_K, ROUTE = "tvm_fp8.grouped_linear", "tvm_fp8.top_k", "tvm_fp8.route"
TAKE_ROWS, COMBINE_ROWS = "tvm_fp8.take_rows", "tvm_fp8.combine_rows"
READ_HEADS = {ATTENTION, STORE_HEADS, APPEND_HEADS}

registered: dict[str, type[GraphOperator]] = {}


class Match(NamedTuple):
    op: GraphOperator
    inputs: dict[str, ir.Expr]


def call(name: str, args: list[ir.Expr], **attrs: str) -> ir.Call:
    return ir.Call(ir.Op.get(f"relax.{name}"), args, attrs=ir.make_node("ir.DictAttrs", **attrs))


def call_of(op: Any, args: list[ir.Expr]) -> ir.Call:
    """A Relax call to an operator that has `attributes`."""
    return call(f"tvm_fp8.{op.name}", args, **op.attributes)


def quantize(x: ir.Expr, encoding: Encoding) -> ir.Call:
    """Gives the data and the grid of scales."""
    return call(QUANTIZE, [x], encoding=encoding.to_json())


def linear(operands: list[ir.Expr], x: Encoding | None, w: Encoding, out_dtype: str) -> ir.Call:
    """The operands are x, its scales if it is quantized, w as (N, K), and its scales."""
    return call(LINEAR, operands, x=x.to_json() if x else "", w=w.to_json(), out_dtype=out_dtype)


def operand_of(expr: ir.Expr) -> Operand:
    return Operand(tuple(shape_of(expr) or ()), dtype_of(expr))


def read_call(call: ir.Call) -> Match:
    name, attributes = op_name(call), {str(key): str(value) for key, value in call.attrs.items()}
    try:
        op = registered[name].from_call(attributes, [operand_of(each) for each in call.args])
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    inputs, largest = dict(zip(op.inputs, call.args, strict=True)), op.operands(*[MAX_EXTENT] * len(op.sizes))
    # A saved graph may have been edited. What has no free size, such as a weight, can be checked now.
    for role, expected in op.unit_operands.items():
        if role in inputs and expected == largest[role] and str(operand_of(inputs[role])) != str(expected):
            raise ValueError(f"{role} does not fit {op}: it is {inputs[role].ty}")
    return Match(op, inputs)


def _infer_type(call: ir.Call, _: Any) -> ir.Type:
    results = read_call(call).op.results([operand_of(each) for each in call.args])
    types = [relax.TensorType(list(shape), dtype) for shape, dtype in results]
    return ir.TupleType(types) if len(types) > 1 else types[0]


def _refuse(_: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    raise ValueError(
        f"TVM's own pipeline cannot build {op_name(call)}: use tvm_fp8.compile, or unless "
        "its scales are static, first run FuseOpsByPattern with the 'tvm_fp8' patterns, and RunCodegen"
    )


def register(operator: type[GraphOperator]) -> None:
    name = f"tvm_fp8.{operator.name}"
    registered[name] = operator
    for key, value in (("FInferType", _infer_type), ("FPurity", True), ("FLegalize", _refuse)):
        ir.register_op_attr(f"relax.{name}", key, value)


for _operator in OPERATORS:
    register(_operator)
