"""The kernel cache's folder: where it is, how large it is, and which libraries it drops."""

import contextlib
import os
from pathlib import Path

KEY_DIGITS = 40
_DEFAULT_MEGABYTES = 2000


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm_fp8"
    return Path(os.environ.get("TVM_FP8_CACHE_DIR") or default)


def limit_in_bytes() -> int:
    chosen = os.environ.get("TVM_FP8_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not chosen.isdecimal():
        raise ValueError(f"TVM_FP8_CACHE_MB must be a whole number of megabytes, not {chosen!r}")
    return int(chosen) * 10**6


def libraries(folder: Path) -> dict[Path, int]:
    """The libraries and their sizes, with the most recently used first. Other files are left out."""
    found = {}
    for path in folder.glob(f"{'[0-9a-f]' * KEY_DIGITS}.so"):
        with contextlib.suppress(FileNotFoundError):  # another process has just dropped it
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda each: -found[each].st_mtime_ns)}


def note_use(library: Path) -> None:
    """Access times will not do, since many file systems do not keep them."""
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(library)


def prune(folder: Path, limit: int) -> None:
    """A process that has loaded a library keeps it, and any other builds it again."""
    total = 0
    for path, size in libraries(folder).items():
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()
