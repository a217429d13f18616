"""Moves an engine's gains into the weights before them, so that TensorRT meets the model's own layers."""

from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.ir.structure import without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.quantize.folded_gains import listing_gains
from halfstep.quantize.gains import written_gains
from halfstep.quantize.weighted import Weighted


def with_gains_folded(graph: Graph) -> Graph:
    """Those that follow an activation such as SiLU stay multiplications. Weights are constants, or pass one DQ."""
    writer, replaced, folded = GraphWriter(graph), dict[Node, Node | None](), dict[str, np.ndarray]()
    for node, gains in written_gains(graph).items():
        if nodes := _Folder(graph, writer).amplified(node.inputs[0], gains):
            last = graph.producers[node.inputs[0]]
            nodes[last] = replace(nodes[last], outputs=node.outputs)
            replaced |= {**nodes, node: None}
            folded |= {each.outputs[0]: gains for each in nodes.values()}
    if not folded:
        return graph
    kept = filter(None, (replaced.get(node, node) for node in graph.nodes))
    return listing_gains(without_dead_nodes(replace(writer.graph(), nodes=(*writer.nodes, *kept))), folded)


class _Folder:
    def __init__(self, graph: Graph, writer: GraphWriter) -> None:
        self.graph, self.writer = graph, writer

    def amplified(self, tensor: str, gains: np.ndarray) -> dict[Node, Node]:
        """The nodes that must change for the tensor to have these gains, or none if it cannot."""
        node, constants = self.graph.producers.get(tensor), self.graph.constants
        if node is None or len(self.graph.consumers[tensor]) > 1 or tensor in self.graph.output_names:
            return {}
        if node.op == "Add":
            data = [name for name in node.inputs if name not in constants]
            earlier = self.amplified(data[0], gains) if len(data) == 1 else {}
            inputs = (name if name in data else self._times(name, gains) for name in node.inputs)
            return earlier and {**earlier, node: replace(node, inputs=tuple(inputs))}
        if len(node.inputs) < 2 or not all(name in constants for name in node.inputs[2:] if name):
            return {}
        if node.op == "LayerNormalization" and gains.ndim == 1 and node.inputs[1] in constants:
            weight = self._times(node.inputs[1], gains)
        elif not (weight := self._weight(node, gains)):
            return {}
        biases = (name and self._times(name, gains.ravel()) for name in node.inputs[2:])
        return {node: replace(node, inputs=(node.inputs[0], weight, *biases))}

    def _weight(self, node: Node, gains: np.ndarray) -> str:
        name, widener = node.inputs[1], self.graph.producers.get(node.inputs[1])
        stored = self.graph.constants.get(widener.inputs[0] if widener and widener.op == DEQUANTIZE else name)
        if stored is None or node.op not in (("Gemm", "MatMul") if stored.ndim == 2 else ("Conv", "ConvTranspose")):
            return ""
        layer = Weighted(node, stored, None)
        if (layer.channel_axis, stored.shape[layer.output_axis]) != (-gains.ndim, len(gains)):
            return ""
        if widener is None:
            return self._times(name, gains.reshape(-1, *[1] * (stored.ndim - 1 - layer.output_axis)))
        levels, scale, zero_point = widener.inputs
        scale = self._times(scale, gains.ravel())
        return self.writer.insert(DEQUANTIZE, f"{name}/equalised", levels, scale, zero_point, **widener.attributes)

    def _times(self, name: str, gains: np.ndarray) -> str:
        return self.writer.constant(f"{name}/equalised", self.graph.constants[name] * gains)
