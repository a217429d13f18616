"""Options that several functions share, and their text forms."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

from halfstep.arguments.checks import FilePath, claim_output
from halfstep.backends.dla.options import DEVICE as DLA
from halfstep.backends.dla.options import DlaOptions
from halfstep.errors import UsageError
from halfstep.frontend.detect import with_import_options
from halfstep.ir.graph import Shape
from halfstep.overwrites import reserve_output
from halfstep.runtime.target import Target

Shapes = Mapping[str, Sequence[int]] | str | Sequence[str]
LayerPrecision = Mapping[str, str] | str | Sequence[str]

_NAMED_SHAPE = re.compile(r"\s*(.+?):(\d+(?:[xX]\d+)*)\s*(?:,|$)", re.ASCII)
"""The shape follows the last colon, since names such as `input:0` hold colons too."""

_DLA_FIELDS = {
    "dla": "chip",
    "dla_arithmetic": "arithmetic",
    "dla_max_batch": "max_batch",
    "allow_gpu_fallback": "gpu_fallback",
}


class TargetOptions(TypedDict, total=False):
    timing_cache: FilePath | None
    min_segment_size: int
    no_fallback: bool
    dla: str | None
    dla_arithmetic: str | None
    dla_max_batch: int | None
    allow_gpu_fallback: bool | None
    outputs: str | Sequence[str] | None
    weights: FilePath | None


class Options(TargetOptions, total=False):
    """The target's options, and those that override a task's preprocessing."""

    resize: int | Sequence[int] | str | None
    crop: int | Sequence[int] | str | None
    letterbox: bool | None
    mean: float | Sequence[float] | str | None
    std: float | Sequence[float] | str | None
    channel_order: str | None
    layout: str | None


def make_target(
    device: str | None,
    threads: int | None,
    options: TargetOptions,
    known: Any = Options,
    beside: Sequence[str | None] = (),
) -> Target:
    """Also refuses any keyword that the `known` options lack. `beside` are the other devices that the options serve."""
    if unknown := sorted(options.keys() - known.__optional_keys__):
        raise UsageError(f"There is no option {unknown[0]!r}. Check its spelling.")
    cache = options.get("timing_cache")
    if cache is not None:  # One that holds every choice already is only read, so it may be read-only.
        (reserve_output if Path(cache).is_file() else claim_output)(cache, "timing_cache")
    if DLA not in (device, *beside) and (given := [name for name in _DLA_FIELDS if options.get(name)]):
        raise UsageError(f"--{given[0].replace('_', '-')} is for the DLA. Add --device {DLA}.")
    return Target(
        device="cpu" if device is None else device,
        threads=threads,
        timing_cache=None if cache is None else Path(cache),
        min_segment_size=options.get("min_segment_size", 1),
        fallback=not options.get("no_fallback", False),
        dla=with_dla_options(DlaOptions(), options),
    )


def with_dla_options(base: DlaOptions, options: Mapping[str, Any]) -> DlaOptions:
    given = {field: value for name, field in _DLA_FIELDS.items() if (value := options.get(name)) is not None}
    return replace(base, **given)


def told_models(models: Sequence[Any], options: TargetOptions) -> list[Any]:
    """The models, with --outputs and --weights attached to those that are imported from an older format."""
    outputs = tuple(name.strip() for text in _texts(options.get("outputs")) for name in text.split(","))
    return with_import_options(models, outputs, options.get("weights"))


def parse_shapes(option: str, given: Shapes | None) -> dict[str, Shape]:
    low = 0 if option == "--min-shapes" else 1  # An engine may take an empty input, but cannot be tuned on one.
    if not isinstance(given, Mapping):
        given = dict(pair for text in _texts(given) for pair in _shapes_in(option, text))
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
    for text in _texts(given):
        pattern, _, precision = text.rpartition("=")
        if not pattern:
            raise UsageError(f"--layer-precision cannot be {text!r}. Write PATTERN=PRECISION, such as 'head*=fp32'.")
        overrides.pop(pattern, None)  # The last one given wins, so it must come last.
        overrides[pattern] = precision.strip().lower()
    return overrides


def _texts(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else [str(each) for each in given or ()]


def _shapes_in(option: str, text: str) -> Iterable[tuple[str, Shape]]:
    start = 0
    while start < len(text) or not start:
        if not (match := _NAMED_SHAPE.match(text, start)):
            raise UsageError(f"{option} cannot be {text!r}. Write NAME:SHAPE, such as images:1x3x224x224.")
        yield match[1].strip("'\""), tuple(map(int, match[2].lower().split("x")))
        start = match.end()
