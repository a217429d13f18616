"""A command as the user typed it, and other commands made from it, written so that a shell takes them as they are."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from halfstep.arguments.declaration import Option, declaration_of, flag_of, keywords_of
from halfstep.arguments.options import (
    BenchOptions,
    BuildOptions,
    DiffOptions,
    EvalOptions,
    InspectOptions,
    OptimizeOptions,
    ReproOptions,
    RunOptions,
    TargetOptions,
    TaskOptions,
)

_OPTIONS_OF: dict[str, type] = {
    "bench": BenchOptions,
    "build": BuildOptions,
    "diff": DiffOptions,
    "eval": EvalOptions,
    "inspect": InspectOptions,
    "optimize": OptimizeOptions,
    "repro": ReproOptions,
    "run": RunOptions,
    "verify": InspectOptions,
}
_TO_READ_THE_MODEL = {"outputs", "weights"}
_TO_RUN = keywords_of(TargetOptions).keys() - _TO_READ_THE_MODEL
_TO_READ_DATA = {*keywords_of(TaskOptions), "labels", "batch"}
_SHORT_FLAGS = {"output": "-o", "plugins": "--plugin"}


@dataclass(frozen=True)
class CommandLine:
    name: str
    operands: tuple[str, ...]
    options: Mapping[str, Any]
    """By keyword, without those that are at their default."""
    program: tuple[str, ...] = ("halfstep",)
    """As the user's shell finds it."""

    def again(self, **changes: Any) -> Self:
        """The same command with these options. None leaves one out."""
        return replace(
            self, options={key: value for key, value in {**self.options, **changes}.items() if value is not None}
        )

    def then(self, name: str, *operands: str, **options: Any) -> Self:
        """Another command, with those of this one's options that it needs to run the same way on the same data."""
        carried = _TO_RUN | (_TO_READ_DATA if any(map(options.get, ("data", "input", "plan"))) else set())
        carried |= _TO_READ_THE_MODEL if self.operands[0] in operands else set()
        taken = keywords_of(_OPTIONS_OF[name]).keys() if name in _OPTIONS_OF else {"plugins"}
        kept = {key: value for key, value in self.options.items() if key in carried and key in taken}
        given = {key: value for key, value in options.items() if value is not None}
        return replace(self, name=name, operands=operands, options=given | kept | given)

    def __str__(self) -> str:
        operands = (f"./{each}" if each.startswith("-") else each for each in self.operands)
        flags = (word for key, value in self.options.items() for word in _flag_words(key, value))
        return " ".join(map(quoted, (*self.program, self.name, *operands, *flags)))


def _flag_words(keyword: str, value: object) -> Iterator[str]:
    flag = _SHORT_FLAGS.get(keyword) or flag_of(keyword)
    if isinstance(value, bool):
        yield flag if value else _negation(keyword)
        return
    for each in value if isinstance(value, list | tuple) else [value]:
        yield from (flag, str(each).removesuffix(".0") if isinstance(each, float) else str(each))


def _negation(keyword: str) -> str:
    declared = declaration_of(keywords_of(EvalOptions)[keyword])
    assert isinstance(declared, Option)
    return declared.flags.partition("/")[2]


def quoted(word: str) -> str:
    """Control characters are never printed, so they take the shell's own escapes."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        char if char.isprintable() and char not in "\\'" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(escaped)}'"


def unused_path(like: str, ending: str) -> str:
    """A name in the working folder, after the file `like`, that a pasted command can write without loss."""
    stem = Path(like).stem.removesuffix(".engine")
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{ending}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
