"""The places where B rounds a tensor of A's, as functions that can be tried on A's values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from halfstep.diagnose.diff.alignment import Pair, names_in_a, only_converts
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.quantization import parse_qdq
from halfstep.layers.tensor import F32
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred
from halfstep.quantize.formats.base import Format
from halfstep.quantize.formats.table import HALVES, format_of_type

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Where")


@dataclass(frozen=True, eq=False)
class Rounding:
    tensor: str
    """Its name in A."""
    nodes: tuple[str, ...]
    """The user's nodes on both sides of it, which must all be wide for the rounding to go."""
    neighbours: frozenset[Node]
    """The same, among B's nodes."""
    readers: tuple[str, ...]
    """The user's nodes after it. In a plan of ours, widening them is enough."""
    dtype: np.dtype
    scale: np.ndarray | None = None
    zero_point: np.ndarray | int = 0
    constant: np.ndarray | None = None
    """What B holds, if the tensor is a constant."""

    @property
    def format(self) -> Format:
        return format_of_type(self.dtype)

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value that survive."""
        low, high = (np.array(level, F32) - self.zero_point for level in self.format.levels(self.dtype))
        return (low, high) if self.scale is None else (low * self.scale, high * self.scale)

    def apply(self, values: np.ndarray) -> np.ndarray:
        if self.constant is not None:
            return self.constant
        if self.scale is None:
            return values.astype(self.dtype).astype(F32)
        stored = self.format.quantize(self.clip(values) / self.scale, self.dtype, self.zero_point)
        return (stored.astype(F32) - self.zero_point) * self.scale

    def clip(self, values: np.ndarray) -> np.ndarray:
        low, high = self.limits
        return np.fmax(np.fmin(values, high), low)


def find_roundings(pair: Pair, shapes: Mapping[str, Shape]) -> list[Rounding]:
    in_a = infer(pair.graph_a, shapes)
    in_b = infer(pair.graph_b, pair.shapes_for_b(shapes))
    found: dict[tuple, Rounding] = {}
    for rounding in (*_of_activations(pair, in_b), *_of_constants(pair, in_a, in_b)):
        known = in_a.types.get(rounding.tensor)
        if known and known.dtype == F32 and 0 not in known.shape:
            scale = None if rounding.scale is None else rounding.scale.tobytes()
            found.setdefault((rounding.tensor, rounding.dtype, scale), rounding)
    return list(found.values())


def _of_activations(pair: Pair, inferred: Inferred) -> Iterator[Rounding]:
    graph = pair.graph_b
    for name, node in graph.producers.items():
        meaning = pair.meanings_b.get(name)
        if meaning is None or name not in inferred.types:
            continue
        dtype, shape = inferred.types[name]
        encoding = _encoding(node, inferred, len(shape), pair.factor_to_a(meaning))
        if encoding or _is_half(dtype):
            yield Rounding(*_place(pair, meaning.original, name), *(encoding or (dtype,)))


def _of_constants(pair: Pair, in_a: Inferred, in_b: Inferred) -> Iterator[Rounding]:
    """Masks, guards and biases. A weight cannot be swapped at run time, so it is judged with its layer."""
    twins = {(node.name, node.op): node for node in pair.graph_a.nodes if node.op in _ARITHMETIC}
    for node in pair.graph_b.nodes:
        twin = twins.get((node.name, node.op))
        for ours, theirs in zip(node.inputs, twin.inputs if twin else (), strict=False):
            held, right = in_b.values.get(ours), in_a.values.get(theirs)
            if held is None or right is None or held.shape != right.shape or np.array_equal(held, right):
                continue
            writer = pair.graph_b.producers.get(ours)
            encoding = writer and _encoding(writer, in_b, held.ndim)
            if encoding or _is_half(held.dtype):
                dtype, scale, zero_point = encoding or (held.dtype, None, 0)
                yield Rounding(*_place(pair, theirs, ours), dtype, scale, zero_point, held.astype(F32))


def _encoding(
    node: Node, inferred: Inferred, rank: int, factor: np.ndarray | float = 1
) -> tuple[np.dtype, np.ndarray, np.ndarray] | None:
    """The type, step and zero point of a Q or DQ in one of our formats, if its scale is fixed."""
    qdq = parse_qdq(node, inferred.values, inferred.dtypes)
    if not qdq or qdq.dtype is None or not format_of_type(qdq.dtype).has_scales or not (found := qdq.broadcast(rank)):
        return None
    scale, zero_point = found
    return qdq.dtype, np.asarray(scale * factor), zero_point


def _is_half(dtype: np.dtype) -> bool:
    return format_of_type(dtype).name in HALVES


def _place(pair: Pair, theirs: str, ours: str) -> tuple[str, tuple[str, ...], frozenset[Node], tuple[str, ...]]:
    a, neighbours = pair.graph_a, _around(pair.graph_b, ours)
    nodes = names_in_a(a, pair.twins(neighbours) + _around(a, theirs))
    return theirs, nodes, frozenset(neighbours), names_in_a(a, _readers(a, theirs))


def _around(graph: Graph, tensor: str) -> list[Node]:
    """The node that computes the tensor's values and those that use them, looking past conversions."""
    writer = graph.producers.get(tensor)
    while writer and _is_plumbing(writer):
        writer = graph.producers.get(writer.inputs[0])
    return ([writer] if writer else []) + list(_readers(graph, tensor))


def _readers(graph: Graph, tensor: str) -> Iterator[Node]:
    for node in graph.consumers.get(tensor, ()):
        if _is_plumbing(node) and node.inputs[0] == tensor:
            yield from _readers(graph, node.outputs[0])
        elif not op_of(node).reads_only_shapes:
            yield node


def _is_plumbing(node: Node) -> bool:
    return not node.user_names or only_converts(node)
