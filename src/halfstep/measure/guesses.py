"""The search for made-up inputs that a model accepts: other integers first, and then other sizes."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from halfstep.engine.engine import Engine
from halfstep.engine.introspect import file_of
from halfstep.errors import DataError
from halfstep.measure.synthetic import synthetic_feed, uses
from halfstep.model.feeds import check_shape
from halfstep.model.graph import Feed, Graph, Shape

_MOST_GUESSES = 96
_MOST_FILLERS = 8
_SIZES = (2, 16, 64, 256, 512, 1024)
_LARGEST_GROWN_INPUT = 1 << 22


def accepted_feed(
    engine: Engine, shapes: Mapping[str, Shape], seed: int, fixed: Collection[str] = ()
) -> tuple[Feed, dict[str, Any]]:
    """The first guess that the engine runs on, and its outputs. If there is none, the first refusal is raised."""
    refusals = []
    for feed in guessed_feeds(file_of(engine).graph, shapes, seed, fixed):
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
    """The free dimensions after the first at one size, and then each alone. Namesakes change together."""
    held = {dimension for spec in graph.inputs if spec.name in fixed for dimension in spec.shape or ()}
    free = dict.fromkeys(d for spec in graph.inputs for d in spec.shape or () if isinstance(d, str) and d not in held)
    leading = {spec.shape[0] for spec in graph.inputs if spec.shape}
    inner = tuple(dimension for dimension in free if dimension not in leading)
    groups = dict.fromkeys([inner, *((dimension,) for dimension in inner), tuple(free)])
    for size in _SIZES:
        for group in filter(None, groups):
            other = dict(shapes)
            with suppress(DataError):  # It lies outside the engine's range.
                for spec in graph.inputs:
                    pairs = zip(spec.shape or (), shapes[spec.name], strict=False)
                    other[spec.name] = tuple(size if d in group else old for d, old in pairs) or shapes[spec.name]
                    check_shape(spec, other[spec.name], {})
                if other != shapes and max(map(math.prod, other.values())) <= _LARGEST_GROWN_INPUT:
                    yield other
