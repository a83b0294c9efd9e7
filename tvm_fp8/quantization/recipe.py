"""How a model is to be quantized."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..numerics.formats import NATIVE, Format, get_format
from ..numerics.scaling import Encoding, Scaling, check_scaling
from .scheme import Scheme


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The format, and the scaling of the weights and of the activations.

    Activations are scaled as they arrive, or with `static` by one scale for each layer, from calibration.
    `activations=None` leaves them alone (weight-only). `exclude` holds shell-style patterns of the names
    that the report gives to layers. `head` quantizes a Hugging Face model's output head too.
    `attention` quantizes the queries, keys and values of a compiled model, by token and head.
    `activation_format` is that of the activations and of attention, where it differs from the weights'.
    """

    format: str | Format = "e4m3"
    weights: Scaling = "row"
    activations: Scaling | None = "row"
    exclude: Sequence[str] = ()
    static: bool = False
    head: bool = False
    attention: bool = False
    activation_format: str | Format | None = None

    def __post_init__(self) -> None:
        get_format(self.format)
        fmt = _activation_format(self)
        if self.activation_format is not None and self.activations is None and not self.attention:
            raise ValueError("activation_format would do nothing, since the recipe is weight-only")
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
        return str(scheme_of(self))


def _activation_format(recipe: Recipe) -> Format:
    return get_format(recipe.format if recipe.activation_format is None else recipe.activation_format)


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


def attention_encoding(recipe: Recipe) -> Encoding | None:
    return Encoding(_activation_format(recipe), "row") if recipe.attention else None


def scheme_of(recipe: Recipe) -> Scheme:
    activations = Encoding(_activation_format(recipe), recipe.activations) if recipe.activations else None
    return Scheme(Encoding(get_format(recipe.format), recipe.weights), activations, recipe.static)
