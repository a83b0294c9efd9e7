"""What all schedules share: their operands, and the entry function that picks one by M."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

from ..formula import OPERATIONS, Source
from ..intrinsics import floats
from ..lowering.casts import decode
from ..lowering.datatypes import format_of
from ..lowering.lanes import convert, reinterpret, splat
from ..ops import MAX_EXTENT, Linear, Operator, scale_value
from ..scaling import Scaling

# Tile rows that are walked together, so that neighbouring blocks find their operands in L2.
_GROUP_M = 16

GPU_OPERATIONS = {**OPERATIONS, "sigmoid": floats.sigmoid}


class Tensors:
    """A kernel's tensors by name, flat, and its run-time M."""

    def __init__(self, rows: ir.Expr, params: Mapping[str, ir.Var], as_codes: Container[str]) -> None:
        self.m, self.rows = tirx.Var("m", "int32"), rows
        # Of a row, a column and their sum.
        self.epilogue: Callable[[Any, Any, ir.Expr], ir.Expr] | None = None
        self.buffers: dict[str, ir.Var] = {}
        self.declarations: list[tirx.Stmt] = []
        for name, param in params.items():
            fmt, size = format_of(param.ty.dtype), math.prod(param.shape, start=tirx.const(1, "int64"))
            self.buffers[name] = parameter(
                (size,), fmt.storage if fmt and name in as_codes else param.dtype, name
            )
            self.declarations.append(tirx.DeclBuffer(self.buffers[name], data=param.data))

    def __getitem__(self, name: str) -> ir.Var:
        """The flat buffer. Index it with `offset`."""
        return self.buffers[name]


class Operands(Tensors):
    """An operator's tensors, with quantized ones as codes."""

    def __init__(self, op: Operator, params: Mapping[str, ir.Var]) -> None:
        result = params["out" if isinstance(op, Linear) else "data"]
        super().__init__(math.prod(result.shape[:-1], start=tirx.const(1, "int64")), params, op.encodings)
        self._k, self._encodings = op.k, op.encodings

    def scale(self, name: str, row: Any, column: Any) -> ir.Expr:
        encoding = self._encodings[name]
        down, across = encoding.block_of(row, column)
        return scale_value(
            self[f"{name}_scale"][offset(down, encoding.grid(1, self._k)[1], across)], encoding
        )

    def load(self, name: str, row: Any, column: Any, lanes: int = 1) -> ir.Expr:
        """Elements of x or w as float32, with any scale that `scaled` does not apply to the sum.

        A vector must start at a multiple of its lanes.
        """
        stored = self[name][spaced(offset(row, self._k, column), lanes)]
        encoding = self._encodings.get(name)
        if encoding is None:
            return convert("float32", stored)
        value = decode(stored, encoding.format)
        return value if encoding.scales_the_sum else value * self._scales(name, row, column, value)

    def _scales(self, name: str, row: Any, column: Any, like: ir.Expr) -> ir.Expr:
        encoding, lanes = self._encodings[name], like.ty.dtype.lanes
        width = encoding.block[1]
        if width is None or width % lanes == 0:
            return splat(self.scale(name, row, column), like)
        start = offset(encoding.block_of(row, column)[0], encoding.grid(1, self._k)[1])
        blocks = spaced(offset(0, 0, column), lanes) // width
        return scale_value(self[f"{name}_scale"][splat(start, like) + blocks], encoding)


def spaced(start: ir.Expr, lanes: int, step: Any = 1) -> ir.Expr:
    """The index of a vector."""
    return tirx.Ramp(start, offset(0, 0, step), lanes) if lanes > 1 else start


def offset(row: Any, width: Any, column: Any = 0) -> ir.Expr:
    """A flat index in 64 bits, since a matrix may pass 2^31 elements."""
    row, width, column = (
        tirx.const(part, "int64") if isinstance(part, int) else part.astype("int64")
        for part in (row, width, column)
    )
    return row * width + column


def source_index(source: Source, row: Any, column: Any) -> ir.Expr:
    return offset(0 if source.is_shared else row, source.width, column if source.width > 1 else 0)


def scale_index(scaling: Scaling | None, row: Any) -> Any:
    return row if scaling == "row" else 0


def scaled(op: Linear, operands: Operands, total: ir.Expr, row: Any, column: Any) -> ir.Expr:
    """An element of a linear layer's output, from its sum of products."""
    if operands.epilogue:
        return operands.epilogue(row, column, total)
    for name, index in (("x", row), ("w", column)):
        encoding = op.encodings.get(name)
        if encoding and encoding.scales_the_sum:
            total = total * operands[f"{name}_scale"][scale_index(encoding.scaling, index)]
    if op.bias_dtype:
        total = total + operands["bias"][column].astype("float32")
    if op.epilogue:
        total = op.epilogue.evaluate(
            total, lambda source: operands[source.name][source_index(source, row, column)].astype("float32")
        )
    if op.out_dtype == "bfloat16":  # TVM's rounding carries a NaN's payload over into its sign
        total = tirx.Select(
            tirx.isnan(total), reinterpret("float32", tirx.const(0x7FC00000, "uint32")), total
        )
    return total.astype(op.out_dtype)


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


def parameter(shape: Sequence[Any], dtype: str, name: str) -> ir.Var:
    return tirx.decl_buffer(shape, dtype, name, data_alignment=1, layout=None)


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
