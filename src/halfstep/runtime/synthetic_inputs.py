"""Made-up inputs, with values that suit what the model does with each."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.graph import Graph, Node, Shape, TensorSpec
from halfstep.ir.lazy import cached_property
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred

_A_FEW = 4


def synthetic_feed(graph: Graph, shapes: Mapping[str, Shape], seed: int, filler: int = 1) -> dict[str, np.ndarray]:
    """An integer of unknown use is `filler`. 1 is most often a valid mask, length or index."""
    if unknown := [spec.name for spec in graph.inputs if spec.name not in shapes]:
        raise DataError(f"The model does not say what shape the input '{unknown[0]}' has. Give it with --shapes.")
    maker = _Maker(graph, shapes, np.random.default_rng(seed), filler)
    return {spec.name: np.asarray(maker.values(spec)).astype(spec.dtype) for spec in graph.inputs}


def uses(graph: Graph, tensor: str) -> Iterator[tuple[Node, int]]:
    """The nodes that get the tensor's values, however they were rearranged, and as which input."""
    for node in graph.consumers.get(tensor, ()):
        if node.op == "Concat" or ((op_of(node).is_view or node.op in ("Cast", "Expand")) and node.inputs[0] == tensor):
            yield from uses(graph, node.outputs[0])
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
        readers = list(uses(self._graph, spec.name))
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
