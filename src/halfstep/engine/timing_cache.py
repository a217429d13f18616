"""Remembers which tactic won for each layer signature on each target, so that a build need not time it again."""

import json
import os
from contextlib import suppress
from pathlib import Path

from halfstep.errors import OutputError, UsageError
from halfstep.files import atomic_write, cache_folder

FORMAT_VERSION = 1

_Choices = dict[str, dict[str, str]]


class TimingCache:
    """A file that the user named must be readable and writable. The default one is only ever a help."""

    def __init__(self, path: str | os.PathLike[str] | None, target: str) -> None:
        self._named = path is not None
        self._path = cache_folder() / "timing.json" if path is None else Path(path)
        self._target = target
        self.choices = self._read().get(target, {})

    def add(self, choices: dict[str, str]) -> None:
        self.choices |= choices
        everything = self._read()  # Another process may have added its own meanwhile.
        everything[self._target] = everything.get(self._target, {}) | choices
        with suppress(*(() if self._named else (OSError, OutputError))):
            if not self._named:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(json.dumps({"format_version": FORMAT_VERSION, "targets": everything}, indent=1).encode())

    def _read(self) -> _Choices:
        try:
            text = self._path.read_bytes()
            return _parse(text) if text.strip() else {}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            if not self._named:
                return {}
            raise UsageError(
                f"{self._path} cannot be read as a Halfstep timing cache ({error}). Name another file, or delete it."
            ) from error


def _parse(text: bytes) -> _Choices:
    saved = json.loads(text)
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"its format version {saved['format_version']} is from a newer Halfstep")
    return {target: {key: str(tactic) for key, tactic in each.items()} for target, each in saved["targets"].items()}
