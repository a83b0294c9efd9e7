"""The operator that rotates and quantizes q, k or v."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm.target import Target

from ..lowering.targets import has_dependent_launch, is_cuda
from ..numerics.formats import E4M3, Format
from ..numerics.scaling import Encoding
from ..schedules.attention.problem import MOST_WIDTH, View
from ..schedules.attention.store_heads import StoreProblem, cpu_variant, gpu_variant
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import FLOAT_DTYPES
from ..schedules.core.variant import Variant
from .graph_operator import GraphOperator
from .operands import float_dtype, formats_of, held_key, tensor_operands


@dataclass(frozen=True)
class StoreHeads(StoreProblem, GraphOperator):
    name, arities, outputs = "store_heads", (1,), ("data", "data_scale")

    def __post_init__(self) -> None:
        if isinstance(self.held_as, Encoding) and self.held_as.scaling != "row":
            raise ValueError("heads are quantized by 'row', so that no token's scale depends on another")
        if isinstance(self.held_as, Encoding) and self.held_as.packed:
            raise ValueError("heads are stored with a byte for each code, and not packed")
        if isinstance(self.held_as, str) and self.held_as not in FLOAT_DTYPES:
            raise ValueError(
                f"heads that are not quantized are {' or '.join(FLOAT_DTYPES)}, not {self.held_as}"
            )
        if self.shares_scale and not (isinstance(self.held_as, Encoding) and self.held_as.format == E4M3):
            raise ValueError(f"only heads in e4m3 can share a scale, not those in {self.held_as}")
        if self.heads < 1 or not 1 <= self.width <= MOST_WIDTH:
            raise ValueError(
                f"needs heads of a width from 1 to {MOST_WIDTH}, not {self.heads} of {self.width}"
            )
        if self.view and not 0 <= self.view.first_head <= self.view.all_heads - self.heads:
            first, in_all = self.view
            raise ValueError(f"x cannot have {self.heads} of {in_all} heads from head {first} on")

    def __str__(self) -> str:
        how = f"{', rotated' * self.rotates}, as {self.held_as}{', sharing a scale' * self.shares_scale}"
        return f"store {self.heads} heads of {self.width}{how}"

    @property
    def key(self) -> str:
        return make_key(
            "store_heads",
            x=self.x_dtype,
            data=held_key(self.held_as),
            rotates=self.rotates,
            shares_scale=self.shares_scale,
            heads=self.heads,
            width=self.width,
        )

    @property
    def sizes(self) -> tuple[str, ...]:
        return ("tokens",)

    @property
    def formats(self) -> Mapping[str, Format]:
        return formats_of({"data": self.held_as}) if isinstance(self.held_as, Encoding) else {}

    def operands(self, tokens: Any) -> dict[str, Operand]:
        x = Operand((tokens, self.view.all_heads if self.view else self.heads, self.width), self.x_dtype)
        return {"x": x} | tensor_operands("data", self.held_as, (tokens, self.heads, self.width))

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return (math.prod(list(shapes["x"])[:-2]),)

    def variants(self, target: Target) -> list[Variant]:
        return [gpu_variant(self, has_dependent_launch(target)) if is_cuda(target) else cpu_variant(self)]

    @property
    def attributes(self) -> dict[str, str]:
        """The attributes of a Relax call, which takes x as (..., heads, width) and gives data and scales."""
        options = {
            "heads": self.heads,
            "held_as": self.held_as
            if isinstance(self.held_as, str)
            else {"encoding": self.held_as.to_json()},
            "rotates": self.rotates,
            "shares_scale": self.shares_scale,
            "first_head": self.view.first_head if self.view else 0,
        }
        return {"options": json.dumps(options)}

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        (x,), options = arguments, json.loads(attributes["options"])
        if len(x.shape) < 3 or not all(isinstance(each, int) for each in x.shape[-2:]):
            raise ValueError("takes x as (..., heads, width), whose heads and width are known")
        heads, held_as, view = options["heads"], options["held_as"], View(options["first_head"], x.shape[-2])
        return cls(
            heads,
            x.shape[-1],
            float_dtype(x),
            held_as if isinstance(held_as, str) else Encoding.from_json(held_as["encoding"]),
            options["rotates"],
            view=None if view == (0, heads) else view,
            shares_scale=options["shares_scale"],
        )

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        shape = *arguments[0].shape[:-2], self.heads, self.width
        return list(tensor_operands("data", self.held_as, shape).values())
