"""Reads a matmul whose first operand is a softmax as the parts of an attention."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import ir, relax

from ..schedules.attention.problem import MOST_WIDTH
from ..schedules.core.tensors import FLOAT_DTYPES
from . import graph, views
from .masks import HIDES, Declined, Step, Term
from .views import Size

_MOST_STEPS = 16  # between a softmax and either of its matmuls


class Written(NamedTuple):
    """q, k and v are as their matmuls take them, so k is transposed."""

    q: ir.Expr
    k: ir.Expr
    v: ir.Expr
    shape: Sequence[Any]  # of the logits: batch, heads, queries, keys
    leading: Mapping[str, Sequence[Any]]  # the axes that stand for batch and heads, in the matmul of each
    width: int
    scale: float
    softcap: float | None
    steps: Sequence[Step]


def _nearest(expr: ir.Expr, name: str, bindings: graph.Bindings) -> ir.Call | None:
    """The call to `name` that `expr` comes from with no matmul between."""
    waiting = [expr]
    for _ in range(_MOST_STEPS):
        values = [bindings[each] for each in dict.fromkeys(waiting) if each in bindings]
        if found := [value for value in values if graph.op_name(value) == name]:
            return found[0]
        passed = (value for value in values if graph.op_name(value) != "matmul")
        waiting = [each for value in passed for each in relax.analysis.free_vars(value)]
    return None


def _keeps_matrices(value: ir.Expr) -> bool:
    """Whether it changes only the leading axes or the precision."""
    name = graph.op_name(value)
    if name == "astype":
        return {graph.dtype_of(value), graph.dtype_of(value.args[0])} <= set(FLOAT_DTYPES)
    if name not in views.RESHAPES:
        return False
    before, after = ((graph.shape_of(each) or [])[-2:] for each in (value.args[0], value))
    return len(after) == 2 and [*map(Size.of, before)] == [*map(Size.of, after)]


def _finds_empty_rows(condition: ir.Expr, logits: ir.Expr, bindings: graph.Bindings) -> bool:
    """torch's way to say that every logit of a row is minus infinity."""
    for name in ("logical_xor", "astype", "max", "astype", "logical_xor", "equal"):
        if (call := graph.producer(condition, name, bindings)) is None:
            return False
        if name == "max" and not (call.attrs.keepdims and graph.is_last_axis(call.attrs.axis, logits)):
            return False
        if len(call.args) > 1 and graph.number(call.args[1]) != (-math.inf if name == "equal" else 1):
            return False
        condition = call.args[0]
    return condition.same_as(logits)


def _shapes_after(softmax: ir.Call, weights: ir.Expr, bindings: graph.Bindings) -> list[Any]:
    """The shapes of the weights on their way from the softmax to the second matmul."""
    shapes = [graph.shape_of(weights)]
    while not (value := bindings[weights]).same_as(softmax):
        if _keeps_matrices(value):
            weights = value.args[0]
        elif (
            graph.op_name(value) == "where"
            and views.number_behind(value.args[1], bindings) == 0
            and _finds_empty_rows(value.args[0], softmax.args[0], bindings)
        ):
            weights = value.args[2]
        else:
            raise Declined(f"its weights go through {graph.op_name(value) or 'a tuple'}")
        if weights not in bindings:
            raise Declined("its weights are not those of the softmax")
        shapes.append(graph.shape_of(weights))
    return shapes


def _path_to_product(logits: ir.Expr, bindings: graph.Bindings) -> list[tuple[ir.Call, int]]:
    """Each call from the softmax back to the first matmul, with the place of the logits in its operands."""
    path, size = [], Size.of(*graph.shape_of(logits) or ())
    while graph.op_name(value := bindings[logits]) != "matmul":
        places = [
            place
            for place, each in enumerate(value.args if graph.op_name(value) else ())
            if graph.dtype_of(each) in FLOAT_DTYPES
            and Size.of(*graph.shape_of(each) or ()) == size
            and _nearest(each, "matmul", bindings) is not None
        ]
        if not places:
            raise Declined(f"its logits go through {graph.op_name(value) or 'a tuple'}")
        path.append((value, places[0]))
        logits = value.args[places[0]]
    return [*path, (value, 0)]


