"""The shapes of the wgmma kernel that the tuner may choose among."""

from dataclasses import dataclass

from ....intrinsics import wgmma
from ..problem import AttentionProblem
from .operands import in_fp8

MOST_PROMOTED = 128  # the columns of a product with v that the registers hold beside the sums


@dataclass(frozen=True)
class Config:
    overlaps: bool  # a tile's softmax runs while the tile before is multiplied with v
    takes_turns: bool  # one consumer's softmax runs while another's products do
    consumers: int = 2
    pairs: bool = False  # of tiles of keys, where those need no mask and no row scales

    @property
    def tile_m(self) -> int:
        return self.consumers * wgmma.ROWS


def configs(problem: AttentionProblem) -> list[Config]:
    """The default comes first. In FP8, overlapping takes all the registers, and measures no faster."""
    plain, overlapping = Config(False, False), [Config(True, True), Config(True, False)]
    if not in_fp8(problem):
        return [*overlapping, plain]
    return [plain, *overlapping] if problem.width <= MOST_PROMOTED else [plain]
