"""Cheap checks of options, made before any long work."""

import math
import numbers
import os
from pathlib import Path

from halfstep.errors import OutputError, UsageError
from halfstep.overwrites import FilePath, reserve_output


def claim_output(path: FilePath | None, purpose: str) -> None:
    """Refuse a path that cannot be written, or that the command reads or writes for another `purpose`."""
    if path is None:
        return
    try:
        problem = _obstacle(Path(os.path.realpath(path)))
    except OSError as error:
        problem = error.strerror
    if problem:
        raise OutputError(f"Cannot write {path}: {problem}. Choose another path.")
    reserve_output(path, purpose)


def check_count(option: str, value: object, least: int = 1) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise UsageError(f"{option} must be a whole number of at least {least}, not {value!r}.")


def check_amount(option: str, value: object, *, zero: bool = True) -> None:
    if value is None:
        return
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and (float(value) > 0 or (zero and value == 0))):
        raise UsageError(f"{option} must be a number {'of 0 or more' if zero else 'above 0'}, not {value!r}.")


def _obstacle(target: Path) -> str | None:
    if target.is_dir():
        return "it is a folder"
    if target.is_char_device() or target.is_fifo():
        return None
    if not target.parent.is_dir():
        return f"the folder {target.parent} does not exist"
    return None if os.access(target.parent, os.W_OK | os.X_OK) else "its folder is read-only"
