"""The search for made-up inputs that a model accepts: other integers first, and then other sizes."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import DataError
from halfstep.ir.feeds import check_shape
from halfstep.ir.graph import Feed, Graph, Shape
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.synthetic_inputs import synthetic_feed, uses

_MOST_GUESSES = 96
_MOST_FILLERS = 8
_SIZES = (2, 16, 64, 256, 512, 1024)
_ROOMY_SIZE = 16
_LARGEST_GROWN_INPUT = 1 << 22


@overflow_ignored()
def accepted_feed(
    engine: Engine, shapes: Mapping[str, Shape], seed: int, fixed: Collection[str] = (), roomy: bool = False
) -> tuple[Feed, dict[str, Any]]:
    """The first guess that the engine runs on, and its outputs. If there is none, the first refusal is raised.

    With `roomy`, a free size of 1 other than the batch is first made larger: attention over one token shows nothing.
    """
    graph, refusals = file_of(engine).graph, []
    if roomy and (larger := _with_room(graph, shapes, fixed)):
        with suppress(DataError):
            return (first := synthetic_feed(graph, larger, seed)), engine.run(first)
    for feed in guessed_feeds(graph, shapes, seed, fixed):
        try:
            return feed, engine.run(feed)
        except DataError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def guessed_feeds(graph: Graph, shapes: Mapping[str, Shape], seed: int, fixed: Collection[str] = ()) -> Iterator[Feed]:
    """The likeliest first. The inputs named in `fixed` keep their shapes."""

    def guesses() -> Iterator[Feed]:
        yield from _filled(graph, shapes, seed)
        for other in _resized(graph, shapes, fixed):
            with suppress(DataError):
                yield from _filled(graph, other, seed)

    return islice(guesses(), _MOST_GUESSES)


def _filled(graph: Graph, shapes: Mapping[str, Shape], seed: int) -> Iterator[Feed]:
    """An integer of unknown use may be an index, a code that the model tests for, or the size of another input."""
    yield (first := synthetic_feed(graph, shapes, seed))
    integers = [spec.name for spec in graph.inputs if spec.dtype.kind in "iu"]
    codes = [
        int(code.item())
        for name in integers
        for node, position in uses(graph, name)
        if node.op == "Equal" and (code := graph.constants.get(node.inputs[1 - position])) is not None
        if code.size == 1 and code.dtype.kind in "iu"
    ]
    sizes = [size for shape in shapes.values() for size in reversed(shape)]
    for filler in list(dict.fromkeys([1, 0, *codes, *sizes]))[1:_MOST_FILLERS] if integers else ():
        feed = synthetic_feed(graph, shapes, seed, filler)
        if any((feed[name] != first[name]).any() for name in integers):
            yield feed


def _resized(graph: Graph, shapes: Mapping[str, Shape], fixed: Collection[str]) -> Iterator[dict[str, Shape]]:
    """The inner free dimensions at one size, then each alone, and then the batch too."""
    inner, leading = _free_dimensions(graph, fixed)
    groups = dict.fromkeys([inner, *((dimension,) for dimension in inner), inner + leading])
    return filter(None, (_with_size(graph, shapes, group, size) for size in _SIZES for group in groups))


def _with_room(graph: Graph, shapes: Mapping[str, Shape], fixed: Collection[str]) -> dict[str, Shape] | None:
    sizes = {d: n for spec in graph.inputs for d, n in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)}
    return _with_size(graph, shapes, [d for d in _free_dimensions(graph, fixed)[0] if sizes[d] == 1], _ROOMY_SIZE)


def _free_dimensions(graph: Graph, fixed: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that lead no input, and those that do."""
    held = {dimension for spec in graph.inputs if spec.name in fixed for dimension in spec.shape or ()}
    free = dict.fromkeys(d for spec in graph.inputs for d in spec.shape or () if isinstance(d, str) and d not in held)
    leading = {spec.shape[0] for spec in graph.inputs if spec.shape}
    return tuple(d for d in free if d not in leading), tuple(d for d in free if d in leading)


def _with_size(
    graph: Graph, shapes: Mapping[str, Shape], dimensions: Collection[str], size: int
) -> dict[str, Shape] | None:
    """None if that changes nothing, is too large, or lies outside the engine's range."""
    other = dict(shapes)
    for spec in graph.inputs:
        if spec.shape:
            pairs = zip(spec.shape, shapes[spec.name], strict=True)
            other[spec.name] = tuple(size if dimension in dimensions else old for dimension, old in pairs)
            try:
                check_shape(spec, other[spec.name], {})
            except DataError:
                return None
    return other if other != shapes and max(map(math.prod, other.values())) <= _LARGEST_GROWN_INPUT else None
