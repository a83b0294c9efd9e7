"""The shapes of the wgmma kernel that the tuner may choose among."""

from dataclasses import dataclass

from ....intrinsics import wgmma
from ..problem import AttentionProblem
from .operands import in_fp8

TILE_M = 2 * wgmma.ROWS  # the queries of a block, which has two consumers
MOST_PROMOTED = 128  # the columns of a product with v that the registers hold beside the sums


@dataclass(frozen=True)
class Config:
    overlaps: bool  # a tile's softmax runs while the tile before is multiplied with v
    takes_turns: bool  # one consumer's softmax runs while the other's products do
    pairs: bool = False  # two FP8 tiles of keys share a step, if they need no mask, bias or row scales


def configs(problem: AttentionProblem) -> list[Config]:
    """The default comes first. In FP8, overlapping takes all the registers, and measures no faster."""
    plain = Config(False, False)
    if not in_fp8(problem):
        return [Config(True, True), Config(True, False), plain]
    if problem.width > MOST_PROMOTED or (problem.bias and not problem.has_spans):
        return [plain]
    return [Config(False, True, pairs=True), Config(False, False, pairs=True), plain]
