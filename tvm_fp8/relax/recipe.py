"""How a module is to be quantized."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..formats import Format, get_format
from ..scaling import Scaling, check_scaling, scaling_name


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The format, and the scaling of the weights and of the activations.

    Activations are scaled as they arrive; `activations=None` leaves them alone (weight-only).
    `exclude` holds shell-style patterns of the names that the report gives to layers.
    """

    format: str | Format = "e4m3"
    weights: Scaling = "row"
    activations: Scaling | None = "row"
    exclude: Sequence[str] = ()

    def __post_init__(self) -> None:
        get_format(self.format)
        object.__setattr__(self, "weights", check_scaling(self.weights))
        if self.activations is not None:
            object.__setattr__(self, "activations", check_scaling(self.activations))
        patterns = (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"exclude must hold name patterns as strings, not {self.exclude!r}")
        object.__setattr__(self, "exclude", patterns)

    def __str__(self) -> str:
        activations = (
            f"activations by {scaling_name(self.activations)}" if self.activations else "weight-only"
        )
        return f"{get_format(self.format).name}, weights by {scaling_name(self.weights)}, {activations}"


def check_recipe(recipe: Recipe | None) -> Recipe:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a Recipe, not {type(recipe).__name__}")
    return recipe or Recipe()
