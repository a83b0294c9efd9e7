"""The operator that prepares a step's q, and appends its k and v to a paged cache."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm.target import Target

from ..lowering.targets import has_dependent_launch, is_cuda
from ..numerics.formats import Format
from ..numerics.scaling import Encoding
from ..schedules.attention.append_heads import AppendProblem, cpu_variant, gpu_variant
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.variant import Variant
from .graph_operator import GraphOperator
from .operands import float_dtype, formats_of, static_columns, tensor_operands
from .store_heads import StoreHeads


@dataclass(frozen=True)
class AppendHeads(AppendProblem, GraphOperator):
    """The pages are inputs that it writes to. Attention needs its result, and so runs after it.

    Only the graph of a generation step calls it, and that is never saved.
    """

    q: StoreHeads
    k: StoreHeads
    v: StoreHeads

    name, arities, outputs = "append_heads", (6, 8, 10), ("data", "data_scale")

    def __str__(self) -> str:
        heads = f"{self.q.heads} heads over {self.k.heads} of {self.q.width}"
        embedding = ", after rotary embedding" * bool(self.rotated)
        return f"append {heads}{embedding}, as {self.k.held_as}, to pages of {self.page_tokens}"

    @property
    def key(self) -> str:
        parts = {name: f"({getattr(self, name).key})" for name in "qkv"}
        return make_key(
            self.name, **parts, page_tokens=self.page_tokens, rotated=self.rotated, tables=self.table_dtype
        )

    @property
    def sizes(self) -> tuple[str, ...]:
        return "tokens", "positions", "pages"

    @property
    def formats(self) -> Mapping[str, Format]:
        held = {"data": self.q.held_as, "k_pages": self.k.held_as, "v_pages": self.v.held_as}
        return formats_of({name: each for name, each in held.items() if isinstance(each, Encoding)})

    def pools(self, pages: Any) -> dict[str, Operand]:
        shape = pages, self.k.heads, self.page_tokens, self.k.width
        return tensor_operands("k_pages", self.k.held_as, shape) | tensor_operands(
            "v_pages", self.v.held_as, shape
        )

    def operands(self, tokens: Any, positions: Any, pages: Any) -> dict[str, Operand]:
        operands = {name: getattr(self, name).operands(tokens)["x"] for name in "qkv"}
        operands |= {"slots": Operand((tokens,), "int32")} | self.pools(pages)
        if self.table_dtype:
            operands |= dict.fromkeys(("cos", "sin"), Operand((positions, self.rotated), self.table_dtype))
        return operands | tensor_operands("data", self.q.held_as, (tokens, self.q.heads, self.q.width))

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        positions = math.prod(list(shapes["cos"])[:-1]) if self.rotated else 1
        return shapes["slots"][0], positions, shapes["k_pages"][0]

    def variants(self, target: Target) -> list[Variant]:
        return [gpu_variant(self, has_dependent_launch(target)) if is_cuda(target) else cpu_variant(self)]

    @property
    def attributes(self) -> dict[str, str]:
        """The attributes of a Relax call.

        It has a rotary embedding if the tables follow its other arguments.
        """
        parts = {name: getattr(self, name).attributes for name in "qkv"}
        return {"options": json.dumps(parts | {"page_tokens": self.page_tokens})}

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        options = json.loads(attributes["options"])
        q, k, v = (
            StoreHeads.from_call(options[name], [x]) for name, x in zip("qkv", arguments, strict=False)
        )
        op = cls(q, k, v, options["page_tokens"])
        if len(arguments) == len(op.inputs):
            return op
        return cls(q, k, v, op.page_tokens, static_columns(arguments[-1]), float_dtype(arguments[-1]))

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        shape = arguments[3].shape[0], self.q.heads, self.q.width
        return list(tensor_operands("data", self.q.held_as, shape).values())
