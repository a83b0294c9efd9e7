"""The operators that `importers/torch/experts.py` traces."""

from tvm import relax

from ....relax import operators
from ....relax.graph import dtype_of, op_name
from .table import Context, Tensor, converts


@converts("tvm_fp8_import.route")
def route(c: Context, picks: Tensor, experts: int) -> list[Tensor]:
    results = c.emit(operators.call(operators.ROUTE, [picks], experts=str(experts)))
    return [c.symbols.builder.emit(relax.TupleGetItem(results, nth)) for nth in range(3)]


@converts("tvm_fp8_import.take_rows")
def take_rows(c: Context, x: Tensor, tokens: Tensor) -> Tensor:
    return c.emit(operators.call(operators.TAKE_ROWS, [x, tokens]))


@converts("tvm_fp8_import.grouped_linear")
def grouped_linear(c: Context, x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """The kernels read a 16-bit stack as it is stored."""
    made = c.symbols.builder.lookup_binding(stack)
    stack = made.args[0] if op_name(made) == "astype" and dtype_of(stack) == "float32" else stack
    return c.emit(operators.call(operators.GROUPED_LINEAR, [x, stack, ends], x="", w="", out_dtype=c.dtype))


@converts("tvm_fp8_import.combine_rows")
def combine_rows(c: Context, x: Tensor, shares: Tensor, places: Tensor) -> Tensor:
    return c.emit(operators.call(operators.COMBINE_ROWS, [x, shares, places]))
