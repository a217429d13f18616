"""The cache folder. It is only ever a help: whatever is wrong with it costs time, and nothing else."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from halfstep.errors import OutputError
from halfstep.files import atomic_write, remove_abandoned

_DIGEST_BYTES = 32
_MOST_ENTRIES = 20_000
"""In one folder. Each release compiles its own kernels, so without a limit the old ones would pile up."""


def cache_folder() -> Path:
    """With no home, a path that holds nothing and cannot be made: the working folder is no place to load code from."""
    with suppress(RuntimeError, KeyError):
        if folder := os.environ.get("HALFSTEP_CACHE"):
            return Path(folder).expanduser()
        import platformdirs

        if (usual := platformdirs.user_cache_path("halfstep")).is_absolute():
            return usual
    return Path(os.devnull)


def read_entry(path: Path) -> bytes | None:
    """None if it is absent, damaged, or another entry's."""
    with suppress(OSError):
        stored = path.read_bytes() if path.is_file() else b""
        if stored[:_DIGEST_BYTES] == _digest(path, content := stored[_DIGEST_BYTES:]):
            return content
    return None


def write_entry(path: Path, content: bytes) -> None:
    with suppress(OSError, OutputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _tidy(path.parent, os.getpid())
        if not path.is_file():
            path.unlink(missing_ok=True)  # Writing to a pipe would wait for ever.
        with atomic_write(path, durable=False) as file:
            file.write(_digest(path, content) + content)


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@cache
def _tidy(folder: Path, process: int) -> None:
    """Once in each process that writes there."""
    remove_abandoned(folder)
    with suppress(OSError):
        if len(entries := list(os.scandir(folder))) > _MOST_ENTRIES:
            for entry in sorted(entries, key=lambda each: each.stat().st_mtime)[: -_MOST_ENTRIES // 2]:
                with suppress(OSError):
                    Path(entry).unlink()
