"""How one layer is quantized."""

import json
from dataclasses import dataclass

from ..numerics.scaling import Encoding, scaling_name


@dataclass(frozen=True)
class Scheme:
    """A recipe gives every layer the same one. In a checkpoint, layers may differ."""

    weights: Encoding
    activations: Encoding | None
    is_static: bool = False
    limit: float | None = None  # activations are clamped to this before their scale is taken

    def to_json(self) -> str:
        encodings = [each and each.to_json() for each in (self.weights, self.activations)]
        return json.dumps([*encodings, self.is_static, self.limit])

    @staticmethod
    def from_json(text: str) -> "Scheme":
        weights, activations, *others = json.loads(text)
        return Scheme(Encoding.from_json(weights), activations and Encoding.from_json(activations), *others)

    def __str__(self) -> str:
        name = "packed " * self.weights.packed + self.weights.format.name
        parts = [name, f"weights by {scaling_name(self.weights.scaling)}", "weight-only"]
        if x := self.activations:
            fmt = "" if x.format == self.weights.format else f"{x.format.name} "
            parts[-1] = f"{'static ' * self.is_static}{fmt}activations by {scaling_name(x.scaling)}"
        return ", ".join(parts) + (f", within {self.limit:g}" if self.limit else "")
