"""A task's operands, in two flat pools of bytes, and the comparison of what two kernels wrote."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import ir, te, tirx

from ..numerics import codec
from ..numerics.formats import Format, get_format
from ..schedules.core.operator import Operator
from ..schedules.core.tensors import ceil_div, item_bytes
from .tasks import Task

_ALIGNMENT = 256
_POOL_BYTES = 2**27  # more than twice a Hopper's L2
# Values are drawn once and repeated on the device. No tile or row is a multiple of this prime.
_DRAWN_BYTES = 8 * 12_503
UNWRITTEN = 0xFF  # NaN in most dtypes


class Argument(NamedTuple):
    """A tensor that a kernel's function takes."""

    name: str
    dtype: str  # that of its codes, if it has a format
    format: Format | None
    is_output: bool


def arguments_of(op: Operator) -> list[Argument]:
    formats = op.formats
    return [
        Argument(
            name, formats[name].storage if name in formats else dtype, formats.get(name), name in op.outputs
        )
        for name, (_, dtype) in op.unit_operands.items()
    ]


def _stored(values: np.ndarray, argument: Argument) -> np.ndarray:
    if argument.format:
        return codec.encode(values if argument.format.signed else abs(values), argument.format)
    return values.astype(argument.dtype)


def _values(data: np.ndarray, argument: Argument) -> np.ndarray:
    if argument.format:
        return codec.decode(data.view(argument.format.storage), argument.format)
    return data.view(argument.dtype).astype(np.float32)


def fill_function() -> tirx.PrimFunc:
    """Makes the inputs where they are used, since TVM's RPC is slow to send them."""
    arguments, blocks, sets, size = (
        tirx.Var(name, "int64") for name in ("arguments", "blocks", "sets", "size")
    )
    drawn = te.placeholder((2, arguments, _DRAWN_BYTES), "uint8")
    owners = te.placeholder((blocks,), "uint8")

    def byte(nth: ir.Expr, at: ir.Expr) -> ir.Expr:
        return drawn(tirx.min(nth, 1), owners(at // _ALIGNMENT).astype("int64"), at % _DRAWN_BYTES)

    return te.create_prim_func([drawn, owners, te.compute((sets, size), byte, "inputs")])


class Pools:
    """The inputs come in sets that together overflow L2. A smaller size uses the start of each tensor.

    The first set is for checking: its small integers and powers of two give the same sums in any order.
    The others are for timing: normal values draw more power, as real ones do.
    """

    def __init__(self, task: Task) -> None:
        self._op, self.arguments, self._spans = task.op, arguments_of(task.op), []
        self._points = task.points
        ends = {False: 0, True: 0}
        for argument, shape in zip(self.arguments, self._shapes(task.points[-1]), strict=True):
            start, size = ends[argument.is_output], math.prod(shape) * item_bytes(argument.dtype)
            self._spans.append(slice(start, start + size))
            ends[argument.is_output] += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        self.set_bytes, self.output_bytes = ends[False], ends[True]
        self.timed_sets = ceil_div(_POOL_BYTES, self.set_bytes)
        self.total_bytes = (1 + self.timed_sets) * self.set_bytes + 2 * self.output_bytes

    def _shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        return [shape for shape, _ in self._op.operands(*sizes).values()]

    def places(self, sizes: Sequence[int]) -> list[int]:
        """Each argument's offset in its set or in the outputs, and then its shape."""
        pairs = zip(self._spans, self._shapes(sizes), strict=True)
        return list(itertools.chain.from_iterable((span.start, *shape) for span, shape in pairs))

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The inputs of `fill_function`: each argument's drawn bytes, and the owners of a set's blocks."""
        random = np.random.default_rng(0)
        drawn = np.zeros((2, len(self.arguments), _DRAWN_BYTES), np.uint8)
        owners = np.zeros(self.set_bytes // _ALIGNMENT, np.uint8)
        for index, (argument, span) in enumerate(zip(self.arguments, self._spans, strict=True)):
            if argument.is_output:
                continue
            count = _DRAWN_BYTES // item_bytes(argument.dtype)
            values = random.choice([0.5, 1, 2], (2, count))
            if argument.name in self._op.signed_inputs:
                values = np.stack([random.integers(-2, 3, count), random.standard_normal(count)])
            if not argument.format and "float" not in argument.dtype:
                own = np.resize(self._op.sample_integers(argument.name, self._points), count)
                values = np.stack([np.roll(own, span.start // item_bytes(argument.dtype))] * 2)
            drawn[:, index] = _stored(values.astype(np.float32), argument).view(np.uint8)
            owners[span.start // _ALIGNMENT :] = index
        return drawn, owners

    def agree(self, got: np.ndarray, expected: np.ndarray) -> bool:
        """Whether two outputs agree to one step of their format. Kernels may round a mean differently."""
        if np.array_equal(got, expected):
            return True
        between = np.ones(len(got), bool)
        for argument, span in zip(self.arguments, self._spans, strict=True):
            if argument.is_output:
                between[span] = False
            if argument.is_output and argument.name not in self._op.scratch:
                ours, theirs = (_values(each[span], argument) for each in (got, expected))
                step = 2.0 ** -(argument.format or get_format("bfloat16")).mantissa_bits
                floor = self._op.noise * abs(theirs[np.isfinite(theirs)]).sum() / len(theirs)
                if not np.allclose(ours, theirs, step, floor, equal_nan=True):
                    return False
        return np.array_equal(got[between], expected[between])
