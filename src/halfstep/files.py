"""Atomic writes, and the cache folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from halfstep.errors import OutputError


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete. A durable one is whole after a power cut too."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        if target.is_char_device() or target.is_fifo():  # Renaming over /dev/null would destroy it.
            with target.open("wb") as file:
                yield file
            return
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def cache_folder() -> Path:
    if folder := os.environ.get("HALFSTEP_CACHE"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("halfstep")
