"""Finds the layers that save less time in INT8 or FP8 than it takes to convert their input.

The plan is lowered as the device would lower it, since only that tells which conversions fuse into other layers.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Node, Shape
from halfstep.layers.kinds import Convolution, Depthwise, Elementwise, Layer, MatMul, Network, Normalization, Segment
from halfstep.layers.tensor import I8, Tensor
from halfstep.lowering.lower import Lowerer
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import default_shapes
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.plan import QUICKER_IN_FP16, Plan
from halfstep.quantize.planning.cost_model import CostModel
from halfstep.quantize.planning.structure import Structure

_MARGIN = 1.25
"""How many times its conversion's time a layer must save. A tie goes to FP16, which is more accurate."""


class SlowerLayers(NamedTuple):
    """They read one narrow tensor, so its conversion goes only if they all become FP16."""

    anchors: list[str]
    reason: str


def slower_layers(
    structure: Structure, plan: Plan, costs: CostModel, shapes: Mapping[str, Shape]
) -> Iterator[SlowerLayers]:
    """For a plan whose other tensors are FP16. The layers that lowering cannot reach without data are not priced."""
    lowerer = Lowerer(apply_plan(structure.model, plan), I8, abilities=costs.abilities)
    try:
        network = lowerer.joined(lowerer.lower(default_shapes(structure.model, shapes)))
    except (DataError, ModelError):  # The build reports a model that does not fit its shapes.
        return
    writers = {tensor: layer for layer in network.layers for tensor in layer.outputs}
    weighted = {node.name: node for node in structure.weighted}
    computing = {node.name for node in structure.roles if not _is_move(structure, node)}
    for tensor, readers in _narrow_readers(network).items():
        anchors = [weighted[node.name] for reader in readers for node in reader.nodes if node.name in weighted]
        if not anchors or (writer := writers.get(tensor)) is None:
            continue
        if isinstance(writer.core, Elementwise | Normalization) and computing.isdisjoint(n.name for n in writer.nodes):
            is_by_row = any(reader.is_scaled_by_row for reader in readers)
            work = "finding its rows' scales" if is_by_row else "rounding its input"
            seconds, cause = _pass_seconds(writer, writers, costs), f"{work} would take a kernel of its own"
        elif _has_other_readers(structure, anchors):
            seconds, cause = _second_copy_seconds(writer, tensor, readers, costs), "its input would be stored twice"
        else:
            continue
        if seconds and _MARGIN * seconds > sum(_seconds_saved(reader, costs) for reader in readers):
            yield SlowerLayers([node.name for node in anchors], f"{QUICKER_IN_FP16} at the tuned shapes, as {cause}")


def _is_move(structure: Structure, node: Node) -> bool:
    return structure.roles[node] is Role.MOVE or op_of(node).rearranges


def _has_other_readers(structure: Structure, nodes: Sequence[Node]) -> bool:
    """Whether others need the nodes' first input, or a tensor that is only moved into it."""
    graph, tensor = structure.graph, nodes[0].inputs[0]
    if any(each not in nodes and not op_of(each).reads_only_shapes for each in graph.consumers[tensor]):
        return True
    producer = graph.producers.get(tensor)
    return producer is not None and _is_move(structure, producer) and _has_other_readers(structure, [producer])


def _narrow_readers(network: Network) -> dict[Tensor, list[Layer]]:
    readers: dict[Tensor, list[Layer]] = {}
    for layer in network.layers:
        if isinstance(layer.core, Convolution | Depthwise | MatMul) and layer.inputs[0].dtype.itemsize == 1:
            readers.setdefault(layer.inputs[0].root, []).append(layer)
    return readers


def _pass_seconds(converter: Layer, writers: Mapping[Tensor, Layer], costs: CostModel) -> float:
    """Zero if it only moves bytes, or if FP16 would need the pass too, as for the model's input."""
    sources = [writers.get(each.root) for each in converter.reads if each.dtype.itemsize > 1]
    if not any(source and not isinstance(source.core, Segment) for source in sources):
        return 0
    return costs.seconds(_bytes_in([*converter.reads, *converter.outputs]))


def _second_copy_seconds(writer: Layer, tensor: Tensor, readers: Sequence[Layer], costs: CostModel) -> float:
    """A depthwise layer is let off: it has no tensor cores, so bytes may save it more than the model can tell."""
    has_half = any(each.size == tensor.size and each.dtype.itemsize == 2 for each in writer.outputs)
    is_let_off = any(isinstance(reader.core, Depthwise) for reader in readers)
    return _bytes_in([tensor]) / costs.bytes_per_second if has_half and not is_let_off else 0


def _seconds_saved(layer: Layer, costs: CostModel) -> float:
    factors, others = _bytes_in(layer.inputs[:2]), _bytes_in([*layer.operands, *layer.outputs])
    return costs.seconds(2 * factors + others, layer.macs) - costs.seconds(factors + others, layer.macs, in_bytes=True)


def _bytes_in(tensors: Sequence[Tensor]) -> int:
    return sum(min(tensor.size, tensor.root.size) * tensor.dtype.itemsize for tensor in tensors)
