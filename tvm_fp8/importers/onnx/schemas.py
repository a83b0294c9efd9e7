"""What ONNX itself says of a node: its schema, its outputs' types, and its definition by other operators."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from .builder import invalid, unsupported
from .converters import TABLE
from .table import NEWEST_OPSET
from .tensors import Tensor, describe

# What a name stands for. A sequence is a list, and an empty optional is None.
Value = Tensor | list[Tensor] | None

_DTYPES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "float4_e2m1fn", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}
# A constant of more elements than this is no shape, so ONNX's shape inference has no use for its values.
_MOST_SHAPE_DATA = 64


def dtype_name(code: int) -> str:
    name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
    if name in ("UNDEFINED", code) or helper.tensor_dtype_to_np_dtype(code).name not in _DTYPES:
        raise unsupported(f"the dtype {name} is not supported")
    return helper.tensor_dtype_to_np_dtype(code).name


def _type_of(value: Value) -> onnx.TypeProto:
    assert isinstance(value, Tensor)
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), shape)


def defaults_of(schema: onnx.defs.OpSchema) -> dict[str, AttributeProto]:
    return {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}


def schema_of(node: NodeProto, opset: int) -> onnx.defs.OpSchema:
    if node.domain not in ("", "ai.onnx") or node.op_type not in TABLE:
        raise unsupported(f"the operator {node.op_type} is not supported")
    if not onnx.defs.has(node.op_type, opset):
        raise invalid(f"opset {opset} has no such operator")
    schema, since = onnx.defs.get_schema(node.op_type, opset), TABLE[node.op_type].since
    if not since <= schema.since_version <= NEWEST_OPSET:
        raise unsupported(f"{node.op_type} is supported in opsets {since} to {NEWEST_OPSET}, not in {opset}")
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            raise invalid(f"opset {opset} gives it no attribute {attribute.name}")
    return schema


def inferred_types(
    schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Value], opset: int
) -> dict[str, onnx.TypeProto]:
    """The outputs' types. ONNX also checks the inputs' number and dtypes, and the attributes' types."""
    named = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    for value in tensors.values():
        is_widened_at_once = node.op_type == "DequantizeLinear" and value.constant is not None
        if value.dtype not in _DTYPES and not is_widened_at_once:
            raise unsupported(f"the dtype {value.dtype} is not supported")
    if len(tensors) < len(named):
        if not any(word in node.op_type for word in ("Sequence", "Optional", "Identity")):
            raise invalid("it takes tensors, and is given a sequence or an empty optional")
        return {}
    if node.op_type.startswith(("Sequence", "Optional")) or schema.deprecated:
        return {}
    data = {  # it would read some int32 inputs as int64
        name: numpy_helper.from_array(value.constant)
        for name, value in tensors.items()
        if value.constant is not None and value.constant.size <= _MOST_SHAPE_DATA and value.dtype != "int32"
    }
    types = {name: _type_of(value) for name, value in tensors.items()}
    try:
        expected = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid("", opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise invalid(str(error).strip().splitlines()[0]) from None
    for each in expected.values():
        if each.tensor_type.elem_type and node.op_type != "Constant":
            dtype_name(each.tensor_type.elem_type)
    return expected


def compare_with_inferred(result: Tensor, expected: onnx.TypeProto.Tensor) -> None:
    sizes = [each.dim_value if each.HasField("dim_value") else None for each in expected.shape.dim]
    pairs = zip(result.shape, sizes, strict=False)
    differs = any(isinstance(a, int) and b is not None and a != b for a, b in pairs)
    if expected.HasField("shape") and (differs or len(sizes) != result.ndim):
        raise unsupported(f"it gives the shape {describe(result.shape)}, where ONNX infers {tuple(sizes)}")
    if (
        expected.elem_type
        and (dtype := helper.tensor_dtype_to_np_dtype(expected.elem_type).name) != result.dtype
    ):
        raise unsupported(f"it gives {result.dtype}, where ONNX infers {dtype}")


def function_body(
    schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Value], opset: int
) -> onnx.FunctionProto:
    depends = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if depends else schema.function_opset_versions
    if not versions:
        raise unsupported(f"ONNX does not define {node.op_type} by other operators in opset {opset}")
    version = max((each for each in versions if each <= opset), default=min(versions))
    if depends:
        types = [(_type_of(each) if each else onnx.TypeProto()).SerializeToString() for each in inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise unsupported(f"ONNX does not define {node.op_type} for these inputs and attributes")
    return function
