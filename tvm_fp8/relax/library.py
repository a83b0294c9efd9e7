"""The one way from Relax to a kernel, which both our own pipeline and BYOC's code generator take."""

from collections.abc import Callable, Mapping, Sequence

from tvm import ir, relax, tirx
from tvm.runtime import Module
from tvm.target import Target

from ..lowering.paths import Path
from ..lowering.pipeline import build
from ..ops import GraphOperator
from ..schedules.core import records
from ..schedules.core.selection import Choice, choices_among
from ..schedules.core.tensors import parameter
from ..schedules.core.variant import Variant, dispatch


def types_of(value: ir.Expr) -> list[ir.Type]:
    return list(value.ty.fields) if isinstance(value.ty, ir.TupleType) else [value.ty]


def static_part(ty: ir.Type) -> tuple | None:
    """What a kernel knows of an argument's type."""
    if not isinstance(ty, relax.TensorType):
        return None
    return str(ty.dtype), *(size.value if isinstance(size, tirx.IntImm) else None for size in ty.shape.values)


def _parameter(ty: ir.Type, name: str) -> ir.Var:
    if not isinstance(ty, relax.TensorType):  # the symbolic sizes, which the tensors give too
        return tirx.Var(name, "handle")
    sizes = [size if isinstance(size, tirx.IntImm) else tirx.Var("size", "int64") for size in ty.shape.values]
    return parameter(sizes, str(ty.dtype), name)


class Library:
    """Kernels that are compiled together."""

    def __init__(self, target: Target, cast: Path | None) -> None:
        self.target, self.cast = target, cast
        self.kernels: dict[str, Callable[[], tirx.PrimFunc]] = {}  # each generates its kernel
        self.choices: list[Choice] = []

    def symbol(self, name: str, description: str) -> str:
        """The symbol of a new kernel of the operator `name`."""
        return f"tvm_fp8_kernel{len(self.kernels)}"

    def add(
        self, op: GraphOperator, types: Sequence[ir.Type], places: Mapping[str, int], symbol: str = ""
    ) -> str:
        """A kernel whose arguments have these types. `places` says which of them each operand is."""
        op = op.with_cast(self.cast)
        signature = [_parameter(ty, f"arg{nth}") for nth, ty in enumerate(types)]
        tensors = op.tensors({name: signature[place] for name, place in places.items()})
        variants = records.variants(op, self.target, tensors.static_sizes)
        schedules = [(each.schedule, each.config, each.limits) for each in variants]
        symbol = symbol or self.symbol(op.name, repr((op, [*map(static_part, types)], places, schedules)))

        def generate(chosen: Sequence[Variant] = variants) -> tirx.PrimFunc:
            func = dispatch(chosen, tensors, signature, op.has_output(tensors))
            return func.with_attr("global_symbol", symbol)

        self.kernels[symbol] = generate
        self.choices += choices_among(str(op), op, variants, tensors.static_sizes, self.target, generate)
        return symbol

    def build(self) -> list[Module]:
        """What the executable must be linked with."""
        kernels = {symbol: generate() for symbol, generate in self.kernels.items()}
        return [build(ir.IRModule(kernels), self.target).mod]
