"""The core of torch's operators, in Relax. `decompositions` reduces the others to these."""

from . import creation, elementwise, experts, indexing, layers, pooling, reductions, shapes  # noqa: F401
from .table import CONVERTERS

__all__ = ["CONVERTERS"]
