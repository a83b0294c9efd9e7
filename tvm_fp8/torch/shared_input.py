"""Lets the layers that read one input, such as Q, K and V, quantize it once.

The codes are kept only during a call of the layers' parent, whose hooks begin and end it. All parents use one
place, since torch.compile would check and update a place for each of them before every token.
"""

import threading
from typing import Any

import torch
from torch import Tensor


class _Call(threading.local):
    is_open = False
    kept: tuple[Tensor, str, int, Any] | None = None


_call = _Call()


def begin(*_: Any) -> None:
    _call.is_open, _call.kept = True, None


def end(*_: Any) -> None:
    _call.is_open, _call.kept = False, None


def is_open() -> bool:
    return _call.is_open


def _version_of(x: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


def keep(x: Tensor, group: str, codes: Any) -> None:
    _call.kept = x, group, _version_of(x), codes


def codes_of(x: Tensor, group: str) -> Any:
    if _call.kept is None:
        return None
    source, its_group, version, codes = _call.kept
    return codes if source is x and its_group == group and version == _version_of(x) else None
