"""The sets of tensors that can be equalised, and that must be equalised together, as a residual stream's must."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.ir.graph import Graph
from halfstep.ops.op import Role
from halfstep.ops.shapes import declared_shapes
from halfstep.quantize.gains import absorbing_layer, carried_inputs, carry, why_gains_stay, written_gains
from halfstep.quantize.planning.structure import Structure, role_of
from halfstep.quantize.weighted import Weighted

_SOURCE_ROLES = (Role.WEIGHTED, Role.NORMALISATION, Role.ELEMENTWISE)


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    channels: Mapping[str, np.ndarray]
    """By tensor, shaped to broadcast over it: a number for each channel. Those with one number have one gain."""
    sources: Sequence[str]
    readers: Mapping[str, Sequence[Weighted]]
    """By tensor."""
    folds: bool
    """Whether each source has weights that can take its gains. After a SiLU, they take a multiplication."""


def channel_groups(structure: Structure) -> list[ChannelGroup]:
    """Those outside bodies. In an exported model, a tensor whose gains are a node already gets no more."""
    graph = structure.model
    shapes, equalised = declared_shapes(graph), {node.outputs[0] for node in written_gains(graph)}
    groups = []
    for tensors in _connected(graph):
        if not (structure.features.issuperset(tensors) and equalised.isdisjoint(tensors)):
            continue
        sources = [name for name in tensors if not carried_inputs(graph, graph.producers[name])]
        if not all(_can_be_source(graph, name) for name in sources):
            continue
        for is_map in (True, False):
            channels = _numbered(graph, tensors, {name: shapes.get(name) or () for name in sources}, is_map)
            if channels and (readers := _readers(graph, channels)):
                groups.append(ChannelGroup(channels, sources, readers, all(_folds(graph, name) for name in sources)))
                break
    return groups


def _connected(graph: Graph) -> Iterator[list[str]]:
    """Tensors that hand their gains on to each other, in the graph's order."""
    sets: dict[str, set[str]] = {}
    for node in graph.nodes:
        if inputs := carried_inputs(graph, node):
            outputs = node.outputs if node.op == "Split" else node.outputs[:1]
            merged = set[str]().union(*(sets.get(name, {name}) for name in (*inputs, *outputs)))
            sets |= dict.fromkeys(merged, merged)
    places = {name: place for place, name in enumerate(graph.producers)}
    seen: set[str] = set()
    for name in (name for name in graph.producers if name not in seen):
        seen |= (tensors := sets.get(name, {name}))
        if tensors <= places.keys():
            yield sorted(tensors, key=places.__getitem__)


def _can_be_source(graph: Graph, tensor: str) -> bool:
    node = graph.producers[tensor]
    return len(node.outputs) == 1 and role_of(graph, node) in _SOURCE_ROLES


def _numbered(
    graph: Graph, tensors: Sequence[str], sources: Mapping[str, Sequence[object]], is_map: bool
) -> dict[str, np.ndarray] | None:
    """The channels are on axis 1 of the sources' shapes if `is_map`, and otherwise on the last."""
    numbers: dict[str, np.ndarray] = {}
    total, summed = 0, list[tuple[str, str]]()
    for tensor in tensors:
        node = graph.producers[tensor]
        if (shape := sources.get(tensor)) is not None:
            count = shape[1 if is_map else -1] if len(shape) > (2 if is_map else 0) else None
            if not isinstance(count, int) or not count:
                return None
            numbers[tensor] = np.arange(total, total := total + count).reshape(-1, *[1] * (len(shape) - 2) * is_map)
        elif tensor not in numbers:
            if not (results := carry(graph, node, numbers)):
                return None
            numbers |= results
            summed += [(other, tensor) for other in carried_inputs(graph, node)[1:] if node.op != "Concat"]
    numbers = _identified(numbers, total, summed)
    return None if why_gains_stay(graph, numbers) else numbers


def _identified(numbers: dict[str, np.ndarray], count: int, pairs: Sequence[tuple[str, str]]) -> dict[str, np.ndarray]:
    """With the same numbers for the channels of each pair of tensors."""
    final = np.arange(count)
    for one, other in pairs:
        renumbered = np.arange(count)
        renumbered[final[numbers[one]]] = final[numbers[other]]
        final = renumbered[final]
    return {tensor: final[each] for tensor, each in numbers.items()}


def _readers(graph: Graph, channels: Mapping[str, np.ndarray]) -> dict[str, list[Weighted]]:
    readers: dict[str, list[Weighted]] = {}
    for tensor, numbers in channels.items():
        for node in graph.consumers.get(tensor, ()):
            if layer := absorbing_layer(graph, node, tensor, numbers):
                readers.setdefault(tensor, []).append(layer)
    return readers


def _folds(graph: Graph, tensor: str) -> bool:
    """A MatMul's bias is a node of its own."""
    node = graph.producers.get(tensor)
    if node and node.op == "Add":
        return all(name in graph.constants or _folds(graph, name) for name in node.inputs)
    return node is not None and (role_of(graph, node) is Role.WEIGHTED or node.op == "LayerNormalization")
