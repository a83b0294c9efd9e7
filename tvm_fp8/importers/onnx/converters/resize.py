"""Resizing, one axis at a time: each element is a weighted sum of a few along that axis."""

import dataclasses
import functools
import math
import operator
from fractions import Fraction
from typing import Any, Literal

from ..builder import Size, is_same, prim, require, simplify, unsupported
from ..table import converter
from ..tensors import Tensor, arange, constant, equal, is_static, numbers_in, of_size, where
from .elementwise import absolute, ceil, clip, floor
from .indexing import clamped
from .shapes import axes_in, lengths_in

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _number(size: Size) -> Tensor:
    return of_size(size).astype("float64")


def _sources(kind: Coordinates, old: Size, new: Size, scale: Tensor, roi: tuple[float, float]) -> Tensor:
    """Where in the input each element of the output lies."""
    places, last, is_single = arange(new).astype("float64"), _number(old - 1), equal(_number(new), 1)
    if kind == "asymmetric":
        return places / scale
    if kind == "align_corners":
        return where(is_single, 0, places * last / _number(new - 1))
    if kind == "tf_crop_and_resize":
        span = roi[1] - roi[0]
        return where(is_single, last * span / 2, places * span * last / _number(new - 1)) + last * roi[0]
    centres = (places + 0.5) / scale - 0.5
    if kind == "half_pixel_symmetric":
        return _number(old) / 2 * (1 - _number(new) / (scale * _number(old))) + centres
    return where(is_single, 0, centres) if kind == "pytorch_half_pixel" else centres


@dataclasses.dataclass(frozen=True)
class _Filter:
    mode: Mode
    nearest_mode: Nearest
    cubic_coeff_a: float
    exclude_outside: bool

    def _weight(self, distance: Tensor) -> Tensor:
        if self.mode == "linear":
            return clip(1 - distance, min=0)
        a, square = self.cubic_coeff_a, distance * distance
        near, far = (
            (distance * (a + 2) - (a + 3)) * square + 1,
            ((distance - 5) * square + distance * 8 - 4) * a,
        )
        return where(distance <= 1, near, where(distance < 2, far, 0))

    def apply(self, x: Tensor, axis: int, sources: Tensor, narrowing: float) -> Tensor:
        """Resizes one axis. To prevent aliasing, the filter widens as much as the axis narrows."""
        size = x.shape[axis]
        if self.mode == "nearest":
            shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.nearest_mode, 0)
            rounded = (ceil if self.nearest_mode in ("ceil", "round_prefer_floor") else floor)(
                sources + shift
            )
            return x.take(clamped(rounded.astype("int64"), size), axis)
        reach = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
        taps = [floor(sources) + offset for offset in range(1 - reach, reach + 1)]
        weights = [self._weight(absolute(tap - sources) * narrowing) for tap in taps]
        if self.exclude_outside:
            weights = [
                where((t >= 0) & (t < _number(size)), w, 0) for t, w in zip(taps, weights, strict=True)
            ]
        whole = functools.reduce(operator.add, weights)
        whole = where(equal(whole, 0), 1, whole)
        terms = (
            x.take(clamped(tap.astype("int64"), size), axis)
            * (weight / whole).astype(x.dtype).along(axis, x.ndim)
            for tap, weight in zip(taps, weights, strict=True)
        )
        return functools.reduce(operator.add, terms)


def _targets(
    old: list[Size], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[Size, Tensor]]:
    """Each axis's new size and its scale."""
    scales, sizes = (each if each and not is_same(each.size, 0) else None for each in (scales, sizes))
    given: list[Any] = lengths_in(sizes, "sizes") if sizes else numbers_in(scales, "scales") if scales else []
    require(not (scales and sizes) and len(given) == len(old), "either a scale or a size for each axis")
    if scales:
        require(all(0 < each < math.inf for each in given), "positive scales")
        ratios = [Fraction(each) for each in given]
        return [
            (simplify(n * r.numerator // r.denominator), constant(float(r)))
            for n, r in zip(old, ratios, strict=True)
        ]
    for size in given:
        require(prim(size) >= 1, "positive sizes")
    if policy == "stretch":
        return [
            (b, constant(1.0) if is_same(a, b) else _number(b) / _number(a))
            for a, b in zip(old, given, strict=True)
        ]
    if not is_static([*old, *given]):
        raise unsupported("it keeps the aspect ratio only of fixed sizes")
    scale = (min if policy == "not_larger" else max)(b / a for a, b in zip(old, given, strict=True))
    return [(int(scale * size + 0.5), constant(scale)) for size in old]


@converter(
    "Resize",
    widens=True,
    limits="The scales and the region are constants. So are the sizes, or they come from shapes.",
)
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: Mode,
    coordinate_transformation_mode: Coordinates = "asymmetric",
    nearest_mode: Nearest = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0,
    antialias: bool = False,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    opset: int,
) -> Tensor:
    """The defaults here are what opset 10 does, which has none of these attributes, and no region."""
    roi, scales = (None, roi) if opset <= 10 else (roi, scales)
    if mode != "nearest" and not x.is_float:
        raise unsupported("integers are resized only by the nearest element")
    axes = axes_in(None, axes, x.ndim) or list(range(x.ndim))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    region = numbers_in(roi, "roi") if crops and roi else [0.0] * len(axes) + [1.0] * len(axes)
    require(len(region) == 2 * len(axes), "a start and an end of its region for each axis")
    method, outside = _Filter(mode, nearest_mode, cubic_coeff_a, exclude_outside), constant(False)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    for axis, (new, scale), *ends in zip(axes, targets, region, region[len(axes) :], strict=False):
        old = x.shape[axis]
        if scale.constant == 1 and is_same(old, new) and ends == [0, 1]:
            continue
        if opset <= 10 and mode == "nearest" and scale.constant is not None and scale.constant < 1:
            raise unsupported("opset 10 does not say which element is nearest when an axis shrinks")
        sources = _sources(coordinate_transformation_mode, old, new, scale, (ends[0], ends[1]))
        narrowing = min(numbers_in(scale, "sizes, and the size that it resizes,")[0], 1) if antialias else 1
        x = method.apply(x, axis, sources, narrowing)
        if crops:
            outside = outside | ((sources < 0) | (sources > _number(old - 1))).along(axis, x.ndim)
    return where(outside, extrapolation_value, x)


@converter("Upsample", 7, widens=True, limits="The scales are constants.")
def _upsample(
    x: Tensor,
    given: Tensor | None = None,
    *,
    mode: Literal["nearest", "linear"],
    scales: list[float] | None = None,
) -> Tensor:
    return _resize(x, given or constant(scales, "float32"), mode=mode, opset=10)
