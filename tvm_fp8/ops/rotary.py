"""The operator for rotary position embedding."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm.target import Target

from ..lowering.targets import has_dependent_launch, is_cuda
from ..schedules.attention.problem import View
from ..schedules.attention.rotary import RotaryProblem, cpu_variant, gpu_variant
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import FLOAT_DTYPES
from ..schedules.core.variant import Variant
from .graph_operator import GraphOperator
from .operands import float_dtype, static_columns


@dataclass(frozen=True)
class Rotary(RotaryProblem, GraphOperator):
    name, arities = "rotary", (3,)

    def __post_init__(self) -> None:
        if self.rotated % 2 or not 0 < self.rotated <= self.width:
            raise ValueError(f"cannot turn {self.rotated} of a head's {self.width} columns in pairs")
        if not 0 <= self.view.first_head < self.view.first_head + self.heads <= self.view.all_heads:
            first, in_all = self.view
            raise ValueError(f"x cannot have {self.heads} of {in_all} heads from head {first} on")
        if self.out_dtype not in FLOAT_DTYPES:
            raise ValueError(f"cannot give {self.out_dtype}")

    def __str__(self) -> str:
        part = f", on {self.rotated} columns" if self.rotated < self.width else ""
        return f"rotary embedding of {self.heads} heads of {self.width}{part}, to {self.out_dtype}"

    @property
    def key(self) -> str:
        shape = {"heads": self.heads, "width": self.width, "rotated": self.rotated}
        return make_key("rotary", x=self.x_dtype, tables=self.table_dtype, out=self.out_dtype, **shape)

    @property
    def sizes(self) -> tuple[str, ...]:
        return "tokens", "positions"

    def operands(self, tokens: Any, positions: Any) -> dict[str, Operand]:
        table = Operand((positions, self.rotated), self.table_dtype)
        return {
            "x": Operand((tokens, self.view.all_heads, self.width), self.x_dtype),
            "cos": table,
            "sin": table,
            "out": Operand((tokens, self.heads, self.width), self.out_dtype),
        }

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return math.prod(list(shapes["x"])[:-2]), math.prod(list(shapes["cos"])[:-1])

    def variants(self, target: Target) -> list[Variant]:
        return [gpu_variant(self, has_dependent_launch(target)) if is_cuda(target) else cpu_variant(self)]

    @property
    def attributes(self) -> dict[str, str]:
        """The attributes of a Relax call. Its x is (..., heads, width), and its tables (..., rotated)."""
        options = {"heads": self.heads, "first_head": self.view.first_head, "out_dtype": self.out_dtype}
        return {"options": json.dumps(options)}

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        (x, cos, sin), options = arguments, json.loads(attributes["options"])
        if len(x.shape) < 3 or not all(isinstance(each, int) for each in x.shape[-2:]):
            raise ValueError("takes x as (..., heads, width), whose heads and width are known")
        if str(cos) != str(sin):
            raise ValueError("needs tables of one shape and dtype")
        dtypes = float_dtype(x), float_dtype(cos), options["out_dtype"]
        view = View(options["first_head"], x.shape[-2])
        return cls(options["heads"], x.shape[-1], static_columns(cos), *dtypes, view)

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [Operand((*arguments[0].shape[:-2], self.heads, self.width), self.out_dtype)]
