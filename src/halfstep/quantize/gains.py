"""Equalisation: a gain on each channel of a tensor, which the weights of the layers that read it take out again.

A positive gain commutes with a ReLU, a pooling, a concatenation and a sum of tensors that have the same gains. So it is
applied once, at a source, and is carried through such nodes to the weighted layers.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from halfstep.errors import UsageError
from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import CONVERSION_OPS
from halfstep.ir.writer import GraphWriter
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import declared_shapes
from halfstep.quantize.plan import Gains
from halfstep.quantize.weighted import Weighted, along, as_weighted

_LABEL = "equalised"
_BY_VALUE = ("Relu", "LeakyRelu", "PRelu", "Identity")
_BY_WINDOW = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize")
_SUMS = ("Add", "Sub", "Sum")

ByTensor = Mapping[str, np.ndarray]
"""A value for each channel, shaped to broadcast over the tensor."""


def carried_inputs(graph: Graph, node: Node) -> tuple[str, ...]:
    """The inputs whose gains the node can hand on. All of them must then have some."""
    if node.domain or node.attributes.get("extrapolation_value"):
        return ()
    if node.op in (*_SUMS, "Concat"):
        return node.inputs if graph.constants.keys().isdisjoint(node.inputs) else ()
    return node.inputs[:1] if node.op in (*_BY_VALUE, *_BY_WINDOW, "Flatten", "Split") else ()


def carry(graph: Graph, node: Node, by_tensor: ByTensor) -> dict[str, np.ndarray]:
    """What the node's outputs have by channel, or nothing if it does not keep its inputs' channels apart."""
    inputs = carried_inputs(graph, node)
    given = [by_tensor[name] for name in inputs if name in by_tensor]
    if not given or len(given) < len(inputs) or len({each.ndim for each in given}) > 1:
        return {}
    first = given[0]
    is_map = first.ndim > 1
    if node.op in ("Concat", "Split"):
        if node.attributes.get("axis", 0) not in (-first.ndim, 1 if is_map else -1):
            return {}
        return {node.outputs[0]: np.concatenate(given)} if node.op == "Concat" else _split(graph, node, first)
    if node.op == "Flatten":
        return {node.outputs[0]: first.ravel()} if is_map and node.attributes.get("axis", 1) == 1 else {}
    fits = all(each.shape == first.shape for each in given) and (is_map or node.op not in _BY_WINDOW)
    return {node.outputs[0]: first} if fits else {}


def _split(graph: Graph, node: Node, values: np.ndarray) -> dict[str, np.ndarray]:
    count, named = len(node.outputs), node.padded_inputs(2)[1]
    sizes = graph.constants.get(named) if named else np.full(count, len(values) // count)
    if sizes is None or sizes.sum() != len(values):
        return {}
    return dict(zip(node.outputs, np.split(values, np.cumsum(sizes)[:-1]), strict=True))


def spread(graph: Graph, sources: ByTensor, converts: Callable[[Node], bool] = lambda _: False) -> ByTensor:
    """The gains of every tensor that has some. `converts` tells the nodes that only round a tensor."""
    found: dict[str, np.ndarray] = {}
    for node in graph.nodes if sources else ():
        if converts(node) and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
        found |= carry(graph, node, found)
        found |= {name: sources[name] * found.get(name, 1) for name in node.outputs if name in sources}
    return found


def absorbing_layer(graph: Graph, node: Node, tensor: str, gains: np.ndarray) -> Weighted | None:
    """The node as a weighted layer, if its weights can take the tensor's gains out again."""
    layer = as_weighted(graph, node)
    if layer is None or layer.recurrence or tensor in node.inputs[1:]:
        return None
    return layer if (layer.input_channels, layer.channel_axis) == (len(gains), -gains.ndim) else None


def why_gains_stay(graph: Graph, by_tensor: ByTensor) -> str:
    """Why these gains would change what the model computes, or "" if they would not."""
    if output := next(filter(graph.output_names.__contains__, by_tensor), None):
        return f"{output!r} is an output"
    for node in dict.fromkeys(node for tensor in by_tensor for node in graph.consumers.get(tensor, ())):
        handed_on = _handed_on(graph, node, by_tensor)
        for tensor in (name for name in node.reads if name in by_tensor and name not in handed_on):
            if not (op_of(node).reads_only_shapes or absorbing_layer(graph, node, tensor, by_tensor[tensor])):
                return f"{node.name!r} can neither hand on nor undo those of {tensor!r}"
    return ""


