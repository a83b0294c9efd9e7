"""What every importer gives: a model as Relax, before any quantization."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm import ir

from ..relax.matmuls import Naming
from .signature import Input


@dataclass(frozen=True)
class Imported:
    module: ir.IRModule  # "main" takes the inputs, then the weights, whose values are its "params" attribute
    inputs: tuple[Input, ...]
    bounds: Mapping[str, tuple[int, int | None]]  # of each free size, inclusive
    naming: Naming
    tokenizer: str | None = None  # the text of a tokenizer.json
