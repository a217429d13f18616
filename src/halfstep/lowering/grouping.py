"""Which nodes share a layer, for a planner whose plan must serve every device and every input shape."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from weakref import WeakKeyDictionary

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.layers.kinds import Abilities, Segment
from halfstep.lowering.lower import Lowerer
from halfstep.lowering.translation import Translation
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import readings_of_inputs

# A size of 1 comes last, as it hides which operands are broadcast.
_FREE_SIZES = (128, 256, 1024, 16, 1)
_BATCHES = (2, 1)


@dataclass(frozen=True)
class Grouping:
    layers: Mapping[Node, int] = field(default_factory=dict)
    """The number of the native layer that computes each node, or whose epilogue passes through it.

    Other views are left out, as are nodes that are folded, go to a segment, or have unknown shapes.
    """
    broadcasts: frozenset[tuple[Node, str]] = frozenset()
    """Each of those nodes with each activation that it reads which is smaller than its result."""
    passed: frozenset[str] = frozenset()
    """The results of the views that an epilogue passes through. They are never stored."""
    quicker_in_fp32: frozenset[Node] = frozenset()
    """The nodes of the layers that save more by `Abilities.moves_products`, which needs FP32, than by bytes."""


_groupings: WeakKeyDictionary[Graph, Grouping] = WeakKeyDictionary()


def grouping_of(graph: Graph, scaled: Collection[str] = ()) -> Grouping:
    """The graph is lowered once, at sizes that follow from the graph alone.

    `scaled` are the tensors that a given plan has scales for. If one would never be stored, the plan is from a release
    that fused less, and it gets that release's layers, so that it builds the same engine.
    """
    if graph not in _groupings:
        _groupings[graph] = _lower_at_typical_sizes(graph, moves_operands=True)
    grouping = _groupings[graph]
    return grouping if grouping.passed.isdisjoint(scaled) else _lower_at_typical_sizes(graph, moves_operands=False)


def _lower_at_typical_sizes(graph: Graph, moves_operands: bool) -> Grouping:
    lowerer = Lowerer(graph, abilities=Abilities(zero_taps=True, moves_operands=moves_operands))
    for shapes in _typical_shapes(graph):
        with suppress(DataError, ModelError):  # The build reports a model that fits no shapes.
            return _read_grouping(lowerer.translate(shapes))
    return Grouping()


def _typical_shapes(graph: Graph) -> Iterator[dict[str, Shape]]:
    """An input's first dimension is taken for the batch."""
    tried = []
    for reading in readings_of_inputs(graph):
        declared = {spec.name: spec.shape for spec in reading.inputs if spec.shape}
        leading = {shape[0] for shape in declared.values()}
        for size, batch in product(_FREE_SIZES, _BATCHES):
            shapes = {
                name: tuple(each if isinstance(each, int) else batch if each in leading else size for each in shape)
                for name, shape in declared.items()
            }
            if shapes not in tried:
                tried.append(shapes)
                yield shapes


def _read_grouping(translation: Translation) -> Grouping:
    """Readers come first, as a node whose result is never stored belongs to the layer that reads it."""
    live, stored = translation.finish()
    graph, values = translation.graph, translation.builder.values
    stored |= translation.builder.bypassed  # Queries and keys are rounded as they would be without a factor.
    layers: dict[Node, int] = {}
    lifted: set[Node] = set()
    """The nodes whose formula lowering has moved up through the views that they read."""
    for node in reversed(translation.nodes):
        draft = translation.owners.get(node)
        if (draft and isinstance(draft.core, Segment)) or node.outputs[0] not in values:
            continue
        result = values[node.outputs[0]].tensor
        readers = [each for each in graph.consumers.get(node.outputs[0], ()) if not op_of(each).reads_only_shapes]
        heirs = [layers[each] for each in readers if each in layers]
        if draft in live:
            layers[node] = draft.position
            is_viewed = op_of(node).role is Role.ELEMENTWISE and any(view.op != "expand" for view in result.views)
            if is_viewed or node in translation.builder.lifted_nodes:
                lifted.add(node)
        elif op_of(node).rearranges and lifted.issuperset(readers) and len(set(heirs)) == 1:
            layers[node] = heirs[0]
            lifted.add(node)
        elif heirs and result.value is None and result.root not in stored:
            layers[node] = heirs[0]
    sizes = {name: math.prod(value.shape) for name, value in values.items() if value.tensor.value is None}
    reads = ((node, name) for node in layers for name in node.reads if name in sizes)
    broadcasts = frozenset((node, name) for node, name in reads if sizes[name] < sizes.get(node.outputs[0], 0))
    passed = frozenset(node.outputs[0] for node in lifted if op_of(node).rearranges)
    movable = translation.builder.quicker_in_fp32
    taken_in = {draft for drafts in movable.values() for draft in drafts}
    quicker = frozenset((*movable, *(node for node, draft in translation.owners.items() if draft in taken_in)))
    return Grouping(layers, broadcasts, passed, quicker)
