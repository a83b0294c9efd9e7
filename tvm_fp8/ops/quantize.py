"""The operator that finds each block's scale and rounds to a format."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tvm import ir, tirx
from tvm.target import Target

from ..numerics.formats import Format
from ..numerics.scaling import Encoding
from ..schedules.core.formula import Formula
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import Tensors
from ..schedules.core.variant import Variant
from ..schedules.quantize import selection
from ..schedules.quantize.problem import Quantization
from .graph_operator import GraphOperator
from .operands import float_dtype, formats_of, held_key, source_operands, static_columns, tensor_operands


class Quantize(Quantization, GraphOperator):
    name, arities, outputs = "quantize", (1,), ("data", "data_scale", "values")

    def __str__(self) -> str:
        before = f", after {self.prologue}" if self.prologue else ""
        return f"quantize K={self.k}, {self.x_dtype} to {self.encoding}{before}"

    @property
    def title(self) -> str:
        return f"{self}{', keeping the values' if self.keeps_values else ''}"

    @property
    def key(self) -> str:
        return make_key(
            "quantize",
            k=self.k,
            x=self.x_dtype,
            data=held_key(self.encoding),
            prologue=self.prologue and self.prologue.key,
            keeps_values=self.keeps_values,
        )

    def operands(self, m: Any) -> dict[str, Operand]:
        inputs = source_operands(self.prologue, m) or tensor_operands("x", self.x_dtype, (m, self.k))
        kept = tensor_operands("values", self.x_dtype, (m, self.k)) if self.keeps_values else {}
        results = tensor_operands("data", self.encoding, (m, self.k))
        if self.encoding.has_tensor_scale:  # which is found first, and which several tensors may share
            inputs["tensor_scale"] = results.pop("data_tensor_scale")
        return inputs | results | kept

    @property
    def formats(self) -> Mapping[str, Format]:
        return formats_of({"data": self.encoding})

    def has_output(self, tensors: Tensors) -> ir.Expr:
        """A tensor's one scale is written even with no rows."""
        return tirx.const(True) if self.has_one_scale else super().has_output(tensors)

    def variants(self, target: Target) -> list[Variant]:
        return selection.variants(self, target)

    def candidates(self, target: Target) -> list[Variant]:
        return selection.candidates(self, target)

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        (x,) = arguments
        return cls(static_columns(x), float_dtype(x), Encoding.from_json(attributes["encoding"]))

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        shape = arguments[0].shape
        rows = math.prod(shape[1:-1], start=shape[0]) if len(shape) > 1 else 1
        return [Operand(shape, self.encoding.data_dtype), self.operands(rows)["data_scale"]]

    def with_prologue(self, formula: Formula, keeps_values: bool, target: Target) -> Self | None:
        fused = dataclasses.replace(self, prologue=formula, keeps_values=keeps_values)
        return fused if selection.in_one_pass(fused, target) else None
