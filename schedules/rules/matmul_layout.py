"""Lays a recognised matmul out as our kernels see one: a batch, M, N and K."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...intrinsics.mma import CHUNK_BYTES
from ...lowering.casts import decode
from ...lowering.datatypes import format_of
from ...lowering.lanes import convert
from ...lowering.paths import Path
from ...ops.linear import MAX_EXTENT, Linear
from ...support.search import find
from ..core.tensors import Tensors, offset, spaced
from ..gemm.problem import Matrix, Problem, Product, Side
from .matmul_pattern import Factor, Matmul, NotAMatmul, has, span_of, substitute


def _size(extents: Sequence[ir.Expr]) -> Any:
    """An int where it is known, and otherwise an int64 expression."""
    sizes = [size.value if isinstance(size, tirx.IntImm) else size.astype("int64") for size in extents]
    return functools.reduce(operator.mul, sizes or [1])


def _int32(size: Any) -> Any:
    return size if isinstance(size, int) else size.astype("int32")


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


class _Factors(Tensors):
    def __init__(self, layout: "Layout", params: Mapping[str, ir.Var]) -> None:
        super().__init__(offset(0, 0, layout.m), params, as_codes=("x", "w"))
        self._layout = layout

    def load(self, name: str, row: Any, column: Any, lanes: int = 1, along_k: bool = True) -> ir.Expr:
        """Neighbours in x or w, as float32."""
        factor = self._layout.matmul.a if name == "x" else self._layout.matmul.b
        across, along = self._layout.strides(factor)
        stored = self[name][
            spaced(offset(row, across, offset(column, along)), lanes, along if along_k else across)
        ]
        fmt = format_of(factor.load.ty)
        return decode(stored, fmt) if fmt else convert("float32", stored)


class Layout:
    """Groups the output's axes into a batch, M and N."""

    def __init__(self, matmul: Matmul) -> None:
        self.matmul, (*leading, self.column) = matmul, matmul.axes
        a, b = matmul.a, matmul.b
        self.rows: list[ir.Var] = []
        self.batch = leading
        # Axes that are next to each other in a, and that b lacks, count as one.
        while self.batch and has(a.axes, self.batch[-1]) and not has(b.axes, self.batch[-1]):
            if self.rows and self._place(a, self.batch[-1]) + 1 != self._place(a, self.rows[0]):
                break
            self.rows.insert(0, self.batch.pop())
        self.batches, self.m, self.n, self.k = (
            _size([matmul.extents[axis] for axis in group])
            for group in (self.batch, self.rows, [self.column], [matmul.k])
        )
        if not (isinstance(self.n, int) and isinstance(self.k, int)):
            raise NotAMatmul("N or K is symbolic")
        if any(
            isinstance(size, int) and size > MAX_EXTENT for size in (self.batches, self.m, self.n, self.k)
        ):
            raise ValueError(f"a matmul's batch, M, N and K may each be up to {MAX_EXTENT}")
        loads = find([matmul.result, *a.scales, *b.scales], ir.TensorLoad)
        self._others = {
            buffer: f"other{nth}" for nth, buffer in enumerate(dict.fromkeys(load.source for load in loads))
        }
        params = {"x": a.load.source, "w": b.load.source, "out": matmul.out}
        params |= {name: buffer for buffer, name in self._others.items()}
        self.tensors = _Factors(self, params)
        self.tensors.epilogue = functools.partial(self.finish, 0)
        for buffer in params.values():
            is_dense = (
                not buffer.strides
                and isinstance(buffer.elem_offset, tirx.IntImm)
                and buffer.elem_offset.value == 0
            )
            if not is_dense or buffer.data_alignment % CHUNK_BYTES:
                raise NotAMatmul(f"{buffer.name} is declared as strided, offset or unaligned")

    @staticmethod
    def _place(factor: Factor, axis: ir.Var) -> int:
        return next(place for place, index in enumerate(factor.axes) if index.same_as(axis))

    def _stride(self, factor: Factor, axis: ir.Var) -> Any:
        shape = list(factor.load.source.shape)
        return sum(
            _size(shape[place + 1 :]) for place, index in enumerate(factor.axes) if index.same_as(axis)
        )

    def strides(self, factor: Factor) -> tuple[Any, Any]:
        """From one row to the next, and from one k to the next."""
        own = self.rows[-1:] if factor is self.matmul.a else [self.column]
        return self._stride(factor, own[0]) if own else 0, self._stride(factor, self.matmul.k)

    def side(self, factor: Factor) -> Side:
        across, along = self.strides(factor)
        side, rows = (
            Side(factor.format, 1, transposed=not _is_one(along)),
            self.m if factor is self.matmul.a else self.n,
        )
        # Every stride is a multiple of a line's length.
        line = self.k if _is_one(along) else rows if _is_one(across) and isinstance(rows, int) else 1
        span = math.gcd(*(span_of(scale, self.matmul.k) for scale in factor.scales)) or None
        return dataclasses.replace(
            side, alignment=math.gcd(CHUNK_BYTES, line * side.item_bytes), scale_span=span
        )

    def _unravel(self, axes: Sequence[ir.Var], index: Any) -> dict[ir.Var, ir.Expr]:
        values, rest = {}, offset(0, 0, index)
        for axis in reversed(axes[1:]):
            extent = self.matmul.extents[axis].astype("int64")
            values[axis], rest = tirx.truncmod(rest, extent), tirx.truncdiv(rest, extent)
        return values | dict.fromkeys(axes[:1], rest)

    def _evaluate(self, expr: ir.Expr, values: Mapping[ir.Var, Any]) -> ir.Expr:
        def flat(load: ir.TensorLoad) -> ir.Expr:
            at = offset(0, 0)
            for size, index in zip(load.source.shape, load.indices, strict=True):
                at = offset(at, size, index)
            return self.tensors[self._others[load.source]][at]

        return substitute(tvm_ffi.structural_map(expr, (ir.TensorLoad, flat)), values)

    def _matrix(self, factor: Factor, buffer: ir.Var, own: Sequence[ir.Var], rows: Any) -> Matrix:
        def start(batch: Any) -> Any:
            return sum(
                offset(at, self._stride(factor, axis))
                for axis, at in self._unravel(self.batch, batch).items()
            )

        def scale(batch: Any, row: Any, k: Any) -> ir.Expr:
            values = self._unravel(self.batch, batch) | self._unravel(own, row) | {self.matmul.k: k}
            return functools.reduce(operator.mul, (self._evaluate(each, values) for each in factor.scales))

        return Matrix(buffer, rows, start, self.strides(factor), scale)

    def finish(self, batch: Any, row: Any, column: Any, total: ir.Expr) -> ir.Expr:
        values = self._unravel(self.batch, batch) | self._unravel(self.rows, row)
        return self._evaluate(self.matmul.result, values | {self.column: column, self.matmul.total: total})

    def product(self, tensors: Tensors) -> Product:
        m = max(1, self.m) if isinstance(self.m, int) else tensors.m  # with no rows, nothing runs
        a = self._matrix(self.matmul.a, tensors["x"], self.rows, m)
        b = self._matrix(self.matmul.b, tensors["w"], [self.column], self.n)
        return Product(a, b, _int32(self.batches), tensors["out"], self.finish)

    def problem(self, cast: Path | None) -> Problem:
        return Problem(self.side(self.matmul.a), self.side(self.matmul.b), self.n, self.k, cast=cast)

    def as_linear(self, kernels: str, takes_transposed: bool) -> Linear | str:
        """What the kernels of a linear layer would compute, or why they cannot. `kernels` names them."""
        a, b = self.side(self.matmul.a), self.side(self.matmul.b)
        if not _is_one(self.batches):
            return f"the {kernels} kernels take no batch"
        if not takes_transposed and (a.transposed or b.transposed):
            return f"{kernels} needs K to be the last axis of both operands"
        if a.scale_span or b.scale_span:
            return f"in a TVM program, the {kernels} kernels take one scale for each row or tensor"
        x, w = (side.format.name if side.format else "float32" for side in (a, b))
        return Linear(self.n, self.k, x, w, None, str(self.matmul.out.dtype))
