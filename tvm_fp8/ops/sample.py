"""The operator that chooses each sequence's next token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.target import Target

from ..lowering.targets import is_cuda
from ..schedules.core.operator import Operand, Operator, make_key
from ..schedules.core.variant import Variant
from ..schedules.sample.kernel import Settings, cpu_variant, gpu_variant


@dataclass(frozen=True)
class Sample(Operator):
    """A row of "chosen" has the token, and the bits of its float32 log-probability before any setting.

    That is NaN if a logit is, or if the largest is infinite. The token is in the vocabulary even then.
    """

    vocabulary: int
    outputs = ("chosen",)

    def __str__(self) -> str:
        return f"sample among {self.vocabulary} tokens"

    @property
    def key(self) -> str:
        return make_key("sample", vocabulary=self.vocabulary)

    def operands(self, m: Any) -> dict[str, Operand]:
        return {
            "logits": Operand((m, self.vocabulary), "float32"),
            "settings": Operand((m, len(Settings._fields)), "int32"),
            "chosen": Operand((m, 2), "int32"),
        }

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return (shapes["logits"][0],)

    def variants(self, target: Target) -> list[Variant]:
        return [(gpu_variant if is_cuda(target) else cpu_variant)(self.vocabulary)]
