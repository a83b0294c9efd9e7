"""Which operators are right on a tensor that turns out to be empty, as `x[:, 1:]` does at a length of 1.

Many of TVM's kernels would then leave their result unwritten or read stray memory, so for any other operator
such a size is refused.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

_MOVES = {
    *("alias", "clone", "copy", "_to_copy", "view", "permute", "unsqueeze", "squeeze", "expand", "slice"),
    *("cat", "slice_scatter", "full", "full_like", "arange", "sym_size", "_assert_tensor_metadata"),
    "_unsafe_view",
}
_SUMS = "aten.sum.dim_IntList", "aten.mean.default", "aten.mean.dim"
# On integers, these check their operands by a reduction.
_CHECKED = {"div", "floor_divide", "remainder", "fmod", "pow"}


def tensors_at(node: fx.Node) -> list[torch.Tensor]:
    """torch's stand-ins for its results and its operands."""
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [each for each in values if isinstance(each, torch.Tensor)]


def takes_empty(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "output"
    name, result = node.target.overloadpacket.__name__, node.meta.get("val")
    if torch.Tag.pointwise in node.target.tags:
        return name not in _CHECKED or result.is_floating_point()
    return name in _MOVES


def may_be_zero(source: fx.Node, symbol: str) -> bool:
    """Whether all that follows `source` is right if this size, which it takes from values, is 0."""

    def has_it(tensor: torch.Tensor) -> bool:
        return symbol in map(str, free_unbacked_symbols(tensor.shape))

    def is_right(node: fx.Node) -> bool:
        result = node.meta.get("val")
        if str(node.target) in _SUMS:
            return not free_unbacked_symbols(result.shape)
        # A slice that loses the size relies on an assertion, which is reported only after the run.
        return takes_empty(node) and (not isinstance(result, torch.Tensor) or has_it(result))

    users = (node for node in source.graph.nodes if any(map(has_it, tensors_at(node))))
    return all(node is source or is_right(node) for node in users)
