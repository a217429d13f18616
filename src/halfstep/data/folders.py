"""Lists a data folder, and finds its files in a list that names them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from halfstep.errors import DataError

IMAGE_SUFFIXES = frozenset(".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split())  # noqa: SIM905
UNREAD_IMAGE_SUFFIXES = frozenset({".heic", ".heif", ".jp2", ".jxl"})
ARRAY_SUFFIXES = frozenset({".npz", ".npy"})
_LITTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"})


def list_files(folder: Path) -> list[str]:
    """Relative paths of the files at any depth, without hidden ones."""
    try:
        return [path.relative_to(folder).as_posix() for path in _walk(folder, frozenset())]
    except OSError as error:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from error


def with_suffix(names: Iterable[str], suffixes: frozenset[str]) -> list[str]:
    return [name for name in names if PurePosixPath(name).suffix.lower() in suffixes]


def check_image_formats(folder: Path, files: Iterable[str]) -> None:
    if unread := with_suffix(files, UNREAD_IMAGE_SUFFIXES):
        raise DataError(f"{folder / unread[0]} is in an image format that cannot be read. Convert it to JPEG or PNG.")


def in_order(names: Sequence[str]) -> list[str]:
    """Alphabetical, but by number (2 before 10) if the names differ only in their numbers."""
    if len({re.sub(r"[0-9]+", "0", name.rpartition(".")[0] or name) for name in names}) > 1:
        return sorted(names)
    return sorted(names, key=lambda name: ([int(number) for number in re.findall(r"[0-9]+", name)], name))


def _walk(folder: Path, ancestors: frozenset[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name.lower() in _LITTER:
            continue
        if path.is_dir():
            yield from _walk(path, ancestors | {real})
        else:
            yield path


class FileIndex:
    """Finds a file however a list spells it: more or fewer folders, backslashes, other letter case, no suffix."""

    def __init__(self, files: Iterable[str]) -> None:
        self._exact = set(files)
        self._by_base: dict[str, list[str]] = {}
        for file in self._exact:
            base = path_parts(file)[-1]
            for key in {base, PurePosixPath(base).stem}:
                self._by_base.setdefault(key, []).append(file)

    def __len__(self) -> int:
        return len(self._exact)

    def find(self, spelling: str) -> str | None:
        """None unless just one file fits."""
        if spelling in self._exact:
            return spelling
        *folders, base = path_parts(spelling)
        fitting = [
            file
            for file in self._by_base.get(base, ())
            if all(ours == theirs for ours, theirs in zip(path_parts(file)[-2::-1], folders[::-1], strict=False))
        ]
        return fitting[0] if len(fitting) == 1 else None


def path_parts(path: str) -> list[str]:
    """In one letter case and one Unicode form, whichever slashes it has."""
    parts = re.split(r"[\\/]+", unicodedata.normalize("NFC", path).casefold())
    return [part for part in parts if part != "."] or [""]
