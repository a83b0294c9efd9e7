"""How a model is to be quantized."""

import fnmatch
import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..numerics.formats import NATIVE, Format, get_format
from ..numerics.scaling import MIN_SCALE, Encoding, Scaling, check_scaling, scaling_name


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The format, and the scaling of the weights and of the activations.

    Activations are scaled as they arrive, or with `static` by one scale for each layer, from calibration.
    `activations=None` leaves them alone (weight-only). `exclude` holds shell-style patterns of the names
    that the report gives to layers. `head` quantizes a Hugging Face model's output head too.
    """

    format: str | Format = "e4m3"
    weights: Scaling = "row"
    activations: Scaling | None = "row"
    exclude: Sequence[str] = ()
    static: bool = False
    head: bool = False

    def __post_init__(self) -> None:
        fmt = get_format(self.format)
        object.__setattr__(self, "weights", check_scaling(self.weights))
        if self.activations is not None:
            object.__setattr__(self, "activations", check_scaling(self.activations))
        patterns = (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"exclude must hold name patterns as strings, not {self.exclude!r}")
        object.__setattr__(self, "exclude", patterns)
        if self.static and (self.activations != "tensor" or fmt not in NATIVE):
            raise ValueError("static scales need activations='tensor', and the format e4m3 or e5m2")

    def __str__(self) -> str:
        return str(Scheme.of(self))


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized. In a checkpoint, layers may differ."""

    weights: Encoding
    activations: Encoding | None
    is_static: bool = False
    limit: float | None = None  # that activations are clamped to, before their scale is taken

    @staticmethod
    def of(recipe: Recipe) -> "Scheme":
        fmt = get_format(recipe.format)
        activations = Encoding(fmt, recipe.activations) if recipe.activations else None
        return Scheme(Encoding(fmt, recipe.weights), activations, recipe.static)

    def to_json(self) -> str:
        encodings = [each and each.to_json() for each in (self.weights, self.activations)]
        return json.dumps([*encodings, self.is_static, self.limit])

    @staticmethod
    def from_json(text: str) -> "Scheme":
        weights, activations, *others = json.loads(text)
        return Scheme(Encoding.from_json(weights), activations and Encoding.from_json(activations), *others)

    def __str__(self) -> str:
        parts = [self.weights.format.name, f"weights by {scaling_name(self.weights.scaling)}", "weight-only"]
        if x := self.activations:
            fmt = "" if x.format == self.weights.format else f"{x.format.name} "
            parts[-1] = f"{'static ' * self.is_static}{fmt}activations by {scaling_name(x.scaling)}"
        return ", ".join(parts) + (f", within {self.limit:g}" if self.limit else "")


NAMED = {
    "rowwise": Recipe(),
    "per-tensor": Recipe(weights="tensor", activations="tensor"),
    "static": Recipe(weights="tensor", activations="tensor", static=True),
    "block": Recipe(weights=(128, 128), activations=(1, 128)),
    "mx": Recipe(weights="mx", activations="mx"),
    "weight-only": Recipe(activations=None),
}


def check_recipe(recipe: Recipe | str | None) -> Recipe:
    if isinstance(recipe, str) and recipe in NAMED:
        return NAMED[recipe]
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe or one of {', '.join(NAMED)}, not {recipe!r}")
    return recipe or Recipe()


def check_patterns(recipe: Recipe, names: Sequence[str]) -> None:
    for pattern in recipe.exclude:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"exclude pattern {pattern!r} matches no layer: their names are like {list(names[:3])}"
            )


def why_excluded(recipe: Recipe, name: str) -> str:
    return next((f"excluded by {each!r}" for each in recipe.exclude if fnmatch.fnmatchcase(name, each)), "")


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def no_calibration(names: Sequence[str]) -> ValueError:
    return ValueError(f"static scales need calibration data, for the inputs of {listed(names)}")


def static_scale(name: str, largest: float, recipe: Recipe) -> float:
    if not 0 < largest < float("inf"):
        raise ValueError(f"in calibration, the input of {name} was all zero, or held NaN or infinity")
    return max(largest / get_format(recipe.format).max, MIN_SCALE)
