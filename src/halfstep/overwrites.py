"""Keeps a command's outputs off the files that it reads, and off each other.

A command reserves its outputs before it starts, and whatever opens a file notes it. The second of the two raises, so
the refusal comes while the inputs are being read, before any long work.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from halfstep.errors import OutputError

FilePath = str | os.PathLike[str]


@dataclass
class _CommandFiles:
    read: set[str] = field(default_factory=set)
    purposes: dict[str, str] = field(default_factory=dict)
    """What each output is for, by its real path."""
    replaced: list[FilePath] = field(default_factory=list)
    """The outputs that exist already."""
    models: list[str] = field(default_factory=list)


_command: ContextVar[_CommandFiles | None] = ContextVar("command_files", default=None)
_in_user_code = ContextVar("in_user_code", default=False)


@contextmanager
def one_command() -> Iterator[None]:
    """A command that another calls is part of that one. Outside any, nothing is noted or refused."""
    token = _command.set(_command.get() or _CommandFiles())
    try:
        yield
    finally:
        _command.reset(token)


def reserve_output(path: FilePath, purpose: str) -> None:
    if (files := _command.get()) is None or Path(os.path.realpath(path)).is_char_device():
        return
    if files.purposes.setdefault(os.path.realpath(path), purpose) != purpose:
        raise _refusal(path, "for another output")
    if os.path.isfile(path):  # noqa: PTH113, as this one never raises.
        for source in files.read:
            _refuse_same(path, source)
        files.replaced.append(path)


def note_read(*paths: FilePath) -> None:
    """Of files that the command reads, now or later."""
    if (files := _command.get()) is None:
        return
    for source in [os.fspath(path) for path in paths]:
        if source not in files.read:
            for output in files.replaced:
                _refuse_same(output, source)
            files.read.add(source)


def note_model(name: FilePath) -> None:
    """Of a model or engine, by the path or hub name that the user gave."""
    if (files := _command.get()) is not None and os.fspath(name) not in files.models:
        files.models.append(os.fspath(name))


def models_read() -> list[str]:
    return [] if (files := _command.get()) is None else list(files.models)


@contextmanager
def noting_opened_files() -> Iterator[None]:
    """For the user's own code, which may import a module or read a vocabulary that no option names."""
    if (files := _command.get()) is not None and files.replaced:
        _install_audit_hook()
    token = _in_user_code.set(True)
    try:
        yield
    finally:
        _in_user_code.reset(token)


@cache
def _install_audit_hook() -> None:
    """Python cannot remove a hook, so one is added only once there is a file to lose."""

    def note_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _in_user_code.get() and not isinstance(arguments[0], int):
            note_read(path := os.fsdecode(arguments[0]))
            with suppress(ValueError):  # An import opens only the compiled form of a module, if there is one.
                note_read(source_from_cache(path))

    sys.addaudithook(note_open)


def _refuse_same(output: FilePath, source: str) -> None:
    with suppress(OSError, ValueError):
        if Path(output).samefile(source):
            alias = "" if Path(output) == Path(source) else f", under the name {source}"
            raise _refusal(output, f"as an input{alias}")


def _refusal(path: FilePath, use: str) -> OutputError:
    return OutputError(f"Cannot write {path}: this command also uses that file {use}. Choose another path.")
