"""Reading text, and writing so that readers see the old file or folder or the new one, whole."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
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
    """Against another `writer`. The lock ends with its process, even after a kill."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another {writer} is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def written_on_exit(path: Path, content: bytes | Iterable[bytes]) -> Iterator[None]:
    """The content is on the disk before the block, and takes the file's place after it."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            for piece in [content] if isinstance(content, bytes) else content:
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        yield
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    with written_on_exit(path, content):
        pass


@contextlib.contextmanager
def folder_written_atomically(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill. A kill between the two renames leaves the earlier one under a hidden name."""
    folder = folder.resolve()
    draft, earlier = (
        folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.{end}") for end in ("partial", "earlier")
    )
    try:
        draft.mkdir(parents=True)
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
        for leftover in (draft, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
