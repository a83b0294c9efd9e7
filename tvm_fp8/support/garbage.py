"""What a long computation does about the memory that it has finished with."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_SELDOM = 1000
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, and only glibc needs it


def return_freed_memory() -> None:
    """glibc keeps the pages of a freed tensor that lies between two that stay, and seldom reuses them."""
    if _TRIM:
        _TRIM(0)


@contextlib.contextmanager
def few_full_collections() -> Iterator[None]:
    """Makes full collections rare, since each walks all of torch and transformers.

    Young objects are still collected as usual.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _SELDOM))
    try:
        yield
    finally:
        if old < _SELDOM:  # or else another thread set it, and will restore it
            gc.set_threshold(young, middle, old)
