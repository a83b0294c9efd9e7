"""A convolution with its channels last, as a linear layer on the patches of its input."""

import dataclasses
import json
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
    likely_rows,
    likely_side,
    spelled,
    taps_of,
)
from ..schedules.gemm.problem import Gemm
from .linear import Linear
from .operands import static_columns, tensor_operands


@dataclasses.dataclass(frozen=True)
class Convolution(Linear):
    """x is (batch, *image, channels), w is (N, taps * channels), and M counts the pixels of the output."""

    name = "convolution"

    window: Window = ()
    image: tuple[int | None, ...] = ()  # with None for each side that is free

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
    def _image_rows(self) -> int:
        return likely_rows(self.window, self.image)

    @property
    def formats(self) -> Mapping[str, Format]:
        codes = {} if self.out_dtype in FLOAT_DTYPES else {"out": BUILT_IN[self.out_dtype]}
        return {**super().formats, **codes}

    def operands(self, m: Any) -> dict[str, Operand]:
        """A number of rows is rounded up to whole images."""
        if isinstance(m, int):
            batch = ceil_div(m, self._image_rows)
            shape, m = [batch, *map(likely_side, self.window, self.image)], batch * self._image_rows
        else:
            shape = [tirx.Var("size", "int64") if each is None else each for each in (None, *self.image)]
        return super().operands(m) | tensor_operands("x", self.x, (*shape, self.channels))

    @property
    def a(self) -> Matrix:
        pixels = self.input_matrix(self.channels)
        if is_pointwise(self.window):
            return pixels
        # The taps of a row read different pixels, so only a scale that all pixels share can wait for the sum.
        x = self.encodings.get("x")
        scales = PixelScales("x_scale", x, self.channels) if x and (pixels.scales or x.block[0]) else None
        return Patches.of(pixels, self.window, scales)

    @property
    def gemm(self) -> Gemm:
        return dataclasses.replace(super().gemm, image_rows=self._image_rows)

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
        own: dict[str, Any] = {"k": taps_of(window) * static_columns(x), "window": window}
        return cls(
            **vars(layer) | own,
            image=tuple(each if isinstance(each, int) else None for each in x.shape[1:-1]),
        )

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        window = tuple(Slide(*map(int, each)) for each in json.loads(attributes["window"]))
        return cls.of(Linear.from_call(attributes, arguments), window, arguments[0])

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        batch, *image, _ = arguments[0].shape
        return [Operand((batch, *map(Slide.outputs, self.window, image), self.n), self.out_dtype)]

    def with_epilogue(self, formula: Formula, target: Target) -> Self | None:
        fused = dataclasses.replace(self, epilogue=formula, out_dtype=formula.steps[-1].dtype)
        return None if formula.is_gated else fused
