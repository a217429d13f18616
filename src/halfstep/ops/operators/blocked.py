"""Matrix multiplications and gathers that read weights in blocks as they are stored."""

from typing import NamedTuple

from halfstep.ir.blocks import BlockedWeights, RoundedBlocks, blocked_weights_of, rounded_blocks_of
from halfstep.ir.graph import Graph, Node
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Abilities, BlockedGather, BlockedMatMul
from halfstep.layers.tensor import Tensor, constant
from halfstep.ops.builder import Builder, require


class BlockedReader(NamedTuple):
    """The weights have their blocks along their rows: [N, K] for a product."""

    weights: BlockedWeights
    rounding: RoundedBlocks | None = None

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Those whose work the layer does itself."""
        return self.weights.nodes + (self.rounding.nodes if self.rounding else ())

    @property
    def constants(self) -> list[Tensor]:
        arrays = self.weights.levels, self.weights.scales, self.weights.zero_points
        return [constant(array, self.weights.nodes[-1].outputs[0]) for array in arrays if array is not None]


def blocked_reader(graph: Graph, node: Node, abilities: Abilities) -> BlockedReader | None:
    """None unless the node is to be one of these layers."""
    if not abilities.blocked_weights or node.domain or node.plugins or len(node.inputs) < 2:
        return None
    if node.op == "Gather" and node.attributes.get("axis", 0) in (0, -2):
        table = blocked_weights_of(graph, node.inputs[0])
        return BlockedReader(table) if table and table.axis == 1 else None
    if node.op not in ("Gemm", "MatMul") or not (weights := blocked_weights_of(graph, node.inputs[1])):
        return None
    weights = weights if node.attributes.get("transB") else weights.transposed()
    if weights.axis != 1:
        return None
    can_round = abilities.rounds_blocks and not node.attributes.get("transA")
    rounding = rounded_blocks_of(graph, node.inputs[0]) if can_round else None
    return BlockedReader(weights, rounding if rounding and rounding.block == weights.block else None)


def blocked_product(b: Builder) -> Tensor | None:
    """The node's first input, which may be a vector, times its second, if that is in blocks."""
    if not (reader := blocked_reader(b.graph, b.node, b.abilities)):
        return None
    given, (columns, depth) = b.node.inputs[0], reader.weights.levels.shape
    source = reader.rounding.source if reader.rounding else given
    # The rounding may have gone into a segment, and its source with it.
    is_at_hand = source != given and (source in b.values or source in b.put_off)
    rounds = is_at_hand and same(b.value(source).shape, b.inferred.types[given].shape)
    x = b.floats(b.value(source if rounds else given))
    x = x.transpose([1, 0]) if b.attribute("transA") else x.reshape((1,) * (2 - len(x.shape)) + x.shape)
    require(x.shape[-1] == depth, "its two sides do not fit")
    return b.layer(BlockedMatMul(reader.weights.block, rounds), (x, *reader.constants), (*x.shape[:-1], columns))


def blocked_rows(b: Builder, positions: Tensor) -> Tensor | None:
    """The rows that a Gather picks, if its table is in blocks."""
    if not (reader := blocked_reader(b.graph, b.node, b.abilities)):
        return None
    inputs = positions.reshape((positions.size, 1)), *reader.constants
    return b.layer(BlockedGather(reader.weights.block), inputs, (positions.size, reader.weights.levels.shape[1]))
