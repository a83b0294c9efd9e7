"""The tensors that a torch model returns, by name."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def named_outputs(output: Any) -> dict[str, torch.Tensor]:
    """The main one comes first. A loss is left out, and so is whatever is no tensor, such as a cache."""
    found = dict(_walk(output, ()))
    if not found:
        raise TypeError(f"the model returns no tensor, but a {type(output).__name__}")
    return found


def main_output(output: Any) -> torch.Tensor:
    return next(iter(named_outputs(output).values()))


def _walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(path) or "output", value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for name, each in (value if isinstance(value, Mapping) else value._asdict()).items():
            if name != "loss":
                yield from _walk(each, (*path, str(name)))
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from _walk(each, (*(path or ["output"]), str(index)))
