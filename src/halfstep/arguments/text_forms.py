"""Options that Python may give as a mapping, and the command line gives as text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from halfstep.arguments.options import LayerPrecision, Shapes
from halfstep.errors import UsageError
from halfstep.ir.graph import Shape

_NAMED_SHAPE = re.compile(r"\s*(.+?):(\d+(?:[xX]\d+)*)\s*(?:,|$)", re.ASCII)
"""The shape follows the last colon, since names such as `input:0` hold colons too."""


def parse_shapes(option: str, given: Shapes | None) -> dict[str, Shape]:
    low = 0 if option == "--min-shapes" else 1  # An engine may take an empty input, but cannot be tuned on one.
    if not isinstance(given, Mapping):
        given = dict(pair for text in texts_of(given) for pair in _shapes_in(option, text))
    for name, shape in given.items():
        if not isinstance(shape, Iterable) or not all(
            isinstance(size, Integral) and int(size) >= low for size in shape
        ):
            raise UsageError(f"{option} gives '{name}' the shape {shape!r}. Give whole numbers of {low} or more.")
    return {name: tuple(map(int, shape)) for name, shape in given.items()}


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


def texts_of(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else [str(each) for each in given or ()]


def _shapes_in(option: str, text: str) -> Iterable[tuple[str, Shape]]:
    start = 0
    while start < len(text) or not start:
        if not (match := _NAMED_SHAPE.match(text, start)):
            raise UsageError(f"{option} cannot be {text!r}. Write NAME:SHAPE, such as images:1x3x224x224.")
        yield match[1].strip("'\""), tuple(map(int, match[2].lower().split("x")))
        start = match.end()
