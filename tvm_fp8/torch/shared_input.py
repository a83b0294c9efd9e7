"""Lets the layers that read one input, such as Q, K and V, quantize it once, or even share one launch.

What they share is kept only during a call of their parent, whose hooks begin and end it. All parents use one
place, since torch.compile would check and update a place for each of them before every token.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


class _Call(threading.local):
    parent: Any = None
    kept: tuple[Tensor, str, int, Any] | None = None


_call = _Call()


def begin(parent: Module, *_: Any) -> None:
    _call.parent, _call.kept = parent, None


def end(*_: Any) -> None:
    _call.parent, _call.kept = None, None


def is_open() -> bool:
    return _call.parent is not None


def layers_named(names: Sequence[str]) -> list[Any]:
    """The parent's layers of these names, with None for one that it lacks. peft wraps a layer in its own."""
    children = [_call.parent._modules.get(name) for name in names]
    return [None if each is None else each._modules.get("base_layer", each) for each in children]


def _version_of(x: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


def keep(x: Tensor, kind: str, value: Any) -> None:
    _call.kept = x, kind, _version_of(x), value


def kept_for(x: Tensor, kind: str) -> Any:
    if _call.kept is None:
        return None
    source, its_kind, version, value = _call.kept
    return value if source is x and its_kind == kind and version == _version_of(x) else None
