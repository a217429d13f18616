"""Made-up inputs that suit what the model does with each, and the search for some that it accepts."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from halfstep.backends.overflow import overflow_ignored
from halfstep.errors import DataError
from halfstep.ir.feeds import check_shape
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred
from halfstep.runtime.engine import Engine
from halfstep.runtime.flow.runner import loops_limited
from halfstep.runtime.introspect import file_of

_A_FEW = 4
_MOST_GUESSES = 96
_MOST_FILLERS = 8
_SIZES = (2, 16, 64, 256, 512, 1024)
_ROOMY_SIZE = 16
_LARGEST_GROWN_INPUT = 1 << 22


def synthetic_feed(graph: Graph, shapes: Mapping[str, Shape], seed: int, filler: int = 1) -> dict[str, np.ndarray]:
    """An integer of unknown use is `filler`. 1 is most often a valid mask, length or index."""
    if unknown := [spec.name for spec in graph.inputs if spec.name not in shapes]:
        raise DataError(f"The model does not say what shape the input '{unknown[0]}' has. Give it with --shapes.")
    maker = _Maker(graph, shapes, np.random.default_rng(seed), filler)
    return {spec.name: np.asarray(maker.values(spec)).astype(spec.dtype) for spec in graph.inputs}


def _uses(graph: Graph, tensor: str) -> Iterator[tuple[Node, int]]:
    """The nodes that get the tensor's values, however they were rearranged, and as which input."""
    for node in graph.consumers.get(tensor, ()):
        if node.op == "Concat" or ((op_of(node).is_view or node.op in ("Cast", "Expand")) and node.inputs[0] == tensor):
            yield from _uses(graph, node.outputs[0])
        yield from ((node, position) for position, name in enumerate(node.inputs) if name == tensor)


class _Maker:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], rng: np.random.Generator, filler: int) -> None:
        self._graph, self._shapes, self._rng, self._filler = graph, shapes, rng, filler

    def values(self, spec: TensorSpec) -> np.ndarray:
        shape = self._shapes[spec.name]
        if spec.dtype.kind in "OSU":
            return np.full(shape, "text")
        if spec.dtype.kind == "b":
            return np.ones(shape)
        if spec.value_range:
            return np.resize(spec.value_range.usual, shape)
        readers = list(_uses(self._graph, spec.name))
        for node, position in readers:
            if (setting := self._setting(node, position, math.prod(shape))) is not None:
                return np.resize(setting, shape)
        if spec.dtype.kind not in "iu":  # Positive, so that a root or a logarithm is safe.
            return self._rng.uniform(0.01, 1.0, shape) * max(self._quantised_ranges(readers), default=1)
        limits = np.iinfo(spec.dtype)
        if sizes := [size for node, position in readers if position == 1 for size in self._indexed_sizes(node)]:
            return self._rng.integers(0, max(min(*sizes, limits.max + 1), 1), shape)
        is_image = spec.dtype.itemsize == 1 and len(shape) > 2
        return self._rng.integers(limits.min, limits.max + 1, shape) if is_image else np.full(shape, self._filler)

    @cached_property
    def _inferred(self) -> Inferred:
        return infer(self._graph, self._shapes)

    def _data_shape(self, node: Node) -> Shape:
        """Empty if it is not known."""
        if node.inputs[0] in self._graph.constants:
            return self._graph.constants[node.inputs[0]].shape
        known = self._inferred.types.get(node.inputs[0])
        return known.shape if known else ()

    def _setting(self, node: Node, position: int, count: int) -> Shape | None:
        """`count` values for an input that gives sizes or bounds, where not just any will do."""
        match node.op, position:
            case ("Slice", 1) | ("Range", 0):
                return (0,)
            case "Range", 1:
                return (_A_FEW,)
            case "Resize", 2:
                return (1,)
            case "Slice", 2 if data := self._data_shape(node):
                return (max(data),)
            case "Resize", 3 if data := self._data_shape(node):
                return data[-count:]
            case "Reshape", 1 if (data := self._data_shape(node)) and self._length(node.inputs[1]) == count:
                return (*(*data, *[1] * count)[: count - 1], math.prod(data[count - 1 :]))
            case "Split", 1 if data := self._data_shape(node):
                return tuple(map(len, np.array_split(range(data[node.attributes.get("axis", 0)]), count)))
        return None

    def _length(self, tensor: str) -> int | None:
        known = self._inferred.types.get(tensor)
        return math.prod(known.shape) if known else None

    def _indexed_sizes(self, node: Node) -> Shape:
        if node.op not in ("Gather", "GatherElements") or not (data := self._data_shape(node)):
            return ()
        return (data[node.attributes.get("axis", 0)],)

    def _quantised_ranges(self, readers: list[tuple[Node, int]]) -> Iterator[float]:
        """Values far below an INT8 range would all round to zero, and values far above it would all be clipped."""
        for node, position in readers:
            if node.op == "QuantizeLinear" and position == 0:
                scale, zero = (self._graph.constants.get(name) for name in (*node.inputs, "")[1:3])
                if scale is not None and zero is not None and zero.dtype.kind in "iu":
                    steps = np.iinfo(zero.dtype).max - zero.astype(np.int64)
                    yield float(np.max(np.maximum(steps, 1) * scale.astype(np.float64)))


@overflow_ignored()
@loops_limited()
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
        for node, position in _uses(graph, name)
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
                check_shape(spec, other[spec.name])
            except DataError:
                return None
    return other if other != shapes and max(map(math.prod, other.values())) <= _LARGEST_GROWN_INPUT else None
