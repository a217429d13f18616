"""Cuts a model's layers into its stem, its head and stretches of the trunk between, by how they are connected."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from halfstep.ops.operators import op_of
from halfstep.quantize.planning.structure import Layer, Structure

_STRETCHES = 4
_LARGEST_STEM, _LARGEST_HEAD = 1 / 4, 1 / 3
"""As shares of the layers. In a plain chain, nothing else tells where they end."""

Links = Mapping[Layer, Collection[Layer]]


class Block(NamedTuple):
    name: str
    """Empty for a stretch of the trunk."""
    layers: tuple[Layer, ...]


def find_blocks(structure: Structure, layers: Sequence[Layer]) -> list[Block]:
    """Each of `layers` is in one block. Two are linked if one's result reaches the other without passing a third."""
    before, last = _links(structure, layers)
    after = {layer: [each for each in layers if layer in before[each]] for layer in layers}
    # The stem ends where the graph first forks, and the head begins after it last joins.
    stem = _grown(before, _LARGEST_STEM, lambda layer: all(len(after[each]) == 1 for each in before[layer]))
    head = _grown(after, _LARGEST_HEAD, lambda layer: len(before[layer]) == 1) - stem
    trunk = [layer for layer in layers if layer not in stem | head]
    size = max(-(-len(trunk) // _STRETCHES), 1)
    named = {"the head": head & last, "the head's towers": head - last, "the stem": stem}
    blocks = [Block(name, tuple(layer for layer in layers if layer in members)) for name, members in named.items()]
    blocks += [Block("", tuple(trunk[start : start + size])) for start in range(0, len(trunk), size)]
    return [block for block in blocks if block.layers]


def _links(structure: Structure, layers: Collection[Layer]) -> tuple[dict[Layer, set[Layer]], set[Layer]]:
    """The layers that each one reads, and those that the outputs read."""
    before: dict[Layer, set[Layer]] = {layer: set() for layer in layers}
    sources: dict[str, set[Layer]] = {}
    for node in structure.graph.nodes:
        reads = () if op_of(node).reads_only_shapes else node.reads
        layer, found = structure.layer_of[node], set[Layer]().union(*(sources.get(name, ()) for name in reads))
        if layer in before and node is layer.anchor:
            before[layer], found = found, {layer}
        sources |= dict.fromkeys(filter(None, node.outputs), found)
    return before, set[Layer]().union(*(sources.get(name, ()) for name in structure.outputs))


def _grown(outward: Links, largest: float, belongs: Callable[[Layer], bool]) -> set[Layer]:
    """From the layers at one end of the graph inwards, a whole level at a time."""
    members = {layer for layer, links in outward.items() if not links}
    while True:
        level = {layer for layer, links in outward.items() if members.issuperset(links) and belongs(layer)} - members
        if not level or len(members | level) > largest * len(outward):
            return members
        members |= level
