"""What all schedules share: their operands, and the entry function that picks one by M."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..lowering.casts import decode
from ..lowering.lanes import convert, reinterpret, splat
from ..ops import MAX_EXTENT, Linear, Operator, scale_value
from ..scaling import Scaling


class Operands:
    """An operator's tensors by name, as matrices, with quantized ones as codes, and its run-time M."""

    def __init__(self, op: Operator, params: Mapping[str, ir.Var]) -> None:
        self.m = tirx.Var("m", "int32")
        self.rows = math.prod(params["x"].shape[:-1], start=tirx.const(1, "int64"))
        self.buffers: dict[str, ir.Var] = {}
        self.declarations: list[tirx.Stmt] = []
        self._k, self._encodings = op.k, op.encodings
        for name, (shape, dtype) in op.operands(self.rows).items():
            stored = self._encodings[name].format.storage if name in self._encodings else dtype
            size = math.prod(shape, start=tirx.const(1, "int64"))
            self.buffers[name] = parameter((size,), stored, name)
            self.declarations.append(tirx.DeclBuffer(self.buffers[name], data=params[name].data))

    def __getitem__(self, name: str) -> ir.Var:
        """The flat buffer. Index it with `offset`."""
        return self.buffers[name]

    def load(self, name: str, row: Any, column: Any, lanes: int = 1) -> ir.Expr:
        """Elements of x or w as float32, with any scale that `scaled` does not apply to the sum.

        A vector must start at a multiple of its lanes.
        """
        stored = self[name][_consecutive(offset(row, self._k, column), lanes)]
        encoding = self._encodings.get(name)
        if encoding is None:
            return convert("float32", stored)
        value = decode(stored, encoding.format)
        return value if encoding.scales_the_sum else value * self._scales(name, row, column, value)

    def _scales(self, name: str, row: Any, column: Any, like: ir.Expr) -> ir.Expr:
        encoding, lanes = self._encodings[name], like.ty.dtype.lanes
        down, across = encoding.block_of(row, column)
        start, width = offset(down, encoding.grid(1, self._k)[1]), encoding.block[1]
        if width is None or width % lanes == 0:
            return splat(scale_value(self[f"{name}_scale"][start + across], encoding), like)
        blocks = _consecutive(offset(0, 0, column), lanes) // width
        return scale_value(self[f"{name}_scale"][splat(start, like) + blocks], encoding)


def _consecutive(start: ir.Expr, lanes: int) -> ir.Expr:
    return tirx.Ramp(start, tirx.const(1, "int64"), lanes) if lanes > 1 else start


def offset(row: Any, width: Any, column: Any = 0) -> ir.Expr:
    """A flat index in 64 bits, since a matrix may pass 2^31 elements."""
    row, width, column = (
        tirx.const(part, "int64") if isinstance(part, int) else part.astype("int64")
        for part in (row, width, column)
    )
    return row * width + column


def scale_index(scaling: Scaling | None, row: Any) -> Any:
    return row if scaling == "row" else 0


def scaled(op: Linear, operands: Operands, total: ir.Expr, row: Any, column: Any) -> ir.Expr:
    """An element of a linear layer's output, from its sum of products."""
    for name, index in (("x", row), ("w", column)):
        encoding = op.encodings.get(name)
        if encoding and encoding.scales_the_sum:
            total = total * operands[f"{name}_scale"][scale_index(encoding.scaling, index)]
    if op.bias_dtype:
        total = total + operands["bias"][column].astype("float32")
    if op.out_dtype == "bfloat16":  # TVM's rounding carries a NaN's payload over into its sign
        total = tirx.Select(
            tirx.isnan(total), reinterpret("float32", tirx.const(0x7FC00000, "uint32")), total
        )
    return total.astype(op.out_dtype)


def ceil_div(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


@dataclass(frozen=True)
class Variant:
    """One schedule of an operator. The first variant whose conditions hold is the one that runs."""

    schedule: str
    instruction: str
    # Gives a function with no parameters that closes over the operands.
    build: Callable[[Operands], tirx.PrimFunc]
    max_m: int = MAX_EXTENT
    cost: Callable[[Any], Any] | None = None  # of M; it runs only if no later variant costs less
    declined: str = ""
    dependent_launch: bool = False

    def conditions(self, m: Any, later: Sequence["Variant"]) -> list[Any]:
        """For an integer M these are booleans, and for a symbolic one expressions."""
        cheapest = [self.cost(m) <= other.cost(m) for other in later if self.cost and other.cost]
        return [m <= self.max_m, *cheapest]


def parameter(shape: Sequence[Any], dtype: str, name: str) -> ir.Var:
    return tirx.decl_buffer(shape, dtype, name, data_alignment=1, layout=None)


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
    body = variants[-1].build(operands).body
    for index in reversed(range(len(variants) - 1)):
        runs = tirx.all(*variants[index].conditions(operands.rows, variants[index + 1 :]))
        body = tirx.IfThenElse(runs, variants[index].build(operands).body, body)
    # TVMScript's parser leaves its callers' frames, with their tensors, in a reference cycle.
    gc.collect()
    if (
        isinstance(op, Linear) or op.encoding.scaling != "tensor"
    ):  # a tensor's one scale is written even with no rows
        has_output = (operands.m > 0) if not isinstance(op, Linear) or op.n else tirx.const(False)
        body = tirx.IfThenElse(has_output, body, None)
    too_many_rows = [ir.StringImm(f"a kernel takes at most {MAX_EXTENT} rows")]
    statements = [
        tirx.AssertStmt(operands.rows <= MAX_EXTENT, ir.StringImm("ValueError"), too_many_rows),
        tirx.Bind(operands.m, operands.rows.astype("int32")),
        *operands.declarations,
        body,
    ]
    attrs: dict[str, Any] = {"global_symbol": symbol, "tirx.is_scheduled": True}
    if any(variant.dependent_launch for variant in variants):
        attrs["tirx.kernel_launch_params"] = ["tirx.use_programtic_dependent_launch"]  # TVM's spelling
    return tirx.PrimFunc(signature, tirx.SeqStmt(statements)).with_attr(attrs)
