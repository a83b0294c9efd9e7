"""A convolution with its channels last, as a linear layer on the patches of its input."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tvm import tirx
from tvm.target import Target

from ..numerics.formats import BUILT_IN, Format
from ..numerics.scaling import Encoding
from ..schedules.core.formula import Formula
from ..schedules.core.matrix import Matrix
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import FLOAT_DTYPES, ceil_div
from ..schedules.core.windows import (
    Patches,
    PixelScales,
    Slide,
    Window,
    fits,
    is_pointwise,
    likely_sides,
    spelled,
    taps_of,
)
from ..schedules.gemm.problem import Gemm
from .linear import Linear, matrix_of
from .operands import static_columns, tensor_operands


@dataclasses.dataclass(frozen=True)
class Convolution(Linear):
    """x is (batch, *image, channels), w is (N, taps * channels), and M counts the pixels of the output."""

    name = "convolution"

    window: Window = ()
    sides: tuple[int, ...] = ()  # of an output image. They decide only which schedules are compiled.

    def __str__(self) -> str:
        after = f", then {self.epilogue}" if self.epilogue else ""
        after += f", quantized to {self.out_dtype}" * (self.out_dtype not in FLOAT_DTYPES)
        return f"convolution {spelled(self.window)} N={self.n} C={self.channels}, {self.x} x {self.w}{after}"

    @property
    def key(self) -> str:
        return make_key(super().key.replace("linear", self.name, 1), window=spelled(self.window, "/"))

    @property
    def channels(self) -> int:
        return self.k // taps_of(self.window)

    @property
    def formats(self) -> Mapping[str, Format]:
        codes = {} if self.out_dtype in FLOAT_DTYPES else {"out": BUILT_IN[self.out_dtype]}
        return {**super().formats, **codes}

    def operands(self, m: Any) -> dict[str, Operand]:
        """A number of rows is rounded up to whole images."""
        if isinstance(m, int):
            batch = ceil_div(m, pixels := math.prod(self.sides))
            shape, m = [batch, *map(_least_input, self.window, self.sides)], batch * pixels
        else:
            shape = [tirx.Var("size", "int64") for _ in range(1 + len(self.window))]
        return super().operands(m) | tensor_operands("x", self.x, (*shape, self.channels))

    @property
    def a(self) -> Matrix:
        pixels = matrix_of("x", self.x, self.channels)
        if is_pointwise(self.window):
            return pixels
        # The taps of a row read different pixels, so only a scale that all pixels share can wait for the sum.
        x = self.encodings.get("x")
        scales = PixelScales("x_scale", x, self.channels) if x and (pixels.scales or x.block[0]) else None
        return Patches(**vars(pixels) | {"scales": scales}, window=self.window)

    @property
    def gemm(self) -> Gemm:
        return dataclasses.replace(super().gemm, image_rows=math.prod(self.sides))

    @property
    def attributes(self) -> dict[str, str]:
        x, w = (each.to_json() if isinstance(each, Encoding) else "" for each in (self.x, self.w))
        return {"x": x, "w": w, "out_dtype": self.out_dtype, "window": json.dumps(self.window)}

    @classmethod
    def of(cls, layer: Linear, window: Window, x: Operand) -> Self:
        """`layer` would take one pixel of x."""
        if len(window) not in (1, 2) or len(x.shape) != len(window) + 2:
            raise ValueError(f"takes images of one or two axes, with a window of as many, not {len(window)}")
        if not fits(window) or min(min(each[:3]) for each in window) < 1:
            raise ValueError(f"cannot take the window {spelled(window)}")
        own = {"k": taps_of(window) * static_columns(x), "window": window}
        return cls(**vars(layer) | own, sides=likely_sides(_sides(window, x)))

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        window = tuple(Slide(*map(int, each)) for each in json.loads(attributes["window"]))
        return cls.of(Linear.from_call(attributes, arguments), window, arguments[0])

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [Operand((arguments[0].shape[0], *_sides(self.window, arguments[0]), self.n), self.out_dtype)]

    def with_epilogue(self, formula: Formula, target: Target) -> Self | None:
        fused = dataclasses.replace(self, epilogue=formula, out_dtype=formula.steps[-1].dtype)
        return None if formula.is_gated else fused


def _sides(window: Window, x: Operand) -> list[Any]:
    return list(map(Slide.outputs, window, x.shape[1:]))


def _least_input(slide: Slide, outputs: int) -> int:
    return max(1, (outputs - 1) * slide.stride + slide.reach + 1 - slide.before - slide.after)
