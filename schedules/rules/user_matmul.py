"""A matmul that a user wrote, as an operator."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import ir, sym, tirx
from tvm.target import Target

from ...compat.custom_dtype_json import save_json
from ...lowering.datatypes import format_of
from ...lowering.paths import Path
from ...numerics.formats import Format
from ...support.search import find
from ..core.matrix import Matrix
from ..core.operator import Operand, Operator, make_key
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, dispatch
from ..gemm import selection
from ..gemm.problem import Gemm
from .matmul_layout import MatmulLayout
from .sum_layout import SumLayout
from .sums import NotAMatmul, Sum, read_sum, substitute


def _described(matrix: Matrix) -> str:
    scales = f" scaled every {matrix.scale_span}" if matrix.scales else ""
    return f"{matrix.dtype}{' transposed' * matrix.transposed}{scales}"


class UserMatmul(Operator):
    """A matmul that a user wrote, with their signature. Raises NotAMatmul for any other function."""

    def __init__(self, func: tirx.PrimFunc, found: Sum, cast: Path | None) -> None:
        self._func, self._layout = func, (layout := self._layout_of(found))
        self.gemm = layout.gemm(cast)
        extents = [layout.m] if self.gemm.batches is not None else [layout.m, layout.batches]
        self._as_codes = "x", "w", *["out"] * self.gemm.epilogue.stores_codes
        self._tensors = self._tensors_for(extents)

    def _tensors_for(self, extents: Sequence[Any]) -> Tensors:
        return Tensors(extents, self._layout.params, self._as_codes)

    def _layout_of(self, found: Sum) -> SumLayout:
        return MatmulLayout(found)

    def __reduce__(self) -> tuple:
        return _restored, (type(self), save_json(self._func), self.gemm.cast)

    def __str__(self) -> str:
        gemm = self.gemm
        details = [
            f"{_described(gemm.a)} x {_described(gemm.b)}",
            f"to {gemm.epilogue.dtype}",
            "batches" if gemm.batches is None else f"{gemm.batches} batches" * (gemm.batches > 1),
            gemm.cast and f"{gemm.cast} path",
        ]
        return ", ".join([f"matmul N={gemm.n} K={gemm.k}", *filter(None, details)])

    @property
    def key(self) -> str:
        gemm = self.gemm
        return make_key(
            "matmul",
            n=gemm.n,
            k=gemm.k,
            a=gemm.a.dtype,
            a_transposed=gemm.a.transposed,
            a_scale_span=gemm.a.scale_span,
            b=gemm.b.dtype,
            b_transposed=gemm.b.transposed,
            b_scale_span=gemm.b.scale_span,
            out=gemm.epilogue.dtype,
            batches="free" if gemm.batches is None else gemm.batches > 1 and gemm.batches,
            cast=gemm.cast,
        )

    @property
    def sizes(self) -> tuple[str, ...]:
        return ("M", "batch")[: len(self._tensors.sizes)]

    @property
    def static_sizes(self) -> tuple[int | None, ...]:
        return self._tensors.static_sizes

    def _params(self) -> dict[str, ir.Var]:
        names = {param: name for name, param in reversed(self._layout.params.items())}
        for param in self._func.params:
            if not isinstance(param.ty, tirx.BufferType):
                raise ValueError(f"{self} cannot be tuned, because its parameter {param.name} is no tensor")
        return {names.get(param, f"unused{nth}"): param for nth, param in enumerate(self._func.params)}

    def operands(self, *sizes: Any) -> dict[str, Operand]:
        """One of the function's symbolic sizes makes up each free size, and any others are 1."""
        params = self._params()
        values = dict.fromkeys(find([size for param in params.values() for size in param.shape], ir.Var), 1)

        def value(size: ir.Expr) -> int:
            return sym.Analyzer().simplify(substitute(size, values)).value

        for extent, size in zip(self._tensors.extents, sizes, strict=True):
            for var in find(extent, ir.Var)[-1:]:
                values[var] *= ceil_div(size, max(1, value(extent)))
        return {
            name: Operand(tuple(map(value, each.shape)), str(each.dtype)) for name, each in params.items()
        }

    @property
    def formats(self) -> Mapping[str, Format]:
        return {name: fmt for name, param in self._params().items() if (fmt := format_of(param.ty.dtype))}

    def _gemm_for(self, target: Target) -> Gemm:
        if reason := selection.decline(self.gemm, target):
            raise NotAMatmul(reason)
        return self.gemm

    def variants(self, target: Target) -> list[Variant]:
        return selection.variants(self._gemm_for(target), target)

    def candidates(self, target: Target) -> list[Variant]:
        return selection.candidates(self._gemm_for(target), target)

    def function(self, variants: Sequence[Variant]) -> tirx.PrimFunc:
        has_output = tirx.all(self._tensors.extents[0] > 0, offset(self._layout.batches, self.gemm.n) > 0)
        scheduled = dispatch(variants, self._tensors, self._func.params, has_output)
        return scheduled.with_attr({key: value for key, value in self._func.attrs.items() if key != "s_tir"})


def _restored(kind: type[UserMatmul], text: str, cast: Path | None) -> UserMatmul:
    return kind(func := ir.load_json(text), read_sum(func), cast)
