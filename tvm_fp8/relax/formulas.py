"""Reads Relax operators that work along rows as a Formula."""

import math
from collections.abc import Container
from typing import NamedTuple

import tvm_ffi
from tvm import ir, relax

from ..schedules.core.formula import OPERATIONS, Draft, Formula, Source, Step
from ..schedules.core.tensors import FLOAT_DTYPES
from ..schedules.quantize.row_tile import LANES
from . import graph
from .graph import Bindings, dtype_of, last_size, op_name, producer, shape_of
from .operators import CAST_ROWS

ROW_REDUCTIONS = ("mean", "nn.rms_norm", "nn.layer_norm")
_ACTIVATIONS = ("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu")
_ELEMENTWISE = {*OPERATIONS, *_ACTIVATIONS, "square", "power"}


def _width(expr: ir.Expr) -> int | None:
    return 1 if shape_of(expr) == [] else last_size(expr)


def is_shared(expr: ir.Expr) -> bool:
    """Whether it has one row, which broadcasts to any number."""
    return all(isinstance(size, int) and size == 1 for size in (shape_of(expr) or ())[:-1])


def _number(expr: ir.Expr) -> float | None:
    value = graph.number(expr)
    return value if value is not None and math.isfinite(value) else None


def _has_plain_rows(call: ir.Call) -> bool:
    """Whether everything is a float, and each operand has the result's rows or only one."""
    if not all(dtype_of(each) in FLOAT_DTYPES and _width(each) for each in (call, *call.args)):
        return False
    rows = list(call.ty.shape.values)[:-1]
    return all(
        is_shared(arg) or tvm_ffi.structural_equal(list(arg.ty.shape.values)[:-1], rows) for arg in call.args
    )


def keeps_rows(value: ir.Expr) -> bool:
    """Whether it is a reshape that leaves the last axis alone."""
    if op_name(value) != "reshape" or dtype_of(value) not in FLOAT_DTYPES:
        return False
    return last_size(value) is not None and last_size(value) == last_size(value.args[0])


def viewed(expr: ir.Expr, bindings: Bindings, among: Container[ir.Var]) -> ir.Expr:
    """What it is a view of, through those reshapes `among` these that keep its rows."""
    while expr in among and keeps_rows(bindings[expr]):
        expr = bindings[expr].args[0]
    return expr


def is_elementwise(value: ir.Expr) -> bool:
    if op_name(value) not in _ELEMENTWISE:
        return keeps_rows(value)
    return _has_plain_rows(value) and (op_name(value) != "power" or _number(value.args[1]) == 2)


def spans_row(value: ir.Expr, width: int) -> bool:
    """Whether it is a mean or a normalization of whole rows of this width."""
    name = op_name(value)
    if name not in ROW_REDUCTIONS or last_size(value.args[0]) != width:
        return False
    if name == "mean":
        is_plain, axes = value.attrs.keepdims, value.attrs.axis
    else:
        is_plain, axes = name == "nn.rms_norm" or (value.attrs.center and value.attrs.scale), value.attrs.axes
    return bool(is_plain) and graph.is_last_axis(axes, value.args[0]) and _has_plain_rows(value)


class Columns(NamedTuple):
    whole: ir.Expr
    start: int
    width: int


def sliced_columns(value: ir.Expr, bindings: Bindings) -> Columns | None:
    """The columns that a slice or a part of a split takes, if they are a known range."""
    if (
        isinstance(value, relax.TupleGetItem)
        and (split := producer(value.tuple_value, "split", bindings)) is not None
    ):
        whole, axes, sizes = (
            split.args[0],
            [split.attrs.axis],
            [last_size_of(part) for part in split.ty.fields],
        )
        start = None if None in sizes else sum(filter(None, sizes[: value.index]))
    elif op_name(value) == "strided_slice":
        whole, axes, (start, *_) = value.args[0], graph.integers(value.args[1]), graph.integers(value.args[2])
        if None in axes or (len(value.args) > 4 and graph.integers(value.args[4]) != [1]):
            return None
    else:
        return None
    width, taken = last_size(whole), last_size(value)
    if start is None or not width or not taken or not graph.is_last_axis(axes, whole):
        return None
    start += width * (start < 0)
    return Columns(whole, start, taken) if 0 <= start <= width - taken else None


def columns_of(value: ir.Expr, bindings: Bindings) -> tuple[ir.Expr, int] | None:
    """For a range of a tensor's columns that vector loads can read: the tensor, and the first column."""
    if not (found := sliced_columns(value, bindings)) or dtype_of(found.whole) not in FLOAT_DTYPES:
        return None
    is_aligned = math.gcd(found.start, found.width, last_size(found.whole) or 0) % LANES == 0
    return (found.whole, found.start) if is_aligned else None


def last_size_of(ty: relax.TensorType) -> int | None:
    return last_size(relax.Var("part", ty))


def read_formula(
    root: ir.Var, inside: Container[ir.Var], bindings: Bindings, product: ir.Var | None = None
) -> tuple[Formula, dict[str, ir.Expr]]:
    """The formula of `root`, which computes what is `inside`, and the tensors that it loads, by name."""
    draft, sources, done = Draft(), dict[ir.Expr, Source](), dict[ir.Expr, int]()

    def load(tensor: ir.Expr, start: int = 0) -> int:
        source = Source(f"source{len(sources)}", dtype_of(tensor), _width(tensor) or 1, is_shared(tensor))
        return draft.load(sources.setdefault(tensor, source), start)

    def step(expr: ir.Expr) -> int:
        if expr not in done:
            if product is not None and expr.same_as(product):
                done[expr] = draft.do("product", dtype=dtype_of(expr))
            elif expr not in inside:
                number, stored = _number(expr), graph.before_widening(expr, bindings)
                done[expr] = load(stored) if number is None else draft.number(number)
            elif columns := columns_of(bindings[expr], bindings):
                is_of_product = product is not None and viewed(columns[0], bindings, inside).same_as(product)
                of_product = Step("product", dtype_of(expr), start=columns[1])
                done[expr] = draft.put(of_product) if is_of_product else load(*columns)
            elif keeps_rows(call := bindings[expr]):
                done[expr] = step(call.args[0])
            elif op_name(call) == CAST_ROWS:  # with its scale as a number, no two layers could share a kernel
                done[expr] = draft.do("divide", step(call.args[0]), load(call.args[1]), dtype=dtype_of(call))
            else:
                done[expr] = _write(draft, call, [step(arg) for arg in call.args])
        return done[expr]

    step(root)
    return draft.formula(), {source.name: tensor for tensor, source in sources.items()}


def _write(draft: Draft, call: ir.Call, args: list[int]) -> int:
    name, dtype = op_name(call), dtype_of(call)
    if name in _ACTIVATIONS:
        return draft.activate(name.removeprefix("nn."), args[0], dtype)
    if name in ("square", "power"):
        return draft.do("multiply", args[0], args[0], dtype=dtype)
    if name not in ("nn.rms_norm", "nn.layer_norm"):
        return draft.do(name, *args, dtype=dtype)
    normal = draft.normalize(args[0], float(call.attrs.epsilon), centres=name == "nn.layer_norm")
    if name == "nn.rms_norm":
        return draft.do("multiply", normal, args[1], dtype=dtype)
    return draft.do("add", draft.do("multiply", normal, args[1]), args[2], dtype=dtype)
