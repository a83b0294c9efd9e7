"""How a call wants its tokens chosen, checked before any work."""

import hashlib
import math
import numbers
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_GREEDY = bytes(20)
_MOST_FACTOR = 1e30  # by which float32 logits can be multiplied or divided


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def check_count(name: str, value: Any) -> None:
    if not _is(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: Iterable[str] = ()

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens)
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        for name, value in (("temperature", self.temperature), ("top_p", self.top_p)):
            if not _is(value, numbers.Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite, and 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and not _is(self.seed, numbers.Integral):
            raise TypeError(f"seed must be a whole number or None, not {self.seed!r}")
        is_one = isinstance(self.stop, str) or not isinstance(self.stop, Iterable)
        stop = () if self.stop is None else (self.stop,) if is_one else tuple(self.stop)
        if not all(isinstance(each, str) for each in stop):
            raise TypeError(f"stop must hold strings, not {self.stop!r}")
        if "" in stop:
            raise ValueError("stop holds an empty string, which would end every reply at once")
        object.__setattr__(self, "stop", stop)

    def settings(self, key: bytes, position: int) -> bytes:
        """The sampling kernel's row. The noise follows from the sequence's key and the token's position."""
        if not self.temperature:
            return _GREEDY
        inverse = min(max(1 / self.temperature, 1 / _MOST_FACTOR), _MOST_FACTOR)
        noise = hashlib.blake2b(struct.pack("q", position), digest_size=8, key=key).digest()
        return struct.pack("ffi", inverse, self.top_p, min(self.top_k or 0, 2**31 - 1)) + noise
