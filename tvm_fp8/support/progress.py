"""Tells a user what a long call is doing."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console


@contextlib.contextmanager
def step(text: str, shown: bool = True) -> Iterator[None]:
    """A spinner on standard error, and then a line with the time taken."""
    console, start = Console(stderr=True, quiet=not shown, markup=False, highlight=False), time.perf_counter()
    with console.status(text):
        yield
    console.print(f"{text}: {time.perf_counter() - start:.1f} s")
