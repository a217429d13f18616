"""Tensors whose observed range lacks a branch that never fired in calibration."""

from collections.abc import Iterator, Mapping

from halfstep.ir.graph import Node
from halfstep.ops.op import Role
from halfstep.quantize.calibration.statistics import TensorStatistics
from halfstep.quantize.planning.structure import Structure, data_inputs

_KEEP_MAGNITUDES = (Role.ELEMENTWISE, Role.MOVE, Role.AVERAGE)
_RECTIFIERS = ("Relu", "Clip", "ThresholdedRelu")
_JOINS = ("Concat", "Add", "Sub", "Sum", "Max", "Mean")


def branch_ends(structure: Structure) -> list[str]:
    """Rectified tensors that are joined to others. They may have no scale of their own, but are worth observing."""
    graph = structure.graph
    joins = {node for node in graph.nodes if _joins(structure, node)}
    return [
        node.outputs[0]
        for node in graph.nodes
        if node.op in _RECTIFIERS
        and node.outputs[0] in structure.features
        and not joins.isdisjoint(_readers_past_moves(structure, node.outputs[0]))
    ]


def _readers_past_moves(structure: Structure, tensor: str) -> Iterator[Node]:
    for reader in structure.graph.consumers.get(tensor, []):
        yield reader
        if structure.roles[reader] is Role.MOVE and reader.op != "Concat":
            yield from _readers_past_moves(structure, reader.outputs[0])


def _joins(structure: Structure, node: Node) -> bool:
    return node.op in _JOINS and sum(name not in structure.graph.constants for name in node.inputs) > 1


def find_unseen(structure: Structure, observed: Mapping[str, TensorStatistics]) -> dict[str, str]:
    """By tensor: the one that was zero. The doubt ends at the first layer that mixes it with values that were seen."""
    always_zero = {
        name
        for node, layer in structure.weighted.items()
        if _is_silent(observed, structure.layer_of[node].nodes[-1].outputs[0]) and not layer.weight.any()
        for member in structure.layer_of[node].nodes
        for name in member.outputs
    }
    unseen = {name: name for name in observed if _is_silent(observed, name) and name not in always_zero}
    unmixed = set(unseen)
    for node, role in structure.roles.items():
        sources = [name for name in data_inputs(node, role) if name not in structure.graph.constants]
        origin = next((unseen[name] for name in sources if name in unseen), None)
        alone = unmixed.issuperset(sources)
        if origin and (role in _KEEP_MAGNITUDES or (role is Role.WEIGHTED and alone)):
            unseen |= {name: origin for name in node.outputs if name not in unseen}
            unmixed.update(node.outputs if alone else ())
    return {name: origin for name, origin in unseen.items() if name not in observed or observed[name].histogram}


def _is_silent(observed: Mapping[str, TensorStatistics], name: str) -> bool:
    """A range that was imported, and not observed, has no histogram."""
    return name in observed and observed[name].histogram is not None and observed[name].magnitude == 0
