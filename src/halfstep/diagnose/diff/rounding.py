"""The places where B rounds a tensor of A's, as functions that can be tried on A's values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from halfstep.diagnose.diff.alignment import Pair
from halfstep.diagnose.diff.tensor_names import Meaning, names_in_a, only_converts
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.layers.tensor import BF16, BYTES, F8, F16, F32, LARGEST_F8
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred

_HALVES = {F16: "fp16", BF16: "bf16"}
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
    zero_point: np.ndarray | None = None
    constant: np.ndarray | None = None
    """What B holds, if the tensor is a constant."""

    @property
    def precision(self) -> str:
        return "fp8" if self.dtype == F8 else _HALVES.get(self.dtype, "int8")

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value that survive."""
        if self.scale is None or self.zero_point is None:
            largest = np.array(ml_dtypes.finfo(self.dtype).max, F32)
            return -largest, largest
        if self.dtype == F8:
            return -LARGEST_F8 * self.scale, LARGEST_F8 * self.scale
        levels = np.iinfo(self.dtype)
        return (levels.min - self.zero_point) * self.scale, (levels.max - self.zero_point) * self.scale

    def apply(self, values: np.ndarray) -> np.ndarray:
        if self.constant is not None:
            return self.constant
        if self.scale is None:
            return values.astype(self.dtype).astype(F32)
        if self.dtype == F8:
            return (self.clip(values) / self.scale).astype(F8).astype(F32) * self.scale
        return self.clip(np.rint(values / self.scale) * self.scale)

    def clip(self, values: np.ndarray) -> np.ndarray:
        low, high = self.limits
        return np.fmax(np.fmin(values, high), low)


def find_roundings(pair: Pair, shapes: Mapping[str, Shape]) -> list[Rounding]:
    in_a = infer(pair.graph_a, shapes)
    in_b = infer(pair.graph_b, {ours: shapes[theirs] for theirs, ours in pair.inputs.items()})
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
        meaning = pair.names.b.get(name)
        if meaning is None or name not in inferred.types:
            continue
        dtype, shape = inferred.types[name]
        encoding = _encoding(node, inferred, len(shape), meaning)
        if encoding or dtype in _HALVES:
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
            encoding = writer and _encoding(writer, in_b, held.ndim, Meaning(theirs))
            if encoding or held.dtype in _HALVES:
                dtype, scale, zero_point = encoding or (held.dtype, None, None)
                yield Rounding(*_place(pair, theirs, ours), dtype, scale, zero_point, held.astype(F32))


def _encoding(
    node: Node, inferred: Inferred, rank: int, meaning: Meaning
) -> tuple[np.dtype, np.ndarray, np.ndarray] | None:
    """The type, step and zero point of a conversion to or from bytes or FP8 whose scale is fixed."""
    if node.op not in ("QuantizeLinear", "DequantizeLinear") or node.attributes.get("block_size"):
        return None
    narrow = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    dtype, scale = inferred.dtypes.get(narrow), inferred.values.get(node.inputs[1])
    zero_point = inferred.values.get(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(())
    if dtype is None or dtype not in (*BYTES, F8) or scale is None or zero_point is None:
        return None
    trailing = rank - 1 - node.attributes.get("axis", 1) % max(rank, 1)
    scale, zero_point = (
        each.astype(F32).reshape(() if each.size == 1 else (-1, *[1] * trailing)) for each in (scale, zero_point)
    )
    return dtype, np.asarray(scale if meaning.factor is None else scale * meaning.factor), zero_point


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
        elif node.op not in ("Shape", "Size"):
            yield node


def _is_plumbing(node: Node) -> bool:
    return not node.user_names or only_converts(node)
