"""Walks an ONNX graph: holds each node to its schema, converts it, and checks what comes out."""

import collections
import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from .builder import current, invalid, is_same, unsupported
from .converters import TABLE
from .reference import Result
from .schemas import Value, compare_with_inferred, defaults_of, function_body, inferred_types, schema_of
from .tensors import Origin, Tensor, constant

Scope = MutableMapping[str, Value]


def opset_of(imports: Sequence[onnx.OperatorSetIdProto]) -> int | None:
    return next((each.version for each in imports if each.domain in ("", "ai.onnx")), None)


def _label(node: NodeProto) -> str:
    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return (
        f"the {op} node {node.name!r}"
        if node.name
        else f"the {op} node that gives {next(filter(None, node.output), '')!r}"
    )


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _reads(inner))
        yield from (each.name for each in attribute.g.output)


def _needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the outputs come from, and all the names that they read."""
    kept, names = [], set(outputs)
    for node in reversed(nodes):
        if names & set(node.output) - {""}:
            kept.append(node)
            names.update(_reads(node))
    return kept[::-1], names - {""}


def _attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _with_attributes(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function's body, with the caller's attributes in place of the references to them."""
    filled = NodeProto()
    filled.CopyFrom(node)
    del filled.attribute[:]
    for attribute in node.attribute:
        if attribute.ref_attr_name and attribute.ref_attr_name not in given:
            continue
        copy = filled.attribute.add()
        copy.CopyFrom(given[attribute.ref_attr_name] if attribute.ref_attr_name else attribute)
        copy.name = attribute.name
        for inner in copy.g.node if copy.HasField("g") else ():
            inner.CopyFrom(_with_attributes(inner, given))
    return filled


class Walker:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._nodes = model.graph.node
        self._calls: list[tuple[str, str, str]] = []
        self._in_schema_body = 0

    def graph(self, graph: onnx.GraphProto, scope: Scope, opset: int) -> list[Value]:
        if graph.sparse_initializer:
            raise unsupported("sparse initializers are not supported")
        for each in graph.initializer:
            scope[each.name] = tensor = constant(numpy_helper.to_array(each))
            tensor.name = each.name
        return self._body(graph.node, [each.name for each in graph.output], scope, opset)

    def variables(self, scope: Scope) -> list[Result]:
        """The variables for the results of the main graph's nodes, in their order."""
        return [
            Result(_label(node), name, str(value.variable.name))
            for node in self._nodes
            for name in node.output
            if isinstance(value := scope.get(name), Tensor) and value.variable is not None
        ]

    def _body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope, opset: int
    ) -> list[Value]:
        builder, (nodes, used) = current(), _needed(nodes, outputs)
        outer = builder.node, builder.layer
        for node in nodes:
            if not self._in_schema_body:  # the user knows such a body only by the node that it stands for
                builder.layer = node.name
                builder.node = _label(node)
            results = self._node(node, [self._lookup(scope, name) for name in node.input], scope, opset)
            for index, name in enumerate(node.output):
                if index < len(results):
                    scope[name] = result = results[index]
                    if isinstance(result, Tensor):
                        result.name = result.name or name
                elif name in used:
                    raise unsupported(f"its output {index}, {name!r}, is not supported")
        builder.node, builder.layer = outer
        return [self._lookup(scope, name) for name in outputs]

    def _lookup(self, scope: Scope, name: str) -> Value:
        if name and name not in scope:
            raise invalid(f"no input, initializer or earlier node gives {name!r}")
        return scope[name] if name else None

    def _node(self, node: NodeProto, inputs: list[Value], scope: Scope, opset: int) -> list[Value]:
        if (key := (node.domain, node.op_type, node.overload)) in self._functions:
            if key in self._calls:
                raise invalid("its function calls itself")
            self._calls.append(key)
            function = self._functions[key]
            results = self._call(function, node, inputs, {a.name: a for a in function.attribute_proto}, opset)
            self._calls.pop()
            return results

        schema, entry = schema_of(node, opset), TABLE[node.op_type]
        if node.op_type == "If":
            return self._branch(node, inputs[0], scope, opset)
        if node.op_type == "Range":  # exporters, and ONNX's own bodies, give it vectors of one element
            inputs = [x.reshape([]) if isinstance(x, Tensor) and is_same(x.size, 1) else x for x in inputs]
        expected = inferred_types(schema, node, inputs, opset)
        compute = self._convert if entry.convert else self._expand
        results = entry.in_float32(functools.partial(compute, schema, node, opset), inputs)
        for name, result in zip(node.output, results, strict=False):
            if name in expected and isinstance(result, Tensor):
                compare_with_inferred(result, expected[name].tensor_type)
        return results

    def _convert(
        self, schema: onnx.defs.OpSchema, node: NodeProto, _: int, inputs: list[Value]
    ) -> list[Value]:
        given = defaults_of(schema) | {each.name: each for each in node.attribute}
        attributes = {name: _attribute_value(each) for name, each in given.items()}
        attributes.pop("consumed_inputs", None)  # before opset 6, a hint about reusing memory
        while inputs and not node.input[len(inputs) - 1]:
            inputs.pop()
        results = TABLE[node.op_type](inputs, attributes, schema.since_version, len(node.output))
        for result in results:
            if isinstance(result, Tensor) and not any(result is each for each in inputs):
                result.origin = result.origin or Origin(node.op_type, inputs, attributes)
        return results

    def _expand(
        self, schema: onnx.defs.OpSchema, node: NodeProto, opset: int, inputs: list[Value]
    ) -> list[Value]:
        self._in_schema_body += 1
        results = self._call(
            function_body(schema, node, inputs, opset), node, inputs, defaults_of(schema), opset
        )
        self._in_schema_body -= 1
        return results

    def _call(
        self,
        function: onnx.FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value],
        defaults: Mapping[str, AttributeProto],
        opset: int,
    ) -> list[Value]:
        given = {**defaults, **{each.name: each for each in node.attribute}}
        scope: Scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        missing = {name for name in function.input if scope[name] is None}
        nodes = [_with_attributes(each, given) for each in function.node]
        for each in nodes:
            each.input[:] = ["" if name in missing else name for name in each.input]
        outputs = [inner if outer else "" for inner, outer in zip(function.output, node.output, strict=False)]
        return self._body(nodes, outputs, scope, opset_of(function.opset_import) or opset)

    def _branch(self, node: NodeProto, condition: Value, scope: Scope, opset: int) -> list[Value]:
        if not isinstance(condition, Tensor) or condition.constant is None or condition.constant.size != 1:
            raise unsupported("its condition must be one constant, or follow from the fixed sizes")
        name = "then_branch" if condition.constant.item() else "else_branch"
        return self.graph(helper.get_node_attr_value(node, name), collections.ChainMap({}, scope), opset)
