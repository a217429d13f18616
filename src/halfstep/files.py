"""Writes that a kill, a full disk or another writer cannot spoil."""

import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import BinaryIO

from halfstep.errors import OutputError

_PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.halfstep-partial", re.DOTALL)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def check_unnamed(path: str | os.PathLike[str], content: bytes, advice: str) -> None:
    """A file whose name the user did not give may be made, but not changed."""
    with suppress(OSError):
        target = Path(path)
        if not os.path.lexists(path) or (
            target.is_file() and target.stat().st_size == len(content) and target.read_bytes() == content
        ):
            return
    raise OutputError(f"Cannot write {path}: it holds something else, and no option names it. {advice}")


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete.

    A durable one is whole after a power cut too, and first clears its folder of what killed writers left.
    """
    target = Path(os.path.realpath(path))
    try:
        if _is_stream(target):  # Renaming over /dev/null would destroy it.
            with target.open("wb") as file:
                yield file
            return
        if durable:
            remove_abandoned(target.parent)
        with _partial_file(target) as (partial, descriptor):
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            with suppress(OSError):
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode) & 0o777)
            if durable:
                os.fsync(descriptor)
            partial.replace(target)
        if durable:
            with suppress(OSError), _opened(target.parent, os.O_RDONLY) as folder:
                os.fsync(folder)
    except OSError as error:
        advice = "Make room, or choose another path" if error.errno in (ENOSPC, EDQUOT) else "Choose another path"
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. {advice}.") from error


def is_partial(name: str) -> bool:
    return bool(_PARTIAL.fullmatch(name))


def remove_abandoned(folder: Path) -> None:
    """A writer locks its partial file, and the system unlocks it however the writer dies."""
    with suppress(OSError):
        for name in filter(is_partial, os.listdir(folder)):  # noqa: PTH208 - A folder may hold millions.
            with suppress(OSError), _opened(folder / name, os.O_RDWR | os.O_NOFOLLOW) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / name).unlink()


@contextmanager
def sole_writer(path: str | os.PathLike[str], patience_s: float) -> Iterator[None]:
    """Keep others who ask out of `path`. If there are no locks, or another keeps it too long, go on without."""
    from filelock import FileLock  # Loading an engine writes nothing, and is spared its import.

    target = Path(os.path.realpath(path))
    lock = target.with_name(f".{target.name[:50]}.halfstep-lock")
    with ExitStack() as held:
        if not _is_stream(target) and target.parent.is_dir():
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(lock, patience_s, fallback_to_soft=False))
                held.callback(_remove, lock)
        yield


@contextmanager
def _partial_file(target: Path) -> Iterator[tuple[Path, int]]:
    while True:
        partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.halfstep-partial")
        with _opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            try:
                if _claim(descriptor, partial):  # Another's sweep may come between making it and locking it.
                    yield partial, descriptor
                    return
            finally:
                _remove(partial)


def _claim(descriptor: int, path: Path) -> bool:
    """Lock an open file, unless another has it or it is no longer at `path`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:  # This file system has no locks.
        return True


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()
