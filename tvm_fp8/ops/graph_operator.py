"""What an operator adds to the protocol, to be called in a Relax graph and to take in its neighbours."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from tvm.target import Target

from ..lowering.paths import Path
from ..schedules.core.formula import Formula
from ..schedules.core.operator import Operand, Operator


class GraphOperator(Operator):
    """In a graph, an operand's rows may be spread over several axes, and a size is an int if it is static.

    Each `with_` method gives the operator that does more, or None if no kernel computes that.
    """

    name: ClassVar[str]  # the Relax operator is "tvm_fp8." and this
    arities: ClassVar[tuple[int, ...]]  # the numbers of arguments that a call may have

    @classmethod
    @abc.abstractmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        """Raises ValueError for what it cannot compute. Saved models hold these calls, so none may change."""

    @abc.abstractmethod
    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        """The outputs of a call."""

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.unit_operands if name not in self.outputs]

    def with_cast(self, cast: Path | None) -> Self:
        """Forces a path to the tensor cores. An operator that multiplies nothing stays as it is."""
        return self

    def with_bias(self, bias: Operand) -> Self | None:
        """It gains the input "bias", which is added to its one output."""
        return None

    def with_prologue(self, formula: Formula, keeps_values: bool, target: Target) -> Self | None:
        """The formula's sources replace its first input, which `keeps_values` makes its last output."""
        return None

    def with_epilogue(self, formula: Formula, target: Target) -> Self | None:
        """It gains the formula's sources as inputs, and the formula's value replaces its one output."""
        return None
