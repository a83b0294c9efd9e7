"""Spares a long computation Python's full garbage collections."""

import contextlib
import gc
from collections.abc import Iterator

_SELDOM = 1000


@contextlib.contextmanager
def few_full_collections() -> Iterator[None]:
    """Each walks all of torch and transformers. Young objects are still collected as they were."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _SELDOM))
    try:
        yield
    finally:
        if old < _SELDOM:  # or else another thread set it, and will restore it
            gc.set_threshold(young, middle, old)
