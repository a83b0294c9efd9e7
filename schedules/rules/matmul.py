"""Gives a matmul on small floats the best of our kernels for the target, also as a dlight rule."""

import dataclasses
import zlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tvm import ir, s_tir, sym, tirx
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from ...compat.custom_dtype_json import save_json
from ...lowering.datatypes import format_of
from ...lowering.paths import Path
from ...lowering.targets import compute_capability, is_cuda, resolve_target
from ...numerics.formats import NATIVE
from ...ops.linear import FLOAT_DTYPES, Linear
from ...support.search import find
from ..core import records
from ..core.operator import Argument, Tunable
from ..core.selection import Choice, choices_among, sm_count, without_wgmma
from ..core.tensors import offset
from ..core.variant import Variant, ceil_div, dispatch
from ..core.vectors import Vectors, vectors_of
from ..gemm.cpu import panels as cpu_linear
from ..gemm.cpu import strips as cpu_strips
from ..gemm.hopper import heuristics as hopper
from ..gemm.mma import heuristics as mma
from ..gemm.problem import Side
from .matmul_layout import Layout
from .matmul_pattern import NotAMatmul, match, substitute

# On the root block of a function whose config a MetaSchedule trace has chosen.
CHOSEN = "tvm_fp8.config_number"


def config_number(variant: Variant) -> int:
    """A trace can sample only numbers. Unlike a place in a list, this one outlasts a release."""
    return zlib.crc32(variant.config.encode()) >> 1


def _described(side: Side) -> str:
    scales = f" scaled every {side.scale_span}" if side.scale_span else ""
    return f"{side.format.name if side.format else 'float32'}{' transposed' * side.transposed}{scales}"


def _without_early_start(variants: list[Variant]) -> list[Variant]:
    """The epilogue's plain loads could be moved ahead of the wait for the kernel before."""
    return [dataclasses.replace(each, dependent_launch=False) for each in variants]


class TunableMatmul(Tunable):
    """Raises NotAMatmul for any other function."""

    def __init__(self, func: tirx.PrimFunc, cast: Path | None) -> None:
        self._func, self._cast = func, cast
        self.layout = Layout(match(func))

    def __reduce__(self) -> tuple:
        return _restored, (save_json(self._func), self._cast)

    @property
    def static_m(self) -> int | None:
        return self.layout.m if isinstance(self.layout.m, int) else None

    @property
    def name(self) -> str:
        problem, batches = self.layout.problem(self._cast), self.layout.batches
        details = [
            f"{_described(problem.a)} x {_described(problem.b)}",
            f"to {self.layout.matmul.out.dtype}",
            "batches" if not isinstance(batches, int) else f"{batches} batches" * (batches > 1),
            self._cast and f"{self._cast} path",
        ]
        return ", ".join([f"matmul N={problem.n} K={problem.k}", *filter(None, details)])

    def _for_cpu(self, target: Target) -> tuple[ModuleType, Linear, Vectors]:
        op, vectors = self.layout.as_linear("CPU's", takes_transposed=True), vectors_of(target)
        if isinstance(op, str):
            raise NotAMatmul(op)
        runs_along_n = self.layout.side(self.layout.matmul.b).transposed and op.n >= vectors.lanes
        return cpu_strips if runs_along_n else cpu_linear, op, vectors

    def _for_wgmma(self, target: Target) -> Linear | str:
        op = without_wgmma(target, self._cast) or self.layout.as_linear("wgmma", takes_transposed=False)
        if isinstance(op, str):
            return op
        a, b = self.layout.matmul.a, self.layout.matmul.b
        if b.format not in NATIVE or not (a.format in NATIVE or op.x in FLOAT_DTYPES):
            return f"the wgmma kernels do not multiply {op.x} by {op.w}"
        return hopper.decline(op) or op

    def default(self, target: Target) -> list[Variant]:
        if not is_cuda(target):
            family, *layer = self._for_cpu(target)
            return family.variants(*layer)
        if isinstance(op := self._for_wgmma(target), Linear):
            return _without_early_start(hopper.variants(op, sm_count()))
        layout = self.layout
        batches = layout.batches if isinstance(layout.batches, int) else 1
        problem = layout.problem(self._cast)
        chosen = mma.variants(problem, compute_capability(target), sm_count(), layout.product, batches)
        return [each.after_declining(op) for each in chosen]

    def candidates(self, target: Target) -> list[Variant]:
        if not is_cuda(target):
            family, *layer = self._for_cpu(target)
            return family.candidates(*layer)
        op, problem = self._for_wgmma(target), self.layout.problem(self._cast)
        wgmma = _without_early_start(hopper.candidates(op, sm_count())) if isinstance(op, Linear) else []
        return wgmma + mma.candidates(problem, compute_capability(target), self.layout.product)

    def function(self, variants: Sequence[Variant]) -> tirx.PrimFunc:
        layout = self.layout
        has_output = tirx.all(layout.tensors.m > 0, offset(layout.batches, layout.n) > 0)
        scheduled = dispatch(variants, layout.tensors, list(self._func.params), has_output)
        return scheduled.with_attr({key: value for key, value in self._func.attrs.items() if key != "s_tir"})

    def arguments(self) -> list[Argument]:
        matmul, arguments = self.layout.matmul, []
        names = {matmul.a.load.source: "x", matmul.b.load.source: "w", matmul.out: "out"}
        for param in self._func.params:
            if not isinstance(param.ty, tirx.BufferType):
                raise ValueError(
                    f"{self.name} cannot be tuned, because its parameter {param.name} is no tensor"
                )
            fmt = format_of(param.ty.dtype)
            dtype = fmt.storage if fmt else str(param.dtype)
            arguments.append(Argument(names.get(param, "other"), dtype, fmt, param.same_as(matmul.out)))
        return arguments

    def shapes(self, m: int) -> list[tuple[Any, ...]]:
        """One symbolic size makes up M, and any others are 1."""
        shapes = [list(param.shape) for param in self._func.params]
        sizes = dict.fromkeys(find([size for shape in shapes for size in shape], ir.Var), 1)

        def value(size: ir.Expr) -> int:
            return sym.Analyzer().simplify(substitute(size, sizes)).value

        for var in find(self.layout.tensors.rows, ir.Var)[-1:]:
            sizes[var] = ceil_div(m, max(1, value(self.layout.tensors.rows)))
        return [tuple(map(value, shape)) for shape in shapes]


def _restored(text: str, cast: Path | None) -> TunableMatmul:
    return TunableMatmul(ir.load_json(text), cast)


def schedule_matmul(
    func: tirx.PrimFunc, target: Target, cast: Path | None, name: str
) -> tuple[tirx.PrimFunc, list[Choice]]:
    """Raises NotAMatmul for any other function."""
    matmul = TunableMatmul(func, cast)
    number = func.body.block.annotations.get(CHOSEN)
    if number is None:
        variants = records.variants(matmul, target, matmul.static_m)
    elif not (variants := [each for each in matmul.candidates(target) if config_number(each) == int(number)]):
        raise ValueError(
            f"{name} was tuned to a config that this target or cast does not have: tune it again"
        )
    return matmul.function(variants), choices_among(name, variants, matmul.static_m)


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
