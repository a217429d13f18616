"""Splits a graph into runs of native nodes and segments for ONNX Runtime, with as few hand-overs as possible."""

import math
from collections.abc import Mapping, Sequence

from halfstep.ir.graph import Node
from halfstep.ops.types import Inferred


def in_phases(nodes: Sequence[Node], foreign: Mapping[Node, str]) -> list[list[Node]]:
    """Even phases are native and odd ones foreign. Each node goes in the earliest that its inputs allow."""
    ready: dict[str, int] = {}
    phases: list[list[Node]] = []
    for node in nodes:
        phase = max((ready.get(name, 0) for name in node.reads), default=0)
        phase += (phase + (node in foreign)) % 2
        phases.extend([] for _ in range(phase + 1 - len(phases)))
        phases[phase].append(node)
        ready.update(dict.fromkeys(node.outputs, phase))
    return phases


def small_islands(
    nodes: Sequence[Node], foreign: Mapping[Node, str], least: int, inferred: Inferred
) -> dict[Node, str]:
    """The native nodes in connected groups that are not worth a hand-over, each with the reason."""

    def is_single(name: str) -> bool:
        return name in inferred.types and math.prod(inferred.types[name].shape) == 1

    small: dict[Node, str] = {}
    for phase in in_phases(nodes, foreign)[::2] if foreign else ():
        for island in _islands(phase):
            if len(island) < least:
                reason = f"its native island has {len(island)} nodes, under the minimum segment size of {least}"
                small.update(dict.fromkeys(island, reason))
            elif all(is_single(name) for node in island for name in node.reads + node.outputs):
                small.update(dict.fromkeys(island, "it works on single numbers beside a segment"))
    return small


def _islands(nodes: list[Node]) -> list[list[Node]]:
    producers = {name: node for node in nodes for name in node.outputs}
    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in nodes:
        for name in node.reads:
            if name in producers:
                leaders[leader(node)] = leader(producers[name])
    islands: dict[Node, list[Node]] = {}
    for node in nodes:
        islands.setdefault(leader(node), []).append(node)
    return list(islands.values())
