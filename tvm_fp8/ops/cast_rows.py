"""The operator for rows that need no scale found: it stores them, or casts them by a static scale."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tvm.target import Target

from ..numerics.formats import Format
from ..numerics.scaling import Encoding
from ..schedules.core.formula import Formula
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.variant import Variant
from ..schedules.quantize import selection
from ..schedules.quantize.problem import RowCast
from .graph_operator import GraphOperator
from .operands import float_dtype, held_key, source_operands, static_columns, tensor_operands


class CastRows(RowCast, GraphOperator):
    """Lowering brings it in where `has_kernel`, so no saved graph holds it."""

    name, arities, outputs = "cast_rows", (2,), ("data", "values")

    def __str__(self) -> str:
        if not self.encoding:
            return f"rows K={self.k}, {self.prologue} to {self.x_dtype}"
        before = f", after {self.prologue}" if self.prologue else ""
        return f"quantize K={self.k}, {self.x_dtype} to {self.encoding}, static{before}"

    @property
    def title(self) -> str:
        return f"{self}{', keeping the values' if self.encoding and self.keeps_values else ''}"

    @property
    def key(self) -> str:
        return make_key(
            "cast_rows",
            k=self.k,
            x=self.x_dtype,
            data=self.encoding and held_key(self.encoding),
            prologue=self.prologue and self.prologue.key,
            keeps_values=self.keeps_values,
        )

    def operands(self, m: Any) -> dict[str, Operand]:
        operands = source_operands(self.prologue, m) or tensor_operands("x", self.x_dtype, (m, self.k))
        if self.encoding:
            operands["scale"] = Operand((1,), "float32")
            operands["data"] = Operand((m, self.k), self.encoding.data_dtype)
        return operands | (tensor_operands("values", self.x_dtype, (m, self.k)) if self.keeps_values else {})

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return super().sizes_in({"data": shapes["data" if self.encoding else "values"]})

    @property
    def formats(self) -> Mapping[str, Format]:
        return {"data": self.encoding.format} if self.encoding else {}

    def has_kernel(self, target: Target) -> bool:
        return selection.in_one_pass(self, target)

    def variants(self, target: Target) -> list[Variant]:
        return selection.cast_variants(self, target)

    def candidates(self, target: Target) -> list[Variant]:
        return selection.candidates(self, target)

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        """The arguments are x and the scale."""
        x = arguments[0]
        return cls(static_columns(x), float_dtype(x), Encoding.from_json(attributes["encoding"]))

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [Operand(arguments[0].shape, self.encoding.data_dtype if self.encoding else self.x_dtype)]

    def with_prologue(self, formula: Formula, keeps_values: bool, target: Target) -> Self | None:
        fused = dataclasses.replace(self, prologue=formula, keeps_values=keeps_values)
        return fused if fused.has_kernel(target) else None
