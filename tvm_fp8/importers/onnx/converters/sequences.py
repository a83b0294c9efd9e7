"""Sequences and optionals. They exist only while the graph is imported, as lists and None."""

from typing import Any

from ..builder import require, unsupported
from ..table import converter
from ..tensors import Tensor, axis_of, concat, constant, numbers_in, replaced
from .shapes import lengths_in, split_into

_POSITION = "The position is a constant."

converter("SequenceConstruct")(lambda *tensors: list(tensors))
converter("SequenceLength")(lambda tensors: constant(len(tensors), "int64"))
converter("OptionalHasElement")(lambda value=None: constant(value is not None))


@converter("SequenceEmpty")
def _empty(*, dtype: int = 0) -> list[Tensor]:
    return []


def _position(tensors: list[Tensor], given: Tensor | None, most: int) -> int:
    position = numbers_in(given, "position")[0] if given else most
    require(-len(tensors) <= position <= most and most >= 0, f"a position within its {len(tensors)} tensors")
    return position + len(tensors) if position < 0 else position


@converter("SequenceAt", limits=_POSITION)
def _at(tensors: list[Tensor], position: Tensor) -> Tensor:
    found = tensors[_position(tensors, position, len(tensors) - 1)]
    return found if found.constant is None else constant(found.constant)  # its origin is this node


@converter("SequenceInsert", limits=_POSITION)
def _insert(tensors: list[Tensor], tensor: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = _position(tensors, position, len(tensors))
    return [*tensors[:index], tensor, *tensors[index:]]


@converter("SequenceErase", limits=_POSITION)
def _erase(tensors: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    index = _position(tensors, position, len(tensors) - 1)
    return tensors[:index] + tensors[index + 1 :]


@converter("SplitToSequence", limits="The number of parts is fixed.")
def _split(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: bool) -> list[Tensor]:
    axis = x.axis(axis)
    if split and split.ndim:
        return split_into(x, axis, lengths_in(split, "split"))
    size, most = x.shape[axis], numbers_in(split, "split")[0] if split else 1
    if not isinstance(size, int):
        raise unsupported("the number of parts must be fixed")
    require(most > 0, "parts of a positive length")
    parts = split_into(x, axis, [min(most, size - start) for start in range(0, size, most)])
    return parts if split or keepdims else [part.reshape(replaced(x.shape, axis)) for part in parts]


@converter("ConcatFromSequence")
def _concat(tensors: list[Tensor], *, axis: int, new_axis: bool) -> Tensor:
    require(len({each.dtype for each in tensors}) == 1, "one tensor or more, of one dtype")
    axis = axis_of(axis, tensors[0].ndim + new_axis)
    return concat([x.reshape([*x.shape[:axis], *[1] * new_axis, *x.shape[axis:]]) for x in tensors], axis)


@converter("Optional")
def _optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@converter("OptionalGetElement")
def _get_element(value: Any) -> Any:
    require(value is not None, "an optional that is not empty")
    return value
