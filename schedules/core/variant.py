"""A schedule as a `Variant`, and the function that picks one by the sizes of each call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

from .tensors import MAX_EXTENT, Tensors

Range = tuple[int, int]  # the least value of a size and the greatest
Ranges = tuple[Range, ...]  # one for each of an operator's free sizes, in their order
ANY: Range = 1, MAX_EXTENT


@dataclass(frozen=True)
class Variant:
    """One schedule of an operator. The first variant whose conditions hold is the one that runs."""

    schedule: str  # for people, as `explain` shows it
    instruction: str
    # Gives a function with no parameters that closes over the tensors given.
    build: Callable[[Tensors], tirx.PrimFunc]
    # Tuning records name a config by its family and its knobs, so neither may ever be renamed.
    family: str = ""
    knobs: Mapping[str, int] = field(default_factory=dict)
    limits: Ranges = ()  # on the first few free sizes
    # Its time at the free sizes. The variant runs only if no later one costs less.
    cost: Callable[..., Any] | None = None
    declined: str = ""
    dependent_launch: bool = False
    tile_m: int = 1

    @property
    def config(self) -> str:
        return " ".join([self.family, *(f"{name}={int(value)}" for name, value in self.knobs.items())])

    def up_to(self, most: int) -> "Variant":
        """The same variant, limited to this many rows."""
        return replace(self, limits=((1, most),))

    def takes(self, ranges: Ranges) -> bool:
        pairs = zip(ranges, self.limits, strict=False)
        return all(least <= low and high <= most for (low, high), (least, most) in pairs)

    def after_declining(self, reason: str) -> "Variant":
        return replace(self, declined="; ".join(filter(None, (reason, self.declined))))

    def conditions(self, sizes: Sequence[Any], later: Sequence["Variant"]) -> list[Any]:
        """What must hold for it to run, as booleans for integer sizes and otherwise as expressions."""
        found = []
        for size, (least, most) in zip(sizes, self.limits, strict=False):
            found += [size >= least] * (least > 1) + [size <= most] * (most < MAX_EXTENT)
        return found + [self.cost(*sizes) <= each.cost(*sizes) for each in later if self.cost and each.cost]


def reachable(variants: Sequence[Variant], sizes: Sequence[Any]) -> Iterator[tuple[Variant, list[ir.Expr]]]:
    """The variants that the static sizes do not rule out, each with what is left to test at run time."""
    for index, variant in enumerate(variants[:-1]):
        conditions = variant.conditions(sizes, variants[index + 1 :])
        if all(each for each in conditions if isinstance(each, bool)):
            yield variant, (left := [each for each in conditions if not isinstance(each, bool)])
            if not left:
                return
    yield variants[-1], []


def variant_for(sizes: Sequence[int], variants: Sequence[Variant]) -> Variant:
    return next(reachable(variants, sizes))[0]


def function(emit_body: Callable[[], None]) -> tirx.PrimFunc:
    """A function with no parameters, from plain Python, which is quicker than TVMScript's parser."""
    with IRBuilder() as made, builder.prim_func():
        emit_body()
    return made.get()


def dispatch(
    variants: Sequence[Variant], tensors: Tensors, signature: Sequence[ir.Var], has_output: ir.Expr
) -> tirx.PrimFunc:
    """A function that runs the variant for its sizes."""
    sizes = [
        extent if static is None else static
        for extent, static in zip(tensors.extents, tensors.static_sizes, strict=True)
    ]
    chosen, body = list(reachable(variants, sizes)), tirx.Evaluate(0)
    is_empty = isinstance(has_output, tirx.IntImm) and not has_output.value
    for variant, conditions in () if is_empty else reversed(chosen):
        own = variant.build(tensors).body
        body = tirx.IfThenElse(tirx.all(*conditions), own, body) if conditions else own
    statements: list[tirx.Stmt] = []
    too_large = [ir.StringImm(f"a kernel takes at most {MAX_EXTENT} rows, or as many of any other free size")]
    for size, extent in zip(tensors.sizes, tensors.extents, strict=True):
        statements.append(tirx.AssertStmt(extent <= MAX_EXTENT, ir.StringImm("ValueError"), too_large))
        statements.append(tirx.Bind(size, extent.astype("int32")))
    statements += [*tensors.declarations, tirx.IfThenElse(has_output, body, None)]
    attrs: dict[str, Any] = {"tirx.is_scheduled": True}
    # It holds for all of a function's kernels, and one that does not wait would read too early.
    if all(variant.dependent_launch for variant, _ in chosen):
        attrs["tirx.kernel_launch_params"] = ["tirx.use_programtic_dependent_launch"]  # TVM's spelling
    return tirx.PrimFunc(list(signature), tirx.SeqStmt(statements)).with_attr(attrs)
