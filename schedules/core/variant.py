"""A schedule as a `Variant`, and the entry function that picks one by M."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

from ...ops.linear import MAX_EXTENT, Linear, Operator
from .tensors import Operands, Tensors, parameter

# Tile rows that are walked together, so that neighbouring blocks find their operands in L2.
_GROUP_M = 16


def ceil_div(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


def tile_position(tile: ir.Expr, tiles_m: Any, tiles_n: int) -> tuple[ir.Expr, ir.Expr]:
    group = _GROUP_M * tiles_n
    first, inner = tirx.truncdiv(tile, group) * _GROUP_M, tirx.truncmod(tile, group)
    height = tirx.min(tiles_m - first, _GROUP_M)
    return first + tirx.truncmod(inner, height), tirx.truncdiv(inner, height)


@dataclass(frozen=True)
class Variant:
    """One schedule of an operator. The first variant whose conditions hold is the one that runs."""

    schedule: str
    instruction: str
    # Gives a function with no parameters that closes over the Tensors given.
    build: Callable[[Any], tirx.PrimFunc]
    max_m: int = MAX_EXTENT
    cost: Callable[[Any], Any] | None = None  # of M; it runs only if no later variant costs less
    declined: str = ""
    dependent_launch: bool = False
    knobs: Mapping[str, int] = field(default_factory=dict)  # what tells it from the others of its family
    tile_m: int = 1
    min_m: int = 1

    @property
    def family(self) -> str:
        return self.schedule.split()[0].rstrip(",")

    @property
    def config(self) -> str:
        """As tuning records name it."""
        return " ".join([self.family, *(f"{name}={int(value)}" for name, value in self.knobs.items())])

    def after_declining(self, reason: str) -> "Variant":
        return replace(self, declined="; ".join(filter(None, (reason, self.declined))))

    def conditions(self, m: Any, later: Sequence["Variant"]) -> list[Any]:
        """For an integer M these are booleans, and for a symbolic one expressions."""
        cheapest = [self.cost(m) <= other.cost(m) for other in later if self.cost and other.cost]
        return [m <= self.max_m, *([m >= self.min_m] if self.min_m > 1 else []), *cheapest]


def variant_for(m: int, variants: Sequence[Variant]) -> Variant:
    fits = (each for index, each in enumerate(variants) if all(each.conditions(m, variants[index + 1 :])))
    return next(fits, variants[-1])


def function(emit_body: Callable[[], None]) -> tirx.PrimFunc:
    """A function with no parameters, from plain Python, which is quicker than TVMScript's parser."""
    with IRBuilder() as made, builder.prim_func():
        emit_body()
    return made.get()


def static_rows(shape: Sequence[Any]) -> int | None:
    """The M of a tensor, if none of its sizes is symbolic."""
    sizes = list(shape)[:-1]
    return (
        math.prod(size.value for size in sizes)
        if all(isinstance(size, tirx.IntImm) for size in sizes)
        else None
    )


def entry_function(op: Operator, variants: Sequence[Variant]) -> tirx.PrimFunc:
    """A function of the operator's operands, as matrices, that runs the variant for its M."""
    shapes = op.operands(tirx.Var("rows", "int64"))
    params = {name: parameter(shape, dtype, name) for name, (shape, dtype) in shapes.items()}
    return function_of(op, variants, params, list(params.values()), "main")


def function_of(
    op: Operator,
    variants: Sequence[Variant],
    params: Mapping[str, ir.Var],
    signature: list[ir.Var],
    symbol: str,
) -> tirx.PrimFunc:
    """`entry_function` for a caller that dictates the signature. `params` finds the operands in it."""
    operands = Operands(op, params)
    if isinstance(op, Linear):
        has_output = operands.m > 0 if op.n else tirx.const(False)
    else:  # a tensor's one scale is written even with no rows
        has_output = tirx.const(True) if op.encoding.scaling == "tensor" else operands.m > 0
    return dispatch(variants, operands, signature, has_output).with_attr("global_symbol", symbol)


def dispatch(
    variants: Sequence[Variant], tensors: Tensors, signature: list[ir.Var], has_output: ir.Expr
) -> tirx.PrimFunc:
    """A function that runs the variant for its M."""
    if isinstance(tensors.rows, tirx.IntImm):
        variants = [variant_for(tensors.rows.value, variants)]
    body = variants[-1].build(tensors).body
    for index in reversed(range(len(variants) - 1)):
        runs = tirx.all(*variants[index].conditions(tensors.rows, variants[index + 1 :]))
        body = tirx.IfThenElse(runs, variants[index].build(tensors).body, body)
    too_many_rows = [ir.StringImm(f"a kernel takes at most {MAX_EXTENT} rows")]
    statements = [
        tirx.AssertStmt(tensors.rows <= MAX_EXTENT, ir.StringImm("ValueError"), too_many_rows),
        tirx.Bind(tensors.m, tensors.rows.astype("int32")),
        *tensors.declarations,
        tirx.IfThenElse(has_output, body, None),
    ]
    attrs: dict[str, Any] = {"tirx.is_scheduled": True}
    # It holds for all of a function's kernels, and one that does not wait would read too early.
    if all(variant.dependent_launch for variant in variants):
        attrs["tirx.kernel_launch_params"] = ["tirx.use_programtic_dependent_launch"]  # TVM's spelling
    return tirx.PrimFunc(signature, tirx.SeqStmt(statements)).with_attr(attrs)
