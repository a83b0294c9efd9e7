"""From an ONNX model to Relax."""

import collections
import contextlib
import io
import os
import re
from pathlib import Path
from typing import Any

import onnx
import tvm
from google.protobuf.message import DecodeError
from onnx import helper
from tvm import ir, relax, tirx
from tvm.relax import op as R
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from ...relax import graph
from ...relax.matmuls import Naming
from ..imported import Imported
from ..signature import Input, Signature
from .converters import CONVERTERS
from .qdq import Folded

_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}


def load_onnx(model: Any) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    try:
        loaded = onnx.load(Path(model).expanduser())
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"{os.fspath(model)} is damaged, or is no ONNX model: {error}") from error
    if not (loaded.graph.output and loaded.opset_import):
        raise ValueError(f"{os.fspath(model)} is cut short, or is no ONNX model")
    return loaded


def _needed(folded: Folded, output: str) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that an output comes from, and all the values that they read."""
    nodes, names = [], {output}
    for node in reversed(folded.nodes):
        if names & set(node.output):
            if any(each.type == onnx.AttributeProto.GRAPH for each in node.attribute):
                raise NotImplementedError(f"the operator {node.op_type} holds a graph, and is not imported")
            nodes.append(node)
            names |= set(node.input)
    return nodes[::-1], names


def _inputs(model: onnx.ModelProto, folded: Folded) -> list[Input]:
    inputs: list[Input] = []
    for each in (value for value in model.graph.input if value.name not in folded.constants):
        kind = each.type.tensor_type
        if not kind.HasField("shape"):
            raise ValueError(f"the input {each.name} is no tensor, or has no shape")
        shape = tuple(
            size.dim_value if size.dim_value > 0 else size.dim_param or f"axis {axis} of {each.name}"
            for axis, size in enumerate(kind.shape.dim)
        )
        tables = [
            folded.constants[node.input[0]].shape[next((a.i for a in node.attribute if a.name == "axis"), 0)]
            for node in folded.nodes
            if node.op_type == "Gather" and node.input[1] == each.name and node.input[0] in folded.constants
        ]
        default = _DEFAULTS.get(each.name) if inputs and shape == inputs[0].shape else None
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        inputs.append(Input(each.name, dtype, shape, min(tables, default=None), default))
    return inputs


class _Importer(ONNXGraphImporter):
    """Weights become parameters, and the other constants stay, as shapes are worked out from them.

    The file's own names reach no variable, and so no generated code.
    """

    def __init__(self, folded: Folded, inputs: list[Input], used: set[str]) -> None:
        super().__init__({}, {}, keep_params_in_input=True)
        self.folded, self.specs, self.used, self.layers = folded, inputs, used, dict[str, str]()

    def _parse_graph_initializers(self, _: onnx.GraphProto) -> None:
        # Exporters give a weight a number, and its matmul the layer's name.
        layers = {
            node.input[1]: node.name for node in self.folded.nodes if node.op_type in ("MatMul", "Gemm")
        }
        for name in (each for each in self.folded.constants if each in self.used):
            array = self.folded.constants[name]
            if array.ndim < 2 or "float" not in array.dtype.name:
                self._nodes[name] = relax.const(tvm.runtime.tensor(array))
                continue
            safe = f"w{len(self.layers)}_{re.sub(r'[^A-Za-z0-9]', '_', name)[-40:]}"
            self._nodes[name], self.layers[safe] = self._new_var(safe, array.shape, array.dtype.name), name
            if not {name, layers.get(name)} & self.folded.given.keys():  # two nodes may have one name
                self.layers[safe] = layers.get(name) or name
            self._params[safe] = self._nodes[name], tvm.runtime.tensor(array)

    def _parse_graph_input(self, _: onnx.GraphProto) -> None:
        sizes: dict[str, ir.Var] = {}
        for index, spec in enumerate(self.specs):
            shape = [
                sizes.setdefault(size, tirx.Var(f"size{len(sizes)}", "int64"))
                if isinstance(size, str)
                else size
                for size in spec.shape
            ]
            self._nodes[spec.name] = self._inputs[spec.name] = self._new_var(
                f"input{index}", shape, spec.dtype
            )

    def _convert_operator(self, op_name: str, inputs: list, attrs: dict, opset: int) -> ir.Expr:
        try:
            ours = CONVERTERS[op_name](self.bb, inputs, attrs) if op_name in CONVERTERS else None
            return (
                super()._convert_operator(op_name, inputs, attrs, opset)
                if ours is None
                else self.bb.normalize(ours)
            )
        except Exception as error:
            reason = (str(error).strip().splitlines() or [repr(error)])[-1]
            raise NotImplementedError(
                f"the {op_name} node {attrs['tvm_custom']['name']!r}: {reason}"
            ) from error


def _with_float32_output(func: relax.Function) -> relax.Function:
    builder = relax.BlockBuilder()
    result = func.body.body
    if graph.dtype_of(result) != "float32":
        result = R.astype(result, "float32")
    body = builder.normalize(relax.SeqExpr(func.body.blocks, result))
    attrs = {"global_symbol": "main", "params": list(func.attrs.get("params", []))}
    return relax.Function(func.params, body).with_attr(attrs)


def _bounds(func: relax.Function, inputs: list[Input]) -> dict[str, tuple[int, int | None]]:
    """TVM takes a slice up to a free size, such as that of a table of positions, to be within its tensor."""
    ends: dict[str, list[int]] = collections.defaultdict(list)
    for call in graph.bindings_of(func).values():
        if graph.op_name(call) == "strided_slice" and (shape := graph.static_shape_of(call.args[0])):
            for axis, end in zip(call.args[1].fields, call.args[3].fields, strict=True):
                ends[str(end)].append(shape[int(axis)])
    return {
        label: (1, min(ends[str(size)], default=None))
        for spec, param in zip(inputs, func.params, strict=False)
        for label, size in zip(spec.shape, param.ty.shape.values, strict=True)
        if isinstance(label, str)
    }


def import_onnx(model: onnx.ModelProto) -> Imported:
    folded, output = Folded(model.graph), model.graph.output[0]
    inputs, (nodes, used) = _inputs(model, folded), _needed(folded, output.name)
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    importer = _Importer(folded, inputs, used)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # where TVM prints a failed node's inputs in full
            mod = importer.from_onnx(helper.make_graph(nodes, "main", [], [output]), opset)
    except (NotImplementedError, tvm.error.OpNotImplemented, KeyError) as error:
        raise NotImplementedError(f"TVM cannot import the model: {error}") from error
    mod["main"] = _with_float32_output(mod["main"])
    naming = Naming(importer.layers, given=folded.given if folded.has_fp8 else None)
    return Imported(mod, Signature(tuple(inputs), _bounds(mod["main"], inputs)), naming)
