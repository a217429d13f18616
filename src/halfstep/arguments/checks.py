"""Checks the values of options before any long work, and parses those that the command line gives as text."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from halfstep.errors import OutputError, UsageError
from halfstep.overwrites import FilePath, reserve_output

Shapes = Mapping[str, Sequence[int]] | str | Sequence[str]
LayerPrecision = Mapping[str, str] | str | Sequence[str]
StatePatterns = Mapping[str, str] | str | Sequence[str]

_NAMED_SHAPE = re.compile(r"\s*(.+?):(\d+(?:[xX]\d+)*)\s*(?:,|$)", re.ASCII)
"""The shape follows the last colon, since names such as `input:0` hold colons too."""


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
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise UsageError(f"{option} must be a whole number of at least {least}, not {value!r}.")


def check_amount(option: str, value: object, *, zero: bool = True) -> None:
    if value is None:
        return
    if not (isinstance(value, Real) and math.isfinite(value) and (float(value) > 0 or (zero and value == 0))):
        raise UsageError(f"{option} must be a number {'of 0 or more' if zero else 'above 0'}, not {value!r}.")


def _obstacle(target: Path) -> str | None:
    if target.is_dir():
        return "it is a folder"
    if target.is_char_device() or target.is_fifo():
        return None
    if not target.parent.is_dir():
        return f"the folder {target.parent} does not exist"
    return None if os.access(target.parent, os.W_OK | os.X_OK) else "its folder is read-only"


def parse_shapes(option: str, given: Shapes | None) -> dict[str, tuple[int, ...]]:
    if not isinstance(given, Mapping):
        given = dict(pair for text in texts_of(given) for pair in _shapes_in(option, text))
    for name, shape in given.items():
        if not isinstance(shape, Iterable) or not all(isinstance(size, Integral) and int(size) >= 0 for size in shape):
            raise UsageError(f"{option} gives '{name}' the shape {shape!r}. Give whole numbers of 0 or more.")
    return {name: tuple(map(int, shape)) for name, shape in given.items()}


def shape_options(options: Mapping[str, Any]) -> list[dict[str, tuple[int, ...]]]:
    """--shapes, --min-shapes and --max-shapes. Each is empty if the command lacks it."""
    keys = ("shapes", "min_shapes", "max_shapes")
    return [parse_shapes(f"--{key.replace('_', '-')}", options.get(key)) for key in keys]


def parse_layer_precision(given: LayerPrecision | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        return dict(given)
    overrides: dict[str, str] = {}
    for text in texts_of(given):
        pattern, _, precision = text.rpartition("=")
        if not pattern:
            raise UsageError(f"--layer-precision cannot be {text!r}. Write PATTERN=PRECISION, such as 'head*=fp32'.")
        overrides.pop(pattern, None)  # The last one given wins, so it must come last.
        overrides[pattern] = precision.strip().lower()
    return overrides


def parse_state(given: StatePatterns | None) -> list[tuple[str, str]]:
    """Each pattern for outputs, with that for the inputs that they feed."""
    texts = [f"{output}={name}" for output, name in given.items()] if isinstance(given, Mapping) else texts_of(given)
    for text in texts:
        if text.count("=") != 1:
            raise UsageError(f"--state cannot be {text!r}. Write OUTPUT=INPUT, such as 'present.*=past_key_values.*'.")
    return [(output.strip(), name.strip()) for output, _, name in (text.partition("=") for text in texts)]


def texts_of(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else [str(each) for each in given or ()]


def _shapes_in(option: str, text: str) -> Iterable[tuple[str, tuple[int, ...]]]:
    start = 0
    while start < len(text) or not start:
        if not (match := _NAMED_SHAPE.match(text, start)):
            raise UsageError(f"{option} cannot be {text!r}. Write NAME:SHAPE, such as images:1x3x224x224.")
        yield match[1].strip("'\""), tuple(map(int, match[2].lower().split("x")))
        start = match.end()
