"""Arithmetic that a kernel does on the way in or out, as frozen data.

Each step is computed in float32 and rounded to its own dtype, as it would be in a kernel of its own.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tvm import ir, tirx

from ...intrinsics import floats
from .tensors import offset

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Operations = Mapping[str, Callable[..., ir.Expr]]

OPERATIONS: Operations = {
    "astype": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": lambda x: x * -1.0,
    "relu": lambda x: tirx.Select(x < 0.0, tirx.const(0, "float32"), x),  # which keeps a NaN
    "sigmoid": tirx.sigmoid,
    "tanh": tirx.tanh,
    "erf": tirx.erf,
    "exp": tirx.exp,
    "sqrt": tirx.sqrt,
    "rsqrt": tirx.rsqrt,
}
# The entries that OPERATIONS lacks are shortcuts: see `Step.rounded` and `Formula.steps_with`.
GPU_OPERATIONS: Operations = {
    **OPERATIONS,
    "sigmoid": floats.sigmoid,
    "to_bfloat16": floats.to_bfloat16,
    "gelu": floats.gelu,
    "one_plus_erf": floats.one_plus_erf,
    "one_plus_tanh": floats.one_plus_tanh,
}


@dataclass(frozen=True)
class Source:
    """A matrix with the kernel's rows, or one row that all of them share. A width of 1 is broadcast."""

    name: str
    dtype: str
    width: int
    is_shared: bool = False

    def index(self, row: Any, column: Any) -> ir.Expr:
        return offset(0 if self.is_shared else row, self.width, column if self.width > 1 else 0)


@dataclass(frozen=True)
class Step:
    """One of OPERATIONS; a "number"; a "load"; a linear layer's "product"; or the "mean" of a row."""

    op: str
    dtype: str = "float32"
    args: tuple[int, ...] = ()  # earlier steps
    number: float = 0
    source: Source | None = None
    start: int = 0  # the column of the source, or of the product, that is the formula's first

    def unrounded(self, args: Sequence[ir.Expr], operations: Operations) -> ir.Expr:
        return tirx.const(self.number, "float32") if self.op == "number" else operations[self.op](*args)

    def rounded(self, value: ir.Expr, operations: Operations) -> ir.Expr:
        shorter = operations.get(f"to_{self.dtype}")
        return shorter(value) if shorter else value.astype(self.dtype).astype("float32")


@dataclass(frozen=True)
class Formula:
    """Its value is that of its last step."""

    steps: tuple[Step, ...]

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(step.source for step in self.steps if step.source))

    @property
    def spans_rows(self) -> bool:
        return any(step.op == "mean" for step in self.steps)

    @property
    def is_gated(self) -> bool:
        """Whether it combines the two halves of a product, as SwiGLU does."""
        return any(step.op == "product" and step.start for step in self.steps)

    def _shortcuts(self, index: int) -> Iterator[Step]:
        """Single steps that give the same value as this one and those that lead to it."""
        step = self.steps[index]
        for first, second in itertools.permutations(step.args) if len(step.args) == 2 else ():
            inner, other = self.steps[first], self.steps[second]
            if Draft(self.steps).activate("gelu", first, step.dtype) == index:
                yield Step("gelu", step.dtype, (first,))
            if step.op == "add" and inner.dtype == "float32" and other == Step("number", number=1):
                yield Step(f"one_plus_{inner.op}", step.dtype, inner.args)

    def steps_with(self, operations: Operations) -> dict[int, Step]:
        """The steps that are needed if these operations are at hand, by their numbers."""
        needed, found = {len(self.steps) - 1}, {}
        while needed:
            needed.remove(index := max(needed))
            shortcuts = (each for each in self._shortcuts(index) if each.op in operations)
            found[index] = next(shortcuts, self.steps[index])
            needed.update(found[index].args)
        return dict(sorted(found.items()))

    def evaluate(
        self, product: Callable[[int], ir.Expr], load: Callable[[Source], ir.Expr], operations: Operations
    ) -> ir.Expr:
        """One element of a linear layer's epilogue, which takes no means and no slices of a source.

        `product` is given a step's `start`. The last step is left for the store to round.
        """
        values: dict[int, ir.Expr] = {}
        for index, step in self.steps_with(operations).items():
            if step.source:
                values[index] = load(step.source)
                continue
            args = [values[arg] for arg in step.args]
            value = product(step.start) if step.op == "product" else step.unrounded(args, operations)
            values[index] = value if index == len(self.steps) - 1 else step.rounded(value, operations)
        return values[len(self.steps) - 1]

    @property
    def arithmetic(self) -> list[str]:
        """The kinds of step that cost time, in the order of their first use."""
        free = ("load", "number", "product", "astype")
        return list(dict.fromkeys(step.op for step in self.steps if step.op not in free))

    @property
    def key(self) -> str:
        return "+".join(self.arithmetic) or "astype"

    def __str__(self) -> str:
        return ", ".join(self.arithmetic) or "a cast"


class Draft:
    """A formula that is being written. Its methods take and give the numbers of steps."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.steps = list(steps)

    def put(self, step: Step) -> int:
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)

    def do(self, op: str, *args: int, dtype: str = "float32") -> int:
        return self.put(Step(op, dtype, args))

    def load(self, source: Source, start: int = 0) -> int:
        return self.put(Step("load", source.dtype, source=source, start=start))

    def number(self, value: float) -> int:
        return self.put(Step("number", number=float(np.float32(value))))

    def activate(self, name: str, x: int, dtype: str = "float32") -> int:
        if name == "relu":
            return self.do("relu", x, dtype=dtype)
        if name == "gelu":
            erf = self.do("erf", self.do("multiply", x, self.number(math.sqrt(0.5))))
            gate = self.do("add", self.do("multiply", erf, self.number(0.5)), self.number(0.5))
        elif name == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
            slope = 2 * math.sqrt(2 / math.pi)
            cubic = self.do("multiply", self.do("multiply", x, x), self.number(0.044715 * slope))
            gate = self.do("sigmoid", self.do("multiply", x, self.do("add", cubic, self.number(slope))))
        else:
            gate = self.do("sigmoid", x)
        return self.do("multiply", x, gate, dtype=dtype)

    def normalize(self, x: int, epsilon: float, centres: bool) -> int:
        if centres:
            x = self.do("subtract", x, self.do("mean", x))
        variance = self.do("add", self.do("mean", self.do("multiply", x, x)), self.number(epsilon))
        return self.do("multiply", x, self.do("rsqrt", variance))

    def formula(self) -> Formula:
        return Formula(tuple(self.steps))
