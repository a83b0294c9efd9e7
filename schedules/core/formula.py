"""Arithmetic that a kernel does on the way in or out, as frozen data.

Each step is computed in float32 and rounded to its own dtype, as it would be in a kernel of its own.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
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
GPU_OPERATIONS: Operations = {**OPERATIONS, "sigmoid": floats.sigmoid}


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
    start: int = 0  # the column of the source that is the formula's first

    def apply(self, args: Sequence[ir.Expr], operations: Operations) -> ir.Expr:
        if self.op == "number":
            return tirx.const(self.number, "float32")
        return self.rounded(operations[self.op](*args))

    def rounded(self, value: ir.Expr) -> ir.Expr:
        return value.astype(self.dtype).astype("float32")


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

    def evaluate(
        self, product: ir.Expr, load: Callable[[Source], ir.Expr], operations: Operations
    ) -> ir.Expr:
        """One element of a linear layer's epilogue, which takes no means and no slices."""
        values: list[ir.Expr] = []
        for step in self.steps:
            if step.source:
                values.append(load(step.source))
            elif step.op == "product":
                values.append(step.rounded(product))
            else:
                values.append(step.apply([values[arg] for arg in step.args], operations))
        return values[-1]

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

    def __init__(self) -> None:
        self.steps: list[Step] = []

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
