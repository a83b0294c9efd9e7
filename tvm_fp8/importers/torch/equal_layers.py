"""Decomposes only one of each kind of layer, since torch takes three times as long for that as to trace it.

Layers are equal if they have the same operators, on tensors of the same sizes, strides and dtypes.
While torch decomposes the graph, opaque calls mark the ends of the first and stand for the others.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

# What these do depends on more than their operands' values, or changes a buffer without saying so.
_UNFOLDABLE = ("as_strided", "batch_norm", "instance_norm")
_LEAST_NODES = 8  # below which the marks cost as much as the layer


@torch.library.custom_op("tvm_fp8::mark", mutates_args=())
def _mark(like: list[Tensor], operands: list[Tensor], role: str, layer: int) -> list[Tensor]:
    raise AssertionError("a mark is only traced")


@_mark.register_fake
def _(like: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty_strided(each.shape, each.stride()) for each in like]


_MARK = torch.ops.tvm_fp8.mark.default


def _stack(node: fx.Node) -> list[tuple[str, tuple[str, Any]]]:
    return list(node.meta.get("nn_module_stack", {}).items())


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _storage(node: fx.Node) -> int:
    return node.meta["val"].untyped_storage()._cdata


class _Layer:
    """The nodes of one call to an element of a list of modules."""

    def __init__(self, nodes: Sequence[fx.Node], outer: Sequence[tuple[str, tuple[str, Any]]]) -> None:
        self.nodes, self.outer, self.path = nodes, outer[:-1], outer[-1][1][0]
        self.first = self  # of those that are equal to it

    def inputs(self) -> list[fx.Node]:
        """The tensors that the layer reads. Sizes are left out, since equal layers read the same ones."""
        inside = set(self.nodes)
        read = dict.fromkeys(each for node in self.nodes for each in node.all_input_nodes)
        return [each for each in read if each not in inside and _is_tensor(each)]

    def outputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]

    def can_fold(self, changed: set[int]) -> bool:
        """`changed` are the storages that some operator writes to. A mark would hide that from torch."""
        inputs, outputs = self.inputs(), self.outputs()
        if len(self.nodes) < _LEAST_NODES or not inputs or not outputs or not all(map(_is_tensor, outputs)):
            return False
        if any(
            each.meta["val"].layout != torch.strided or _storage(each) in changed for each in inputs + outputs
        ):
            return False
        return not any(
            isinstance(node.target, torch._ops.HigherOrderOperator)
            or node.op != "call_function"
            or node.meta.get("unbacked_bindings")
            or any(name in str(node.target) for name in _UNFOLDABLE)
            for node in self.nodes
        )

    def form(self) -> str:
        inputs = self.inputs()
        names = {node: f"%{nth}" for nth, node in enumerate([*inputs, *self.nodes])}
        tensors = [(x.dtype, x.device, x.shape, x.stride()) for x in (each.meta["val"] for each in inputs)]
        calls = [
            (
                node.target,
                fx.node.map_arg((node.args, node.kwargs), lambda each: {names.get(each, each.name)}),
                [(path.removeprefix(self.path), kind) for _, (path, kind) in _stack(node)[len(self.outer) :]],
            )
            for node in self.nodes
        ]
        return repr((tensors, calls, [names[each] for each in self.outputs()]))

    def stack_for(self, node: fx.Node) -> dict[str, tuple[str, Any]]:
        """The modules that the copy of a node of the first layer is in."""
        inner = itertools.dropwhile(lambda entry: entry[1][0] != self.first.path, _stack(node))
        return dict(self.outer) | {
            key: (
                self.path + path.removeprefix(self.first.path) if path.startswith(self.first.path) else path,
                kind,
            )
            for key, (path, kind) in inner
        }


def _layers(graph: fx.Graph) -> Iterator[_Layer]:
    def outermost(node: fx.Node) -> Any:
        stack = _stack(node)
        depths = (depth for depth, (_, (path, _)) in enumerate(stack) if path.rpartition(".")[2].isdigit())
        return stack[: next(depths, -1) + 1]

    for outer, nodes in itertools.groupby(graph.nodes, outermost):
        if outer:
            yield _Layer(list(nodes), outer)


def _changed_storages(module: fx.GraphModule) -> set[int]:
    changed = set()
    for graph in (each.graph for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
                given = dict(
                    zip((each.name for each in node.target._schema.arguments), node.args, strict=False)
                )
                for each in node.target._schema.arguments:
                    if each.alias_info and each.alias_info.is_write:
                        written = (given | dict(node.kwargs)).get(each.name)
                        fx.node.map_arg(written, lambda tensor: changed.add(_storage(tensor)))
    return changed


def _marked(beside: fx.Node, like: Sequence[fx.Node], *args: Any) -> list[fx.Node]:
    """The results of a new mark, at the graph's place of insertion."""
    mark, results = beside.graph.call_function(_MARK, (list(like), *args)), []
    mark.meta = beside.meta | {"val": [each.meta["val"] for each in like]}
    for nth, each in enumerate(like):
        results.append(beside.graph.call_function(operator.getitem, (mark, nth)))
        results[-1].meta = beside.meta | {"val": each.meta["val"]}
    return results


