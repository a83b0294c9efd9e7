"""How a model is to be quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..numerics.formats import E4M3, NATIVE, Format, get_format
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
    Weights of four bits are packed, two to a byte.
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
        if self.activations is not None and "nvfp4" in (self.weights, self.activations):
            raise ValueError("'nvfp4' scaling is for weight-only recipes: pass activations=None")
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
    "mxfp8": Recipe(weights="mx-up", activations="mx-up"),
    "mxfp4": Recipe(format="e2m1fn", weights="mx", activations=None),
    "nvfp4": Recipe(format="e2m1fn", weights="nvfp4", activations=None),
}


def check_recipe(recipe: Recipe | str | None) -> Recipe:
    if isinstance(recipe, str) and recipe in NAMED:
        return NAMED[recipe]
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe or one of {', '.join(NAMED)}, not {recipe!r}")
    return recipe or Recipe()


def attention_encoding(recipe: Recipe) -> Encoding | None:
    """How the recipe quantizes attention, if it does.

    Beside weights under eight bits, the default is e4m3.
    """
    is_narrow = recipe.activation_format is None and get_format(recipe.format).bits < E4M3.bits
    return Encoding(E4M3 if is_narrow else _activation_format(recipe), "row") if recipe.attention else None


def scheme_of(recipe: Recipe, k: int = 0) -> Scheme:
    """The scheme of a layer with this K. Where K or a block's width is odd, each code keeps a byte."""
    activations = Encoding(_activation_format(recipe), recipe.activations) if recipe.activations else None
    weights = Encoding(get_format(recipe.format), recipe.weights)
    packs = weights.format.bits == 4 and k % 2 == (weights.block[1] or 0) % 2 == 0
    return Scheme(replace(weights, packed=packs), activations, recipe.static)
