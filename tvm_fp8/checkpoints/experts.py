"""Stacks of experts in a checkpoint. Its files hold a linear layer for each matrix, or a whole stack."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.scaling import Encoding
from ..quantization.stacks import DOWN, GATE_UP, MATRICES, gathered, spread
from ..runtime.quantized import QuantizedTensor
from .hub import Checkpoint

# For each name of a matrix: its stack, and its place among an expert's there.
_PLACES = {
    **dict.fromkeys(("gate_proj", "w1"), (GATE_UP, 0)),
    **dict.fromkeys(("up_proj", "w3"), (GATE_UP, 1)),
    **dict.fromkeys(("down_proj", "w2"), (DOWN, 0)),
}
_MATRIX = re.compile(rf"((?:.*\.)?experts)\.(0|[1-9]\d*)\.({'|'.join(_PLACES)})\.weight")


class StackKeys(NamedTuple):
    """The keys of a stack's weights, in the order of their rows: one for each matrix, or one for all."""

    keys: tuple[str, ...]
    shape: tuple[int, ...]  # (experts, N, K)
    is_split: bool

    def of_each_expert(self) -> Iterator["StackKeys"]:
        """The keys of each expert, or those of the whole stack where the files hold it whole."""
        count = len(self.keys) // self.shape[0] if self.is_split else 1
        for start in range(0, len(self.keys), count):
            shape = (1, *self.shape[1:]) if self.is_split else self.shape
            yield StackKeys(self.keys[start : start + count], shape, self.is_split)

    @property
    def rows(self) -> int:
        """The rows of each matrix that has scales of its own."""
        return self.shape[0] * self.shape[1] // len(self.keys) if self.is_split else self.shape[1]

    def names(self, name: str, key: str) -> tuple[str, str]:
        """The names of one of its keys, in the model and in the files. `name` is the stack's in the model."""
        prefix = key.removesuffix(".weight")
        own = ".".join([name.rpartition(".")[0], *prefix.split(".")[-2:]]) if self.is_split else name
        return own, prefix

    def read(self, checkpoint: Checkpoint) -> Tensor:
        """Reads one matrix at a time, so that only the result stays in memory."""
        if not self.is_split:
            return checkpoint.read(self.keys[0])
        stack = torch.empty(self.shape, dtype=checkpoint.read(self.keys[0]).dtype)
        for key, matrix in zip(self.keys, stack.view(len(self.keys), self.rows, -1), strict=True):
            matrix.copy_(checkpoint.read(key))
        return stack

    def parts(
        self, name: str, stack: QuantizedTensor, encoding: Encoding
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each key with its codes and scales, which have this encoding. They are views where they can be."""
        count, stacked = self.shape[0] * self.shape[1] // self.rows, stack._encoding
        grids = stack.scale.unflatten(0, (count, -1))
        scales = [gathered(each, encoding, self.rows, stacked) for each in grids]
        if encoding != stacked and not all(
            torch.equal(spread(own, encoding, self.rows, stacked), grid)
            for own, grid in zip(scales, grids, strict=True)
        ):
            raise ValueError(
                f"the gate and the up projection in {name} have scales that its files cannot hold"
            )
        if self.is_split:
            yield from zip(self.keys, stack.data.view(count, self.rows, -1), scales, strict=True)
        else:
            yield self.keys[0], stack.data, torch.stack(scales)


def split_stacks(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> dict[str, StackKeys]:
    """The stacks that these tensors hold in full, matrix by matrix, under the joined stacks' keys."""
    found: dict[str, dict[tuple[int, int], tuple[str, tuple[int, ...]]]] = {}
    for key, shape in shapes:
        if (match := _MATRIX.fullmatch(key)) and len(shape) == 2:
            own, place = _PLACES[match[3]]
            found.setdefault(f"{match[1]}.{own}", {})[int(match[2]), place] = key, shape
    stacks = {}
    for key, matrices in found.items():
        count = MATRICES[key.rpartition(".")[2]]
        places = [divmod(nth, count) for nth in range(len(matrices) // count * count)]
        keys, sizes = zip(*(matrices[place] for place in sorted(matrices)), strict=True)
        if places == sorted(matrices) and len(set(sizes)) == 1:
            stacks[key] = StackKeys(keys, (len(keys) // count, count * sizes[0][0], sizes[0][1]), True)
    return stacks