def _logits_shape(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """Any split of the leading axes is right. The model's own lets the transposes around attention cancel."""
    *leading, queries, keys = max(shapes, key=len)
    if all(isinstance(size, int) for size in leading[1:]):
        return [*(leading[:1] or [1]), math.prod(leading[1:]), queries, keys]
    return [Size.of(*leading).value, 1, queries, keys]


def read_attention(
    product: ir.Call, bindings: graph.Bindings, may_be_first: Callable[[ir.Expr], bool]
) -> Written | None:
    """None if it is no attention. Raises `Declined` if it is one that the kernels do not compute."""
    weights, v = product.args
    softmax = _nearest(weights, "nn.softmax", bindings)
    if softmax is None or not may_be_first(_nearest(softmax.args[0], "matmul", bindings)):
        return None
    if not graph.is_last_axis([softmax.attrs.axis], softmax):
        raise Declined("its softmax is not over the keys")
    shapes = _shapes_after(softmax, weights, bindings)
    *path, (first, _) = _path_to_product(softmax.args[0], bindings)
    if not may_be_first(first):
        return None
    shape = _logits_shape([*shapes, *(graph.shape_of(call) or [] for call, _ in [*path, (first, 0)])])
    (q, k), width = first.args, graph.last_size(v)
    if not width or width > MOST_WIDTH or graph.last_size(q) != width:
        raise Declined(f"its queries and values do not have one fixed width of at most {MOST_WIDTH}")
    if not {graph.dtype_of(each) for each in (q, k, v, product)} <= set(FLOAT_DTYPES):
        raise Declined(f"only {', '.join(FLOAT_DTYPES)} are taken")
    if Size.of(*graph.shape_of(product) or ()) != Size.of(*shape[:3], width) or not Size.of(*shape).number:
        raise Declined("its weights are empty, or are broadcast against its values")
    scale, softcap, steps = _read_logits(path, shape, bindings)
    leading = {name: (graph.shape_of(product if name == "v" else first) or [])[:-2] for name in "qkv"}
    return Written(q, k, v, shape, leading, width, scale, softcap, steps)


def _read_logits(
    path: Sequence[tuple[ir.Call, int]], shape: Sequence[Any], bindings: graph.Bindings
) -> tuple[float, float | None, list[Step]]:
    """The scale, the softcap, and the steps that mask, which must come after both."""
    scale, softcap, steps = 1.0, None, list[Step]()
    digits = views.joined(views.own_axes(shape))
    for call, place in reversed(path):
        name, axes = graph.op_name(call), views.regrouped(digits, graph.shape_of(call) or [])
        if _keeps_matrices(call):
            continue
        if axes is None or name not in ("multiply", "divide", "tanh", "add", "where"):
            raise Declined(f"its logits go through {name}")
        others = [
            Term(each, views.broadcast_from(axes, each)) for nth, each in enumerate(call.args) if nth != place
        ]
        fill = views.number_behind(others[-1].value, bindings) if name == "where" and place else None
        scaled = None if steps else views.multiple_of(call, bindings)
        if name == "add":
            steps.append(Step(others[0]))
        elif fill is not None and fill <= HIDES:
            steps.append(Step(others[0], fill, shows=place == 1))
        elif name == "tanh" and not (steps or softcap):
            softcap = 1.0
        elif scaled and scaled[1] > 0:
            scale, softcap = scale * scaled[1], softcap and softcap * scaled[1]
        else:
            raise Declined(f"its logits go through {name}" + " after a mask" * bool(steps))
    return scale, softcap, steps
