"""Lets the layers that read one input, such as Q, K and V, quantize it once."""

import threading
from typing import Any

import torch
from torch import Tensor


def _state_of(x: Tensor) -> tuple[int, int] | None:
    if torch.compiler.is_compiling():
        return None
    return threading.get_ident(), 0 if x.is_inference() else x._version


class SharedInput:
    """It keeps the codes only during a call of the layers' parent, whose hooks open and close it."""

    def __init__(self) -> None:
        self.is_open = False
        self._kept: tuple[Tensor, Any, Any] | None = None

    def open(self, *_: Any) -> None:
        self.is_open, self._kept = True, None

    def close(self, *_: Any) -> None:
        self.is_open, self._kept = False, None

    def keep(self, x: Tensor, codes: Any) -> None:
        self._kept = x, _state_of(x), codes

    def codes_of(self, x: Tensor) -> Any:
        kept = self._kept
        return kept[2] if kept is not None and kept[0] is x and kept[1] == _state_of(x) else None
