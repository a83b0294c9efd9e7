"""Converters for the torch operators that TVM's importer gets wrong."""

from collections.abc import Callable
from typing import Any

from torch import SymInt, fx
from tvm import ir, relax, tirx


def _argument(node: fx.Node, importer: Any, index: int, default: Any) -> Any:
    value = node.args[index] if index < len(node.args) else None
    return importer.env[value] if isinstance(value, fx.Node) else default if value is None else value


def _size(size: int | SymInt, importer: Any) -> ir.Expr:
    """A size that torch worked out, in the importer's own variables."""
    if not isinstance(size, SymInt):
        return tirx.const(size, "int64")
    inputs = (value for node, value in importer.env.items() if node.op == "placeholder")
    symbols = {str(s.name): s for value in inputs for s in value.ty.shape.values if isinstance(s, ir.Var)}

    def convert(expr: Any) -> ir.Expr:
        if expr.is_Integer or expr.is_Symbol:
            return tirx.const(int(expr), "int64") if expr.is_Integer else symbols[str(expr)]
        operators = {
            "Add": tirx.Add,
            "Mul": tirx.Mul,
            "FloorDiv": tirx.FloorDiv,
            "Min": tirx.Min,
            "Max": tirx.Max,
        }
        if type(expr).__name__ not in operators:
            raise NotImplementedError(f"a slice has the size {expr}")
        result, *others = map(convert, expr.args)
        for other in others:
            result = operators[type(expr).__name__](result, other)
        return result

    return convert(size.node.expr)


def _slice(node: fx.Node, importer: Any) -> ir.Expr:
    """Takes the result's size from torch: TVM's own is a minimum that it cannot simplify later."""
    x = importer.env[node.args[0]]
    axis = _argument(node, importer, 1, 0) % x.ty.ndim
    start, step = _argument(node, importer, 2, 0), _argument(node, importer, 4, 1)
    whole, length = x.ty.shape.values[axis], _size(node.meta["val"].shape[axis], importer)
    if not isinstance(start, int):
        start = tirx.Select(start < 0, tirx.max(whole + start, 0), start)
    elif start < 0:
        start = tirx.max(whole + start, 0)
    sliced = relax.op.strided_slice(x, [axis], [start], [start + length * step], [step], assume_inbound=True)
    return importer.block_builder.emit(sliced)


def _cumsum(node: fx.Node, importer: Any) -> ir.Expr:
    """torch adds booleans and small integers as int64."""
    dtype = str(node.meta["val"].dtype).removeprefix("torch.")
    x = relax.op.astype(importer.env[node.args[0]], dtype)
    return importer.block_builder.emit(relax.op.cumsum(x, node.args[1]))


def _embedding(node: fx.Node, importer: Any) -> ir.Expr:
    """An index past the table gives NaN, where TVM's own converter reads out of bounds."""
    table, indices = (importer.env[arg] for arg in node.args[:2])
    return importer.block_builder.emit(relax.op.take(table, indices, axis=0, mode="nan"))


def _power(node: fx.Node, importer: Any) -> ir.Expr:
    """Squares and cubes are products, as in torch: they are faster, and TVM warns about cubes."""
    dtype, exponent = str(node.meta["val"].dtype).removeprefix("torch."), _argument(node, importer, 1, None)
    x = importer.env[node.args[0]]
    x = x if str(x.ty.dtype) == dtype else relax.op.astype(x, dtype)
    if exponent not in (2, 3):
        return importer.block_builder.emit(relax.op.power(x, relax.const(exponent, dtype)))
    square = relax.op.multiply(x, x)
    return importer.block_builder.emit(square if exponent == 2 else relax.op.multiply(square, x))


CONVERTERS: dict[str, Callable[[fx.Node, Any], ir.Expr]] = {
    "slice.Tensor": _slice,
    "cumsum.default": _cumsum,
    "embedding.default": _embedding,
    "pow.Tensor_Scalar": _power,
}
