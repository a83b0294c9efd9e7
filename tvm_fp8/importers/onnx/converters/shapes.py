"""Constants, shapes, and the operators that only rearrange a tensor."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from tvm import tirx

from ..builder import Size, are_equal, current, is_same, prim, require, simplify, unsupported
from ..table import converter
from ..tensors import (
    Tensor,
    arange,
    axis_of,
    check,
    common_shape,
    concat,
    constant,
    describe,
    equal,
    maximum,
    numbers_in,
    of_size,
    of_sizes,
    sizes_in,
    where,
)
from .casts import dtype_for
from .elementwise import ceil

converter("Identity")(lambda x: x)
converter("Size")(lambda x: of_size(x.size))


@converter("Constant", limits="It is dense, and no string.")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    options = (
        (value, None),
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    )
    return next(constant(each, dtype) for each, dtype in options if each is not None)


@converter("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return of_sizes(x.shape[start:end])


def shape_in(shape: Tensor) -> list[Size]:
    check(shape >= 0, "sizes that are not negative")
    return sizes_in(shape if shape.known is not None else maximum(shape, 0))


@converter("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = constant(np.float32(0) if value is None else value)
    require(fill.size == 1, "a value of one element")
    return fill.reshape([]).broadcast_to(shape_in(shape))


@converter("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1) -> Tensor:
    dtype, wide = start.dtype, "float64" if start.is_float else "int64"
    start, limit, delta = (each.reshape([]).astype(wide) for each in (start, limit, delta))
    check(~equal(delta, 0), "a delta other than 0")
    delta = where(equal(delta, 0), 1, delta)
    if start.is_float:
        count = ceil((limit - start) / delta).astype("int64")
    else:
        count = (limit - start + delta - where(delta > 0, constant(1), -1)) / delta
    steps = arange(sizes_in(maximum(count, 0))[0]).astype(wide)
    is_plain = (
        start.constant is not None
        and delta.constant is not None
        and (start.constant, delta.constant) == (0, 1)
    )
    return (steps if is_plain else steps * delta + start).astype(dtype)


@converter("EyeLike")
def _eye_like(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    return equal(_diagonals(x), k).astype(dtype_for(dtype, x.dtype))


def _diagonals(x: Tensor) -> Tensor:
    require(x.ndim >= 2, "a matrix")
    return arange(x.shape[-1]) - arange(x.shape[-2]).along(0, 2)


@converter("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: bool) -> Tensor:
    offset = k.reshape([]) if k else 0
    return where(_diagonals(x) >= offset if upper else _diagonals(x) <= offset, x, 0)


def _factors(sizes: Sequence[Size]) -> tuple[int, list[Size]]:
    number, others, rest = 1, list[Size](), list(sizes)
    while rest:
        size = simplify(rest.pop(0))
        if isinstance(size, int):
            number *= size
        elif isinstance(size, tirx.Mul):
            rest[:0] = size.a, size.b
        else:
            others.append(size)
    return number, others


def _cancelled(above: Sequence[Size], below: Sequence[Size]) -> tuple[Size, Size]:
    """The two products, without the factors that they share. TVM's simplifier finds few of those."""
    (top, tops), (bottom, bottoms) = _factors(above), _factors(below)
    kept = []
    for factor in bottoms:
        if (index := next((i for i, each in enumerate(tops) if is_same(each, factor)), None)) is None:
            kept.append(factor)
        else:
            del tops[index]
    common = math.gcd(top, bottom) or 1
    return simplify(math.prod(tops) * (top // common)), simplify(math.prod(kept) * (bottom // common))


def _reshape_at_run_time(x: Tensor, shape: Tensor, allowzero: bool) -> Tensor:
    if not isinstance(rank := shape.shape[0], int) or not rank:
        raise unsupported("the number of axes must be fixed")
    if not allowzero:
        shape = where(equal(shape, 0), of_sizes([*x.shape, *[0] * rank][:rank]), shape)
    is_open, total = equal(shape, -1), of_size(x.size)
    shape = where(is_open, total / maximum(where(is_open, 1, shape).reduce("prod", [0]), 1), shape)
    # The product is in floating point, where it cannot wrap round to the right number.
    product = maximum(shape, 0).astype("float64").reduce("prod", [0])
    fits = equal(product, total.astype("float64")) & (shape.reduce("min", [0]) >= 0)
    check(fits, f"a shape with as many elements as {describe(x.shape)}")
    return x.reshape(sizes_in(where(fits, shape, of_sizes([x.size, *[1] * (rank - 1)]))))


@converter("Reshape", 5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    require(shape.ndim == 1, "a shape of one axis")
    if shape.known is None:
        return _reshape_at_run_time(x, shape, allowzero)
    sizes, open_axis = sizes_in(shape), None
    requirement = f"{describe(x.shape)} to have as many elements as {describe(sizes)}"
    for axis, size in enumerate(sizes):
        if is_same(size, -1) and open_axis is None:
            open_axis, sizes[axis] = axis, 1
        elif not allowzero and is_same(size, 0) and axis < x.ndim:
            sizes[axis] = x.shape[axis]
        elif current().is_given_by_inputs(size):
            is_own = allowzero or (axis < x.ndim and is_same(size, x.shape[axis]))
            require(prim(size) >= (0 if is_own else 1), requirement)
    above, below = _cancelled(x.shape, sizes)
    require(open_axis is None or not is_same(below, 0), requirement)
    fits = are_equal(above, below) if open_axis is None else are_equal(above % below, 0)
    if not current().is_given_by_inputs(fits):
        return _reshape_at_run_time(x, shape.computed(), allowzero)
    require(fits, requirement)
    if open_axis is not None:
        sizes[open_axis] = simplify(above // below)
    return x.reshape(sizes)


def flattened(x: Tensor, axis: int) -> Tensor:
    return x.reshape([simplify(math.prod(x.shape[:axis])), simplify(math.prod(x.shape[axis:]))])


@converter("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    return flattened(x, axis if axis == x.ndim else x.axis(axis))


def axes_in(given: Tensor | None, axes: Sequence[int] | None, ndim: int) -> list[int] | None:
    """Older opsets have an attribute for them, and newer ones an input."""
    axes = numbers_in(given, "axes") if given else axes
    if axes is None:
        return None
    positive = [axis_of(axis, ndim) for axis in axes]
    require(len(set(positive)) == len(positive), "axes that differ")
    return positive


def count_of(axes: Tensor) -> int:
    if axes.ndim > 1 or not isinstance(count := axes.size, int):
        raise unsupported("the number of axes must be fixed")
    return count


def chosen_axes(axes: Tensor, ndim: int) -> Tensor:
    """Gives a row for each axis of a tensor, true where `axes`, which may be an input, names it."""
    axes = axes.astype("int64").reshape([count_of(axes)])
    is_named = equal(arange(ndim).along(0, 2), where(axes < 0, axes + ndim, axes))
    named = is_named.astype("int64").reduce("max", [1]).reduce("sum", [0])
    check(equal(named, axes.shape[0]), f"different axes from {-ndim} to {ndim - 1}")
    return is_named


def _places(is_skipped: Tensor) -> Tensor:
    """How many of the elements before each are not skipped."""
    order = arange(is_skipped.shape[0])
    return ((order < order.along(0, 2)) & ~is_skipped).astype("int64").reduce("sum", [1], False)


def any_in_row(matrix: Tensor) -> Tensor:
    return matrix.astype("int64").reduce("max", [1], False) > 0


@converter("Squeeze")
def _squeeze(x: Tensor, given: Tensor | None = None, *, axes: list[int] | None = None) -> Tensor:
    if given and given.constant is None and count_of(given):
        is_gone = any_in_row(chosen_axes(given, x.ndim))
        goes_to = equal(arange(x.ndim - count_of(given)).along(0, 2), _places(is_gone)) & ~is_gone
        check(~is_gone | equal(of_sizes(x.shape), 1), "the size 1 on the axes that it removes")
        shape = where(goes_to, of_sizes(x.shape), 0).reduce("sum", [1], False)
        return reshape(x, shape, allowzero=True)
    if (removed := axes_in(given, axes, x.ndim)) is None:
        removed = [axis for axis, size in enumerate(x.shape) if is_same(simplify(size), 1)]
        for size in (size for size in x.shape if not isinstance(simplify(size), int)):
            require(prim(size) >= 2, "free sizes other than 1, since it names no axes")
    x = x.fit([1 if axis in removed else size for axis, size in enumerate(x.shape)], "its input and its axes")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in removed])


@converter("Unsqueeze")
def _unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: list[int] | None = None) -> Tensor:
    ndim = x.ndim + (count_of(given) if given else len(axes or ()))
    if given and given.constant is None and count_of(given):
        is_new = any_in_row(chosen_axes(given, ndim))
        sizes = of_sizes([*x.shape, *[1] * (ndim - x.ndim)]).take(_places(is_new), 0)
        return reshape(x, where(is_new, 1, sizes), allowzero=True)
    added, own = axes_in(given, axes, ndim) or [], iter(x.shape)
    return x.reshape([1 if axis in added else next(own) for axis in range(ndim)])


@converter("Transpose")
def _transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    perm = list(range(x.ndim))[::-1] if perm is None else perm
    require(sorted(perm) == list(range(x.ndim)), f"a permutation of its {x.ndim} axes")
    return x.transpose(perm)


@converter("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    if shape.known is not None:
        return x.broadcast_to(common_shape(x.shape, shape_in(shape)))
    ndim = max(x.ndim, count_of(shape))
    x, shape = x.along(ndim - x.ndim, ndim), concat([of_sizes([1] * (ndim - count_of(shape))), shape], 0)
    own = of_sizes(x.shape)
    check(
        equal(own, 1) | equal(shape, 1) | equal(own, shape),
        f"a shape that {describe(x.shape)} broadcasts with",
    )
    sizes = shape_in(shape)
    return x.broadcast_to([new if is_same(old, 1) else old for old, new in zip(x.shape, sizes, strict=True)])


@converter("Tile", 6)
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = shape_in(repeats)
    require(len(counts) == x.ndim, "a count for each axis")
    spread = x.reshape([each for size in x.shape for each in (1, size)])
    pairs = list(zip(counts, x.shape, strict=True))
    return spread.broadcast_to([each for pair in pairs for each in pair]).reshape(
        [simplify(a * b) for a, b in pairs]
    )


@converter("Concat", 4)
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return concat(parts, parts[0].axis(axis))


def split_into(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    requirement = f"parts that add up to {describe([x.shape[axis]])}, and has {describe(lengths)}"
    for condition in (*(prim(length) >= 0 for length in lengths), are_equal(sum(lengths), x.shape[axis])):
        require(condition, requirement)
    return [x.narrow(axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def lengths_in(x: Tensor, what: str) -> list[Size]:
    if x.known is None:
        raise unsupported(f"its input {what} must be a constant, or come from shapes")
    return sizes_in(x)


@converter("Split", 2, limits="The lengths are constants, or come from shapes.")
def _split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    size, lengths = x.shape[x.axis(axis)], lengths_in(given, "split") if given else split
    if lengths is None and num_outputs is None:
        lengths = [size // outputs] * outputs
    elif lengths is None and num_outputs:
        most = simplify((size + num_outputs - 1) // num_outputs)
        lengths = [most] * (num_outputs - 1) + [size - most * (num_outputs - 1)]
    require(len(lengths or ()) == outputs, "as many parts as outputs")
    return tuple(split_into(x, x.axis(axis), lengths or ()))


def _divided(size: Size, parts: int) -> Size:
    require(parts > 0 and are_equal(size % parts, 0), f"{describe([size])} to be a multiple of {parts}")
    return simplify(size // parts)


@converter("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, depth, height, width), block = x.shape, [blocksize, blocksize]
    depth = _divided(depth, blocksize**2)
    parts, order = (
        ([*block, depth], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, *block], [0, 1, 4, 2, 5, 3])
    )
    moved = x.reshape([batch, *parts, height, width]).transpose(order)
    return moved.reshape([batch, depth, height * blocksize, width * blocksize])


@converter("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    """This gathers. With ONNX's own reshapes, LLVM would take minutes over the indices of free sizes."""
    rows, columns = (arange(_divided(size, blocksize)) * blocksize for size in x.shape[2:])
    offsets = range(blocksize)
    moved = concat([x.take(rows + i, 2).take(columns + j, 3) for i in offsets for j in offsets], 1)
    if mode == "DCR":
        return moved
    channels = arange(moved.shape[1])
    return moved.take(channels % blocksize**2 * of_size(x.shape[1]) + channels / blocksize**2, 1)
