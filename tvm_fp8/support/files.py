"""Reading text, and writing so that readers see the old file or folder or the new one, whole."""

import contextlib
import fcntl
import functools
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def read_utf8(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text: save it as UTF-8 ({error.reason} at byte {error.start})"
        ) from error


def check_folder(folder: Path) -> None:
    """Refuses a path at which no folder can be."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot save to {folder}: {existing} is a file")


@contextlib.contextmanager
def locked(folder: Path, writer: str) -> Iterator[None]:
    """Locks the folder against another `writer`. The lock ends with its process, even after a kill."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another {writer} is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


def _hidden(path: Path, end: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.{end}")


def _all_hidden(path: Path, end: str) -> list[Path]:
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.{end}"))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def draft_of(path: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A hidden file or folder beside `path`, locked while in use. A draft with no lock was left by a kill."""
    for leftover in _all_hidden(path, "partial"):
        with contextlib.suppress(OSError), locked(leftover, "process"):
            _remove(leftover)
    with contextlib.ExitStack() as stack:
        while True:
            create(draft := _hidden(path, "partial"))
            stack.callback(_remove, draft)
            try:
                stack.enter_context(locked(draft, "process"))
            except BlockingIOError:
                continue  # another writer took it for a leftover before it was locked
            except OSError:
                pass  # where the file system has no locks, nobody removes a draft
            if draft.exists():
                break
        yield draft


@contextlib.contextmanager
def written_on_exit(path: Path, content: bytes | Iterable[bytes]) -> Iterator[None]:
    """The content is on the disk before the block, and takes the file's place after it."""
    try:
        with draft_of(path, functools.partial(Path.touch, exist_ok=False)) as draft:
            with draft.open("wb") as file:
                for piece in [content] if isinstance(content, bytes) else content:
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
            yield
            draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    with written_on_exit(path, content):
        pass


@contextlib.contextmanager
def folder_written_atomically(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill. A kill between the two renames leaves the earlier one under a hidden name."""
    folder = folder.resolve()
    earlier = _hidden(folder, "earlier")
    try:
        with draft_of(folder, functools.partial(Path.mkdir, parents=True)) as draft:
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            if folder.exists():
                folder.rename(earlier)
            draft.rename(folder)
    except OSError as error:
        raise OSError(f"{folder} was not written: {error}") from error
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
    for replaced in _all_hidden(folder, "earlier"):
        _remove(replaced)
