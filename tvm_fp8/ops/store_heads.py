"""The operator that rotates and quantizes q, k or v, and that appends k and v to a paged cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.target import Target

from ..lowering.targets import compute_capability, is_cuda
from ..numerics.formats import Format
from ..numerics.scaling import Encoding
from ..schedules.attention.store_heads import StoreProblem, cpu_variant, gpu_variant
from ..schedules.core.operator import Operand, Operator, make_key
from ..schedules.core.variant import Variant
from .operands import formats_of, held_key, tensor_operands


@dataclass(frozen=True)
class StoreHeads(StoreProblem, Operator):
    """It writes pages in place, and leaves every other slot as it was."""

    outputs = "data", "data_scale"

    def __post_init__(self) -> None:
        if isinstance(self.held_as, Encoding) and self.held_as.scaling != "row":
            raise ValueError("heads are quantized by 'row', so that no token's scale depends on another")

    def __str__(self) -> str:
        pages = f", into pages of {self.page_tokens}" if self.page_tokens else ""
        return (
            f"store {self.heads} heads of {self.width}{', rotated' * self.rotates}, as {self.held_as}{pages}"
        )

    @property
    def key(self) -> str:
        shape = {"heads": self.heads, "width": self.width, "page_tokens": self.page_tokens}
        return make_key(
            "store_heads", x=self.x_dtype, data=held_key(self.held_as), rotates=self.rotates, **shape
        )

    @property
    def sizes(self) -> tuple[str, ...]:
        return ("tokens", "table columns", "batch", "pages") if self.page_tokens else ("tokens",)

    @property
    def formats(self) -> Mapping[str, Format]:
        return formats_of({"data": self.held_as}) if isinstance(self.held_as, Encoding) else {}

    def operands(
        self, tokens: Any, columns: Any = None, batch: Any = None, pages: Any = None
    ) -> dict[str, Operand]:
        shape = tokens, self.heads, self.width
        if not self.page_tokens:
            return {"x": Operand(shape, self.x_dtype)} | tensor_operands("data", self.held_as, shape)
        places = {"lengths": (batch,), "ends": (batch,), "table": (batch, columns)}
        inputs = {"x": Operand(shape, self.x_dtype)} | {
            name: Operand(each, "int32") for name, each in places.items()
        }
        return inputs | tensor_operands(
            "data", self.held_as, (pages, self.heads, self.page_tokens, self.width)
        )

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        tokens = math.prod(list(shapes["x"])[:-2])
        return (
            (tokens, shapes["table"][1], shapes["table"][0], shapes["data"][0])
            if self.page_tokens
            else (tokens,)
        )

    def variants(self, target: Target) -> list[Variant]:
        return [gpu_variant(self, compute_capability(target) >= 90) if is_cuda(target) else cpu_variant(self)]
