"""A convolution that a user wrote, as an operator. Tensors whose channels are not last are copied."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx
from tvm.target import Target

from ...intrinsics.mma import CHUNK_BYTES
from ...lowering.paths import Path
from ...lowering.targets import is_cuda
from ..core.matrix import Matrix
from ..core.operator import make_key
from ..core.tensors import Tensors, item_bytes, parameter
from ..core.transposition import transpose
from ..core.variant import Variant
from ..core.windows import Patches, is_pointwise, likely_rows, spelled
from ..gemm.problem import Gemm
from .convolution_pattern import convolution_in
from .sum_layout import SumLayout, size_of
from .sums import Sum, operand_format, require
from .user_matmul import UserMatmul


class _Layout(SumLayout):
    def __init__(self, found: Sum) -> None:
        self.convolution = convolution = convolution_in(found)
        *rows, column = (found.axes[place] for place in convolution.out_order)
        super().__init__(found, ([], rows, column), {"x": convolution.x, "w": convolution.w})
        require(any(operand_format(self.params[x].ty.dtype) for x in "xw"), "both operands are float32")

    def _matrix(self, name: str, columns: int) -> Matrix:
        fmt = operand_format(self.params[name].ty.dtype)
        return Matrix(
            name, fmt, (columns, 1), math.gcd(CHUNK_BYTES, columns * (item_bytes(fmt.storage) if fmt else 4))
        )

    def gemm(self, cast: Path | None) -> Gemm:
        x, window = self.convolution.x, self.convolution.window
        a = self._matrix("x", int(x.shape[self.convolution.x_order[-1]]))
        a = a if is_pointwise(window) else Patches.of(a, window)
        rows = likely_rows(window, [size_of([x.shape[axis]]) for axis in self.convolution.x_order[1:-1]])
        return Gemm(
            a, self._matrix("w", self.k), self.n, self.k, self._epilogue(True), cast=cast, image_rows=rows
        )


class UserConvolution(UserMatmul):
    _layout: _Layout

    def _layout_of(self, found: Sum) -> SumLayout:
        return _Layout(found)

    @functools.cached_property
    def _copies(self) -> dict[str, tuple[ir.Var, list[int]]]:
        """For each tensor that needs one: its copy, and the order of its axes there."""
        found, copies = self._layout.convolution, {}
        for name, order in (("x", found.x_order), ("w", found.w_order), ("out", found.out_order)):
            own = self._layout.params[name]
            if order != sorted(order):
                copies[name] = (
                    parameter([own.shape[axis] for axis in order], own.dtype, f"{name}_copy"),
                    order,
                )
        return copies

    def _tensors_for(self, extents: Sequence[Any]) -> Tensors:
        copies = {name: copy for name, (copy, _) in self._copies.items()}
        tensors = Tensors(extents, self._layout.params | copies, self._as_codes)
        tensors.declarations[:0] = map(tirx.AllocBuffer, copies.values())
        return tensors

    def __str__(self) -> str:
        return (
            super().__str__().replace("matmul", f"convolution {spelled(self._layout.convolution.window)}", 1)
        )

    @property
    def key(self) -> str:
        window = spelled(self._layout.convolution.window, "/")
        return make_key(
            super().key.replace("matmul", "user_convolution", 1), window=window, copies="+".join(self._copies)
        )

    def _with_copies(self, variant: Variant, target: Target) -> Variant:
        def build(tensors: Tensors) -> tirx.PrimFunc:
            steps = {}
            for name, (copy, order) in self._copies.items():
                own, back = self._layout.params[name], [order.index(axis) for axis in range(len(order))]
                ends = (copy, own, back) if name == "out" else (own, copy, order)
                steps[name] = transpose(*ends, is_cuda(target)).body
            last = [steps.pop("out")] if "out" in steps else []
            return tirx.PrimFunc([], tirx.SeqStmt([*steps.values(), variant.build(tensors).body, *last]))

        if not self._copies:
            return variant
        copied = " and ".join(str(self._layout.params[name].name) for name in self._copies)
        return dataclasses.replace(variant, build=build).after_declining(
            f"the kernels need channels last, so {copied} must be copied"
        )

    def variants(self, target: Target) -> list[Variant]:
        return [self._with_copies(each, target) for each in super().variants(target)]

    def candidates(self, target: Target) -> list[Variant]:
        return [self._with_copies(each, target) for each in super().candidates(target)]
