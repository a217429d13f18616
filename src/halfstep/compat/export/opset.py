"""Back to opset 17, the newest that TensorRT 8 reads, where a graph has no operator that needs a newer one."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from halfstep.model.graph import Graph, Node
from halfstep.model.nodes import find_schema
from halfstep.model.structure import without_dead_nodes
from halfstep.precision.writer import GraphWriter

OLD_OPSET = 17
_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}
_IDLE_ATTRIBUTES = {
    "antialias": 0,
    "block_size": 0,
    "keep_aspect_ratio_policy": "stretch",
    "noop_with_empty_axes": 0,
    "output_dtype": 0,
    "saturate": 1,
}
_CHANGED_MEANING = ("DFT", "GroupNormalization")


def lower_opset(graph: Graph) -> tuple[Graph, list[Node]]:
    """The graph at the old opset; or as it is, with the nodes that prevent that."""
    if graph.opsets[""] <= OLD_OPSET:
        return graph, []
    writer = GraphWriter(graph)
    for node in graph.nodes:
        if node.op == "Gelu" and not node.domain:
            _spell_out_gelu(writer, node)
        else:
            writer.keep(node if node.domain else _older(graph, node))
    lowered = without_dead_nodes(replace(writer.finish(), opsets={**graph.opsets, "": OLD_OPSET}))
    obstacles = [node for node in lowered.nodes if not node.domain and not _fits(node)]
    return (graph, obstacles) if obstacles else (lowered, [])


def _older(graph: Graph, node: Node) -> Node:
    attributes = {
        key: value
        for key, value in node.attributes.items()
        if not (key in _IDLE_ATTRIBUTES and value == _IDLE_ATTRIBUTES[key]) and key != "num_outputs"
    }
    inputs = node.inputs
    if node.op.startswith("Reduce") and node.op != "ReduceSum" and inputs[-1] in graph.constants and len(inputs) == 2:
        axes, inputs = tuple(graph.constants[inputs[1]].tolist()), inputs[:1]
        attributes |= {"axes": axes} if axes else {}
    elif node.op == "GridSample":
        attributes["mode"] = _GRID_MODES[attributes.get("mode", "linear")]
    elif node.op == "AveragePool" and set(attributes.get("dilations", ())) == {1}:
        del attributes["dilations"]
    return replace(node, inputs=inputs, attributes=attributes)


def _fits(node: Node) -> bool:
    schema = find_schema(node.op, "", OLD_OPSET)
    return (
        schema is not None
        and node.op not in _CHANGED_MEANING
        and node.attributes.keys() <= schema.attributes.keys()
        and len(node.inputs) <= schema.max_input
        and not any(_newer_values(node))
    )


def _newer_values(node: Node) -> Iterator[bool]:
    for value in node.attributes.values():
        yield isinstance(value, onnx.GraphProto) or (
            isinstance(value, str) and value in ("wrap", "half_pixel_symmetric", "min", "max")
        )


def _spell_out_gelu(writer: GraphWriter, node: Node) -> None:
    def step(op: str, *operands: str | float) -> str:
        names = (each if isinstance(each, str) else writer.constant("gelu", np.float32(each)) for each in operands)
        return writer.insert(op, f"{node.name}/{op}", *names)

    x = node.inputs[0]
    if node.attributes.get("approximate") == "tanh":
        cubic = step("Add", x, step("Mul", step("Pow", x, 3), 0.044715))
        gate = step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = step("Erf", step("Div", x, math.sqrt(2)))
    inputs = step("Mul", x, step("Add", gate, 1)), writer.constant("gelu", np.float32(0.5))
    writer.keep(replace(node, op="Mul", inputs=inputs, attributes={}))
