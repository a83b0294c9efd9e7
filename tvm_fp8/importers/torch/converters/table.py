"""The table of converters, and what a converter works with.

A converter takes a `Context`, then its operator's arguments in the order of the schema. An argument for
which it has no parameter is refused. It refuses anything else by raising NotImplementedError.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import tvm_ffi
from torch import fx
from tvm import ir, relax, tirx
from tvm.relax import op as R

from ....relax.graph import dtype_of
from ...checks import Checks, size_as_tensor
from ..symbols import SYMBOLIC, Symbols, term_of
from .folding import folded

Tensor: TypeAlias = ir.Expr
Converter = Callable[..., Any]

CONVERTERS: dict[str, Converter] = {}  # by names such as "aten.add.Tensor"


def converts(*names: str) -> Callable[[Converter], Converter]:
    """A name with no overload means the default one."""

    def register(converter: Converter) -> Converter:
        for name in names:
            name = name if name.startswith(("prims.", "tvm_fp8_import.")) else f"aten.{name}"
            CONVERTERS[name if name.count(".") == 2 else f"{name}.default"] = converter
        return converter

    return register


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(x: Tensor | str) -> bool:
    return "float" in (x if isinstance(x, str) else dtype_of(x))


def working(dtype: str) -> str:
    """The dtype that torch computes in, for operands of this one."""
    return {"float16": "float32", "bfloat16": "float32", "bool": "int32"}.get(dtype, dtype)


def sizes(x: Tensor) -> list[Any]:
    """With an int for each size that is known."""
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in x.ty.shape.values]


def is_known(size: Any, value: int) -> bool:
    return isinstance(size, int) and size == value


def is_empty(shape: Sequence[Any]) -> bool:
    return any(is_known(size, 0) for size in shape)


def are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return bool(tvm_ffi.structural_equal(relax.ShapeExpr(list(a)).values, relax.ShapeExpr(list(b)).values))


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ty.ndim, 1)


class Context:
    """One node of the exported graph, and short ways to write Relax for it."""

    def __init__(self, node: fx.Node, where: str, symbols: Symbols, checks: Checks) -> None:
        self.node, self.where, self.symbols, self.checks = node, where, symbols, checks
        self.size = symbols.size
        result = node.meta.get("val")
        self.result = result[0] if isinstance(result, list | tuple) and result else result

    @property
    def dtype(self) -> str:
        """The dtype of the first result, as torch worked it out."""
        return name_of(self.result.dtype)

    @property
    def shape(self) -> list[Any]:
        return [self.size(size) for size in self.result.shape]

    def emit(self, call: ir.Expr) -> Tensor:
        value = folded(self.symbols.builder.normalize(call))
        return self.symbols.builder.emit(value) if isinstance(value, ir.Call) else value

    def fake(self, index: int) -> Any:
        """torch's own stand-in for an argument."""
        argument = self.node.args[index]
        return argument.meta["val"] if isinstance(argument, fx.Node) else argument

    def cast(self, x: Any, dtype: str) -> Tensor:
        """Casts a tensor, a size, or any number."""
        if isinstance(x, SYMBOLIC):
            x = self.symbols.tensor(term_of(x))
        if isinstance(x, int | float):
            exact = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64)
            return relax.const(np.array(exact.to(getattr(torch, dtype)).item(), dtype), dtype)
        if not isinstance(x, ir.Expr):
            raise NotImplementedError(f"an operand is {x!r}")
        if not dtype_of(x):
            x = self.emit(size_as_tensor(x))
        if dtype_of(x) == dtype:
            return x
        if dtype == "bool" and is_float(x):
            x = self.widened(x)
            return self.op(R.logical_or, self.op(R.not_equal, x, 0), self.op(R.isnan, x))
        return self.emit(R.astype(x, dtype))

    def widened(self, x: Tensor) -> Tensor:
        return self.cast(x, working(dtype_of(x)))

    def operands(self, *values: Any, dtype: str | None = None) -> list[Tensor]:
        """Promotes values to `dtype`, by default the result's, and then widens them for computing."""
        dtype = dtype or self.dtype
        promoted = (self.cast(each, dtype) if isinstance(each, ir.Expr) else each for each in values)
        return [self.cast(each, working(dtype)) for each in promoted]

    def op(self, function: Callable[..., Tensor], *operands: Any) -> Tensor:
        """An elementwise operator. Numbers take the dtype of the first tensor."""
        dtype = next(dtype_of(each) for each in operands if isinstance(each, ir.Expr) and dtype_of(each))
        return self.emit(function(*(self.cast(each, dtype) for each in operands)))

    def select(self, condition: Tensor, a: Any, b: Any) -> Tensor:
        return self.op(lambda a, b: R.where(condition, a, b), a, b)

    def is_nan(self, x: Tensor) -> Tensor:
        return self.op(R.isnan, x) if is_float(x) else relax.const(False, "bool")

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        if is_empty(shape):
            return self.full(shape, 0, dtype_of(x))
        return x if are_same(sizes(x), shape) else self.emit(R.reshape(x, relax.ShapeExpr(list(shape))))

    def broadcast(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x if are_same(sizes(x), shape) else self.emit(R.broadcast_to(x, relax.ShapeExpr(list(shape))))

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x if list(axes) == sorted(axes) else self.emit(R.permute_dims(x, list(axes)))

    def full(self, shape: Sequence[Any], value: Any, dtype: str) -> Tensor:
        if is_empty(shape):
            return self.emit(R.zeros(relax.ShapeExpr(list(shape)), dtype))
        return self.broadcast(self.cast(value, dtype), shape)

    def iota(self, size: Any, trailing: int = 0) -> Tensor:
        """0 to size - 1, with `trailing` more axes of size 1."""
        if isinstance(size, int):
            return relax.const(np.arange(size).reshape(size, *[1] * trailing), "int64")
        return self.reshape(self.emit(R.arange(0, size, 1, "int64")), [size, *[1] * trailing])

    def narrow(self, x: Tensor, axis: int, start: Any, length: Any, step: int = 1) -> Tensor:
        shape = [*sizes(x)[:axis], length, *sizes(x)[axis + 1 :]]
        if is_empty(shape):
            return self.full(shape, 0, dtype_of(x))
        if step == 1 and are_same(shape, sizes(x)):
            return x
        end = start + (length - 1) * step + 1
        return self.reshape(self.emit(R.strided_slice(x, [axis], [start], [end], [step], True)), shape)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts = [each for each in parts if not is_empty(sizes(each))]
        return parts[0] if len(parts) == 1 else self.emit(R.concat(parts, axis))

    def with_a_zero(self, x: Tensor, axis: int) -> Tensor:
        """Appends a zero along `axis`, so that the tensor is never empty there."""
        shape = [*sizes(x)[:axis], 1, *sizes(x)[axis + 1 :]]
        return self.concat([x, self.full(shape, 0, dtype_of(x))], axis)

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """The indices must be in range. TVM warns of any mode that trusts them to be."""
        return self.emit(R.take(x, indices, axis, mode="clip"))

    def clamp_index(self, indices: Tensor, size: Any) -> Tensor:
        return self.op(R.minimum, self.op(R.maximum, indices, 0), size - 1)
