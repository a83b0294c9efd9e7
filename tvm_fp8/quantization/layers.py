"""A layer as a front end describes it to the planner, and what the planner decides for it."""

from dataclasses import dataclass

from .report import Layer
from .scheme import Scheme
from .weights import Prequantized


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Names may repeat: in a graph, each matmul that reads one weight has that weight's name."""

    name: str
    shape: tuple[int, int] | None = None  # (N, K) of the weight; a stack has the rows of all experts
    obstacle: str = ""  # why this front end cannot quantize it, under any recipe
    is_head: bool = False
    is_shared: bool = False  # another operator reads the weight, so the wide one would stay too
    is_router: bool = False
    reuse: float | None = None  # in a convolution, the products that each input value takes part in
    stored: Prequantized | None = None  # the FP8 weight that the model came with


@dataclass(frozen=True)
class LayerPlan:
    spec: LayerSpec
    scheme: Scheme | None = None  # none for a layer that stays wide
    reason: str = ""  # why it stays wide
    input_scale: float | None = None  # of a static scheme
    sensitivity: float | None = None

    def report_line(self, bytes_before: int = 0, bytes_after: int = 0, error: float | None = None) -> Layer:
        """The arguments come from quantizing the weight."""
        spec, note = self.spec, str(self.scheme) if self.scheme else self.reason
        return Layer(
            spec.name, bool(self.scheme), note, spec.shape, bytes_before, bytes_after, error, self.sensitivity
        )
