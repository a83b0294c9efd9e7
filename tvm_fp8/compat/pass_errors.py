"""TVM buries the message of an error in a pass under a listing of the whole module."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def without_listing(pass_name: str) -> Iterator[None]:
    """For the ValueErrors of one pass of ours, which name their own cause."""
    try:
        yield
    except ValueError as error:
        error.args = (str(error).partition(f"\n\nError in pass: {pass_name}\n")[0],)
        raise
