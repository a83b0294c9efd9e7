"""A dlight rule that gives a matmul on small floats the best of our kernels for the target."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ..formats import NATIVE
from ..intrinsics.mma import CHUNK_BYTES
from ..lowering.search import find
from ..lowering.targets import compute_capability, is_cuda, resolve_target
from ..ops import FLOAT_DTYPES, MAX_EXTENT, Linear
from ..paths import Path
from . import hopper, mma
from .kernel import Tensors, Variant, dispatch, offset
from .matmul_pattern import Factor, Matmul, NotAMatmul, has, match, span_of, substitute
from .product import Matrix, Problem, Product, Side
from .selection import Choice, choices_among, sm_count, without_wgmma


def _size(extents: Sequence[ir.Expr]) -> Any:
    """An int where it is known, and otherwise an int64 expression."""
    sizes = [size.value if isinstance(size, tirx.IntImm) else size.astype("int64") for size in extents]
    return functools.reduce(operator.mul, sizes or [1])


def _int32(size: Any) -> Any:
    return size if isinstance(size, int) else size.astype("int32")


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


class _Layout:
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
        self.tensors = Tensors(offset(0, 0, self.m), params, as_codes=("x", "w"))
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

    def _strides(self, factor: Factor) -> tuple[Any, Any]:
        """From one row to the next, and from one k to the next."""
        own = self.rows[-1:] if factor is self.matmul.a else [self.column]
        return self._stride(factor, own[0]) if own else 0, self._stride(factor, self.matmul.k)

    def side(self, factor: Factor) -> Side:
        across, along = self._strides(factor)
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

        return Matrix(buffer, rows, start, self._strides(factor), scale)

    def finish(self, batch: Any, row: Any, column: Any, total: ir.Expr) -> ir.Expr:
        values = self._unravel(self.batch, batch) | self._unravel(self.rows, row)
        return self._evaluate(self.matmul.result, values | {self.column: column, self.matmul.total: total})

    def product(self, tensors: Tensors) -> Product:
        m = max(1, self.m) if isinstance(self.m, int) else tensors.m  # with no rows, nothing runs
        a = self._matrix(self.matmul.a, tensors["x"], self.rows, m)
        b = self._matrix(self.matmul.b, tensors["w"], [self.column], self.n)
        return Product(a, b, _int32(self.batches), tensors["out"], self.finish)

    def as_linear(self, problem: Problem) -> Linear | str:
        """What the wgmma kernels would compute, or why they cannot."""
        a, b, out_dtype = problem.a, problem.b, str(self.matmul.out.dtype)
        if not _is_one(self.batches):
            return "the wgmma kernels take no batch"
        if a.transposed or b.transposed:
            return "wgmma needs K to be the last axis of both operands"
        if a.scale_span or b.scale_span:
            return "in a TVM program, the wgmma kernels take one scale for each row or tensor"
        x, w = (side.format.name if side.format else "float32" for side in (a, b))
        if b.format not in NATIVE or not (a.format in NATIVE or x in FLOAT_DTYPES):
            return f"the wgmma kernels do not multiply {x} by {w}"
        op = Linear(self.n, self.k, x, w, None, out_dtype)
        return hopper.decline(op) or op


def _variants(layout: _Layout, target: Target, cast: Path | None) -> list[Variant]:
    problem = Problem(
        layout.side(layout.matmul.a), layout.side(layout.matmul.b), layout.n, layout.k, cast=cast
    )
    op = without_wgmma(target, cast) or layout.as_linear(problem)
    if isinstance(op, Linear):
        # The epilogue's plain loads could be moved ahead of the wait for the kernel before.
        return [dataclasses.replace(each, dependent_launch=False) for each in hopper.variants(op, sm_count())]
    batches = layout.batches if isinstance(layout.batches, int) else 1
    chosen = mma.variants(problem, compute_capability(target), sm_count(), layout.product, batches)
    return [each.after_declining(op) for each in chosen]


def schedule_matmul(
    func: tirx.PrimFunc, target: Target, cast: Path | None, name: str
) -> tuple[tirx.PrimFunc, list[Choice]]:
    """Raises NotAMatmul for any other function."""
    layout = _Layout(match(func))
    variants = _variants(layout, target, cast)
    choices = choices_among(name, variants, layout.m if isinstance(layout.m, int) else None)
    tensors = layout.tensors
    has_output = tirx.all(tensors.m > 0, offset(layout.batches, layout.n) > 0)
    scheduled = dispatch(variants, tensors, list(func.params), has_output)
    attrs = {key: value for key, value in func.attrs.items() if key != "s_tir"}
    return scheduled.with_attr(attrs), choices


class MatmulRule(ScheduleRule):
    """For `dlight.ApplyDefaultSchedule`. Build its result with `tvm_fp8.compile` or our pipeline."""

    def __init__(self, cast: Path | None = None) -> None:
        self._cast = cast

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        if not is_cuda(target) or not func.attrs.get("s_tir"):
            return None
        try:
            return s_tir.Schedule(schedule_matmul(func, resolve_target(target), self._cast, "main")[0])
        except NotAMatmul:
            return None
