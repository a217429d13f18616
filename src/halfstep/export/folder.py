"""The folder that an export fills. It gets all its files or none, and nothing in it is ever replaced."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from halfstep.errors import OutputError
from halfstep.overwrites import FilePath


def claim_folder(path: FilePath) -> None:
    """Before any long work. The user names the folder and none of its files, so it must be new or empty."""
    folder = Path(os.path.realpath(path))
    with _as_output_error(path):
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        if not nearest.is_dir():
            raise OutputError(f"Cannot write {path}: {nearest} is a file, and this format needs a folder.")
        if nearest == folder and any(folder.iterdir()):
            raise OutputError(f"Cannot write {path}: the folder is not empty. Remove it, or choose another.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise OutputError(f"Cannot write {path}: {nearest} is read-only. Choose another path.")


@contextmanager
def new_folder(path: FilePath) -> Iterator[Path]:
    """A hidden folder to fill, whose contents go to `path` if nothing is raised."""
    claim_folder(path)
    folder = Path(os.path.realpath(path))
    with _as_output_error(path), ExitStack() as undo:
        for parent in reversed([each for each in folder.parents if not each.exists()]):
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
        is_kept = folder.exists()  # It may be a mount, or a shell's working folder.
        staging = (folder if is_kept else folder.parent) / f".{folder.name[:50]}.{secrets.token_hex(4)}.halfstep-export"
        staging.mkdir()
        undo.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging
        if is_kept:
            for entry in sorted(staging.iterdir()):
                undo.callback(entry.rename(folder / entry.name).rename, entry)
            staging.rmdir()
        else:
            staging.rename(folder)
        undo.pop_all()


def files_in(folder: FilePath) -> tuple[str, ...]:
    """Relative to the folder."""
    return tuple(sorted(str(each.relative_to(folder)) for each in Path(folder).rglob("*") if each.is_file()))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _as_output_error(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
