"""A convolution's first operand: each row is an output pixel, and K runs over the taps and their channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...lowering.lanes import splat
from .matrix import Matrix, ScaleGrid
from .tensors import Tensors, int32, offset, unravel

# Coordinates are 32-bit, with room for a window that reaches past the image.
_MOST_REACH = 2**15
_LIKELY_SIDE = 32


class Slide(NamedTuple):
    """How a window moves along one axis of an image. Padding that is negative crops it."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.taps - 1) * self.dilation

    def outputs(self, size: Any) -> Any:
        return (size + (self.before + self.after - self.reach - 1)) // self.stride + 1


Window = tuple[Slide, ...]


def taps_of(window: Window) -> int:
    return math.prod(each.taps for each in window)


def is_pointwise(window: Window) -> bool:
    """Whether each output pixel reads its own input pixel alone, which makes a plain GEMM."""
    return all(each._replace(dilation=1) == Slide(1) for each in window)


def fits(window: Window) -> bool:
    return all(
        max(each.reach, each.stride, abs(each.before), abs(each.after)) <= _MOST_REACH for each in window
    )


def likely_side(slide: Slide, side: Any) -> int:
    """The side of an input. One that is free is guessed, which decides only the speed."""
    return side if isinstance(side, int) else _LIKELY_SIDE * slide.stride + slide.reach


def likely_rows(window: Window, image: Sequence[Any]) -> int:
    """The pixels that one image's output is likely to have."""
    return math.prod(max(x.outputs(likely_side(x, side)), 1) for x, side in zip(window, image, strict=True))


def spelled(window: Window, gap: str = " ") -> str:
    """The window as keys and `explain` spell it, such as 3x3 stride 2x2 padding 1+1x1+1."""
    parts: dict[str, list[Any]] = {
        "": [each.taps for each in window],
        "stride": [each.stride for each in window],
        "dilation": [each.dilation for each in window],
        "padding": [f"{each.before}+{each.after}" for each in window],
    }
    shown = (name for name, values in parts.items() if not name or set(values) - {1, "0+0"})
    return " ".join(f"{name} {'x'.join(map(str, parts[name]))}" for name in shown).strip().replace(" ", gap)


class Corner(NamedTuple):
    """Where the first tap of a row lies. That may be outside its image."""

    image: ir.Expr
    at: Sequence[ir.Expr]


@dataclass(frozen=True)
class PixelScales(ScaleGrid):
    """Its rows are the input's pixels, and its `k` their channels."""

    @property
    def span(self) -> int:
        return math.gcd(self.encoding.block[1] or self.k, self.k) if self.encoding.multiplies_unscaled else 1


@dataclass(frozen=True, eq=False)
class Patches(Matrix):
    """Its tensor is (batch, *image, channels). Its strides and scales are those of that tensor's pixels."""

    window: Window = ()

    @property
    def channels(self) -> int:
        return self.strides[0]

    @classmethod
    def of(cls, pixels: Matrix, window: Window, scales: PixelScales | None = None) -> "Patches":
        return cls(
            pixels.name,
            pixels.format,
            pixels.strides,
            pixels.alignment,
            scales,
            factor=pixels.factor,
            window=window,
        )

    def image(self, tensors: Tensors) -> list[ir.Expr]:
        return [int32(size) for size in tensors.shapes[self.name][1:-1]]

    def corner(self, tensors: Tensors, row: Any) -> Corner:
        outputs = map(Slide.outputs, self.window, self.image(tensors))
        image, *at = unravel(row, [1, *outputs])
        return Corner(image, [x * each.stride - each.before for x, each in zip(at, self.window, strict=True)])

    def shifts(self, tap: Any) -> list[ir.Expr]:
        """How far a tap lies from its window's corner, on each axis."""
        at = unravel(tap, [each.taps for each in self.window])
        return [x * each.dilation for x, each in zip(at, self.window, strict=True)]

    def pixel(self, tensors: Tensors, corner: Corner, tap: Any) -> tuple[ir.Expr, ir.Expr]:
        """The number of a tap's pixel, and whether that lies in the image.

        If not, the number means nothing.
        """
        number, inside = offset(0, 0, corner.image), [tirx.const(True)]
        for first, shift, size, each in zip(
            corner.at, self.shifts(tap), self.image(tensors), self.window, strict=True
        ):
            number = offset(number, size, at := first + shift)
            inside += [at >= 0] * (each.before > 0) + [at < size] * (each.after > 0)
        return number, tirx.all(*inside)

    def locate(self, tensors: Tensors, row: Any, k: Any) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """The pixel and the channel of an element, and whether it lies inside the image."""
        tap, channel = unravel(k, [1, self.channels])
        pixel, is_inside = self.pixel(tensors, self.corner(tensors, row), tap)
        return pixel, channel, is_inside

    def load(self, tensors: Tensors, row: Any, k: Any, lanes: int = 1, along_k: bool = True) -> ir.Expr:
        """A vector that spans several taps is loaded in parts."""
        if (own := math.gcd(lanes, self.channels)) < lanes:
            parts = [self.load(tensors, row, k + start, own) for start in range(0, lanes, own)]
            return tirx.Shuffle(parts, list(range(lanes)))
        pixel, channel, is_inside = self.locate(tensors, row, k)
        value = super().load(tensors, pixel, channel, lanes)
        return tirx.if_then_else(is_inside, value, splat(tirx.const(0, "float32"), value))
