"""Compiled libraries on disk, shared by every process of a user.

A library appears by an atomic rename, so processes need no lock: at worst two build the same one.
Each file ends with its own checksum, because loading a damaged library can crash the process.
"""

import contextlib
import contextvars
import functools
import hashlib
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import tvm
from tvm.runtime import Executable, Module
from tvm.target import Target

from ..compat.library_reload import load_once
from ..lowering.targets import is_cuda, on_any_gpu
from ..schedules.core.selection import sm_count
from ..support.files import draft_of
from .cache_folder import KEY_DIGITS, cache_folder, limit_in_bytes, note_use, prune

Loader = Callable[[str], Module]

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_announcement = contextvars.ContextVar("announcement", default="")


@contextlib.contextmanager
def announcing(text: str) -> Iterator[None]:
    """Within it, a library that has to be built logs this first."""
    token = _announcement.set(text)
    try:
        yield
    finally:
        _announcement.reset(token)


@functools.cache
def _compiler_fingerprint() -> str:
    """A hash of TVM's release and all our source. Unlike a glob, the walk follows the link to schedules/."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256((version("apache-tvm") + version("apache-tvm-ffi")).encode())
    paths = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    for source in sorted(path for path in paths if path.suffix == ".py"):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _load(path: Path, load: Loader) -> Module | None:
    if not _is_intact(path):
        return None
    note_use(path)
    try:
        return load_once(path, load)
    except (RuntimeError, ValueError):
        if path.exists():
            raise
    return None  # another process dropped it meanwhile


def _store(executable: Executable, path: Path, load: Loader) -> Module:
    """Gives a loaded copy, which is quicker than generating the code again in memory."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with draft_of(path.with_name("building"), Path.mkdir) as folder:
        draft = folder / path.name
        executable.export_library(str(draft))
        with draft.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
        own = shutil.copy(draft, draft.with_stem("own"))
        draft.replace(path)
        return load(str(own))


def describe_device(target: Target) -> str:
    """All that a library's code depends on."""
    return f"{on_any_gpu(target)} {sm_count() if is_cuda(target) else ''}"


def _path(description: str, target: Target) -> Path:
    key = hashlib.sha256(f"{_compiler_fingerprint()} {describe_device(target)} {description}".encode())
    return cache_folder().absolute() / f"{key.hexdigest()[:KEY_DIGITS]}.so"


def cached(description: str, target: Target) -> Module | None:
    """The library that `description` identifies, if the cache holds it."""
    with contextlib.suppress(RuntimeError, ValueError):  # of which `load_or_build` warns
        return _load(_path(description, target), tvm.runtime.load_module)
    return None


def load_or_build(
    description: str, target: Target, build: Callable[[], Executable], load: Loader = tvm.runtime.load_module
) -> Module:
    """The library that `description` identifies. `build` runs only if the cache does not hold it."""
    path, limit = _path(description, target), limit_in_bytes()
    try:
        if (library := _load(path, load)) is not None:
            return library
    except (RuntimeError, ValueError) as error:
        _warn(path, error)
        return build().jit()
    if announcement := _announcement.get():
        logging.getLogger("tvm_fp8").warning("%s. Later runs will find it in the kernel cache.", announcement)
    executable = build()
    try:
        library = _store(executable, path, load)
    except (OSError, RuntimeError, ValueError) as error:
        _warn(path, error)
        return executable.jit()
    prune(path.parent, limit)
    return library


def _warn(path: Path, error: Exception) -> None:
    cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
    warnings.warn(
        f"kernels cannot be cached in {path.parent} ({cause}), so each process compiles its own. "
        "Caching needs a C compiler, and TVM_FP8_CACHE_DIR to name a writable folder.",
        RuntimeWarning,
        stacklevel=1,
    )
