"""A kernel whose schedule can be chosen: by the default pick, by tuning records, or by the tuner."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import tirx
from tvm.target import Target

from ...numerics.formats import E8M0, Format
from ...ops.linear import Linear, Operator
from . import selection
from .variant import Variant, entry_function


class Argument(NamedTuple):
    """A tensor that a kernel's function takes."""

    name: str
    dtype: str  # that of its codes, if it has a format
    format: Format | None
    is_output: bool


class Tunable(abc.ABC):
    """It travels to the processes that build it."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What records are stored under. Changing it needs a new version of their format."""

    @abc.abstractmethod
    def default(self, target: Target) -> list[Variant]: ...

    @abc.abstractmethod
    def candidates(self, target: Target) -> list[Variant]:
        """Every legal config. Each is right for any M."""

    @abc.abstractmethod
    def function(self, variants: Sequence[Variant]) -> tirx.PrimFunc: ...

    @abc.abstractmethod
    def arguments(self) -> list[Argument]: ...

    @abc.abstractmethod
    def shapes(self, m: int) -> list[tuple[Any, ...]]:
        """Of the arguments."""


@dataclasses.dataclass(frozen=True)
class TunableOperator(Tunable):
    op: Operator

    @property
    def name(self) -> str:
        op = self.op
        if not isinstance(op, Linear):
            return f"{op}{', keeping the values' if op.keeps_values else ''}"
        details = [
            f"to {op.out_dtype}",
            op.bias_dtype and f"{op.bias_dtype} bias",
            "fast accumulation" if op.accumulate == "fast" else "",
            op.cast and f"{op.cast} path",
        ]
        return ", ".join([str(op), *filter(None, details)])

    def default(self, target: Target) -> list[Variant]:
        return selection.variants(self.op, target)

    def candidates(self, target: Target) -> list[Variant]:
        return selection.candidates(self.op, target)

    def function(self, variants: Sequence[Variant]) -> tirx.PrimFunc:
        return entry_function(self.op, variants)

    def arguments(self) -> list[Argument]:
        formats: dict[str, Format] = {}
        for name, encoding in self.op.encodings.items():
            formats |= {name: encoding.format} | ({f"{name}_scale": E8M0} if encoding.scaling == "mx" else {})
        outputs = "out", "data", "data_scale", "values"
        return [
            Argument(
                name, formats[name].storage if name in formats else dtype, formats.get(name), name in outputs
            )
            for name, (_, dtype) in self.op.operands(1).items()
        ]

    def shapes(self, m: int) -> list[tuple[Any, ...]]:
        return [shape for shape, _ in self.op.operands(m).values()]