def _fold(graph: fx.Graph, layers: Sequence[_Layer]) -> None:
    results: dict[_Layer, list[fx.Node]] = {}
    for nth, layer in enumerate(layers):
        inputs, outputs, inside, last = layer.inputs(), layer.outputs(), set(layer.nodes), layer.nodes[-1]
        if layer.first is layer:
            with graph.inserting_before(layer.nodes[0]):
                entered = _marked(last, inputs, [], "start", nth)
            for old, new in zip(inputs, entered, strict=True):
                old.replace_all_uses_with(new, inside.__contains__)
            with graph.inserting_before(last.next):
                made = results[layer] = _marked(last, outputs, entered[:1], "end", nth)
            inside.add(made[0].args[0])
        else:
            with graph.inserting_before(last.next):
                made = _marked(last, results[layer.first], inputs, "copy", nth)
        for old, new in zip(outputs, made, strict=True):
            old.replace_all_uses_with(new, lambda user, inside=inside: user not in inside)
        for node in () if layer.first is layer else reversed(layer.nodes):
            graph.erase_node(node)


def _unfold(graph: fx.Graph, layers: Sequence[_Layer]) -> None:
    marks = [node for node in graph.nodes if node.target is _MARK]
    starts = {layers[mark.args[3]]: mark for mark in marks if mark.args[2] == "start"}
    ends = {layers[mark.args[3]]: mark for mark in marks if mark.args[2] == "end"}
    for mark in (each for each in marks if each.args[2] == "copy"):
        layer = layers[mark.args[3]]
        start, end = starts[layer.first], ends[layer.first]
        copies = {each: mark.args[1][each.args[1]] for each in start.users}
        node = start
        with graph.inserting_before(mark):
            while (node := node.next) is not end:
                if node not in copies:
                    copies[node] = graph.node_copy(node, lambda each, known=copies: known.get(each, each))
                    copies[node].meta["nn_module_stack"] = layer.stack_for(node)
        _remove(mark, [copies.get(each, each) for each in end.args[0]])
    for mark in (*ends.values(), *starts.values()):
        _remove(mark, mark.args[0])


def _remove(mark: fx.Node, results: Sequence[fx.Node]) -> None:
    for item in list(mark.users):
        item.replace_all_uses_with(results[item.args[1]])
        mark.graph.erase_node(item)
    mark.graph.erase_node(mark)


def decomposed(exported: ExportedProgram, table: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """What `exported.run_decompositions(table)` gives. `exported` is spoilt."""
    changed = _changed_storages(exported.graph_module)
    alike: dict[str, list[_Layer]] = collections.defaultdict(list)
    candidates = [layer for layer in _layers(exported.graph) if layer.can_fold(changed)]
    for layer in candidates:
        (equals := alike[layer.form()]).append(layer)
        layer.first = equals[0]
    repeated = {layer.first for layer in candidates if layer.first is not layer}
    layers = [layer for layer in candidates if layer.first in repeated]
    with exported.graph_module._set_replace_hook(exported.graph_signature.get_replace_hook()):
        _fold(exported.graph, layers)
    exported.graph_module.recompile()
    result = exported.run_decompositions(table)
    with result.graph_module._set_replace_hook(result.graph_signature.get_replace_hook()):
        _unfold(result.graph, layers)
    result.graph_module.recompile()
    return result
