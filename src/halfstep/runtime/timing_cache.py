"""Remembers which tactic won for each layer signature on each target, so that a build need not time it again."""

import json
import os
from contextlib import suppress
from pathlib import Path

from halfstep.cache import cache_folder
from halfstep.errors import OutputError, UsageError
from halfstep.files import sole_writer, write_text

FORMAT_VERSION = 1

_PATIENCE_S = 10.0
_MOST_CHOICES = 20_000
"""For each target in the default cache, which keeps the newest."""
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
        with suppress(*(() if self._named else (OSError, OutputError))):
            if not self._named:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if not self._path.is_file():
                    self._path.unlink(missing_ok=True)
            with sole_writer(self._path, _PATIENCE_S):
                everything = self._read()  # Another process may have added its own meanwhile.
                merged = everything.get(self._target, {}) | choices
                everything[self._target] = merged if self._named else dict(list(merged.items())[-_MOST_CHOICES:])
                text = json.dumps({"format_version": FORMAT_VERSION, "targets": everything}, indent=1)
                write_text(self._path, text)

    def _read(self) -> _Choices:
        try:
            text = self._path.read_bytes() if self._named or self._path.is_file() else b""
            return _parse(text) if text.strip() else {}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            if not self._named:
                return {}
            raise UsageError(
                f"{self._path} cannot be read as a Halfstep timing cache ({error}). Name another file, or delete it."
            ) from error


def is_foreign(path: str | os.PathLike[str]) -> bool:
    """Whether the file holds something that is not JSON, as TensorRT's timing cache does."""
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(64).lstrip()[:1] not in (b"", b"{")
    return False


def _parse(text: bytes) -> _Choices:
    saved = json.loads(text)
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"its format version {saved['format_version']} is from a newer Halfstep")
    return {target: {key: str(tactic) for key, tactic in each.items()} for target, each in saved["targets"].items()}