def _handed_on(graph: Graph, node: Node, by_tensor: ByTensor) -> set[str]:
    """The inputs whose gains reach the node's outputs, and change nothing else."""
    inputs = carried_inputs(graph, node) if carry(graph, node, by_tensor) else ()
    if node.op in _SUMS:
        return set(inputs) if all(np.array_equal(by_tensor[name], by_tensor[inputs[0]]) for name in inputs) else set()
    return set(inputs).difference(node.inputs[len(inputs) :])


def shaped(gains: Mapping[str, Gains]) -> dict[str, np.ndarray]:
    return {tensor: along(np.array(each.factors), each.axis) for tensor, each in gains.items()}


def misfit_source(graph: Graph, gains: Mapping[str, Gains]) -> str | None:
    """A tensor that is no node's only result, or that has other channels than its gains."""
    shapes = declared_shapes(graph) if gains else {}
    for tensor, each in gains.items():
        node, shape = graph.producers.get(tensor), shapes.get(tensor) or ()
        if not node or len(node.outputs) > 1 or shape[each.axis :][:1] != (len(each.factors),):
            return tensor
        if each.axis not in (-1, 1 - len(shape)):
            return tensor
    return None


def expecting_gains(graph: Graph, gains: Mapping[str, Gains]) -> Graph:
    """The float model with its weights divided by the gains of their inputs. `write_gains` does the other half."""
    if tensor := misfit_source(graph, gains):
        raise UsageError(f"The plan's gains for {tensor!r} fit no tensor of the model. Make the plan again from it.")
    by_tensor = spread(graph, shaped(gains))
    if reason := why_gains_stay(graph, by_tensor):
        raise UsageError(f'The plan\'s gains would change the model, as {reason}. Mend or delete its "gains".')
    return _with_weights_rescaled(graph, by_tensor, np.divide)


def write_gains(writer: GraphWriter, gains: Gains) -> None:
    """On the result of the node that was written last."""
    writer.follow_with("Mul", _LABEL, along(np.array(gains.factors), gains.axis))


def written_gains(graph: Graph) -> dict[Node, np.ndarray]:
    """The nodes that `write_gains` wrote, in an engine or an export."""
    return {
        node: graph.constants[node.inputs[1]]
        for node in graph.nodes
        if node.op == "Mul" and node.name.startswith(f"{node.outputs[0]}/{_LABEL}")
        if node.inputs[1] in graph.constants and graph.constants[node.inputs[1]].ndim
    }


def without_gains(engine: Graph) -> Graph:
    """An engine whose weights have been widened, without its plan's gains. Those of an exported model stay."""
    written = {node: gains for node, gains in written_gains(engine).items() if not node.user_names}
    by_tensor = spread(engine, {node.outputs[0]: each for node, each in written.items()}, is_conversion)
    graph = _with_weights_rescaled(engine, by_tensor, np.multiply)
    names = {node.inputs[0]: node.outputs[0] for node in written}
    nodes = tuple(node.writing(names) for node in graph.nodes if node not in written)
    return replace(graph, nodes=nodes) if written else engine


def is_conversion(node: Node) -> bool:
    return node.op in CONVERSION_OPS


def rescaled(layer: Weighted, gains: np.ndarray, operation: np.ufunc = np.divide) -> Weighted:
    """The layer that reads its input with these gains."""
    return replace(layer, weight=layer.unblock(operation(layer.blocks, gains.reshape(layer.groups, 1, -1, 1))))


def _with_weights_rescaled(graph: Graph, by_tensor: ByTensor, operation: np.ufunc) -> Graph:
    if not by_tensor:
        return graph
    writer = GraphWriter(graph)
    for node in graph.nodes:
        gains = by_tensor.get(node.inputs[0]) if node.inputs else None
        if gains is not None and (layer := absorbing_layer(graph, node, node.inputs[0], gains)):
            name = writer.constant(f"{node.inputs[1]}/{_LABEL}", rescaled(layer, gains, operation).weight)
            node = replace(node, inputs=(node.inputs[0], name, *node.inputs[2:]))
        writer.keep(node)
    return writer.finish()
