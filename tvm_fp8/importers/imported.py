"""What every importer gives: a model as Relax, before any quantization."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from tvm import ir

from ..relax.matmuls import Naming
from .decoder import Decoder
from .signature import Signature


class Probe(NamedTuple):
    """What a layer of the original gave."""

    layer: str  # as an error message names it
    variables: Sequence[str]  # the names of bindings in "main", one of which should have this value
    value: np.ndarray


class Unchecked(Exception):
    """Why there are no inputs to check an import on."""


class Original(Protocol):
    """The model as its own library runs it. An import is checked against that."""

    def examples(self) -> Mapping[str, np.ndarray]:
        """Inputs that the signature accepts. Raises `Unchecked` if it has none."""

    def outputs(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Raises if the original does not take these inputs."""

    def probes(self, inputs: Mapping[str, np.ndarray]) -> Iterable[Probe]:
        """Yields the probes in the order in which their layers finish."""


@dataclass(frozen=True)
class Imported:
    # "main" takes the inputs, then the weights. Its "params" attribute has a tensor or a `Weight` for each.
    module: ir.IRModule
    signature: Signature
    naming: Naming
    tokenizer: str | None = None  # the text of a tokenizer.json
    original: Original | None = None
    # What is checked, where `module` leaves some rounding to the layers that are still to be quantized.
    as_written: ir.IRModule | None = None
    decoder: Decoder | None = None
