"""Raise a graph's opset to 21.

Few operators changed their form or meaning after opset 7, and they are all here. onnx's converter serves only for older
models: it renames tensors, changes what a Resize of opset 10 computes, and fails on some quantised models.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import onnx
import onnx.version_converter

from halfstep.errors import HalfstepError
from halfstep.ir.graph import OPSET, Attribute, Graph, Node
from halfstep.ir.onnx.nodes import find_schema, node_from_proto
from halfstep.ir.onnx.proto import from_proto, inner_nodes, to_proto, with_bodies_rewritten
from halfstep.ir.writer import GraphWriter

_OLDEST_OPSET = 7
# onnx writes opsets that ONNX Runtime does not yet accept, even for operators that have not changed since this one.
_WIDELY_ACCEPTED_OPSET = 24

# Experimental operators that ONNX Runtime runs only below opset 10.
_WITHDRAWN = ("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset in which attributes became inputs, and those attributes in their order as inputs.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
} | {f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS}


class _CannotRaiseError(Exception):
    """A node has no equal in the newer opset."""


def raise_opset(graph: Graph) -> Graph:
    """A graph that cannot be raised keeps its opset."""
    if graph.opsets[""] >= OPSET:
        return _with_accepted_opset(graph)
    try:
        if graph.opsets[""] < _OLDEST_OPSET:
            graph = _convert_ancient(graph)
        nodes = _Raiser(graph).raise_all(graph.nodes)
    except _CannotRaiseError:
        return graph
    return replace(graph, nodes=tuple(nodes), opsets={**graph.opsets, "": OPSET})


def _with_accepted_opset(graph: Graph) -> Graph:
    if (opset := graph.opsets[""]) <= _WIDELY_ACCEPTED_OPSET or opset > onnx.defs.onnx_opset_version():
        return graph
    ops = {node.op for node in graph.nodes} | {inner.op_type for node in graph.nodes for inner in inner_nodes(node)}
    versions = [schema.since_version for op in ops if (schema := find_schema(op, "", opset))]
    return replace(graph, opsets={**graph.opsets, "": max([_WIDELY_ACCEPTED_OPSET, *versions])})


def _convert_ancient(graph: Graph) -> Graph:
    try:
        return from_proto(onnx.version_converter.convert_version(to_proto(graph), _OLDEST_OPSET))
    except (
        RuntimeError,
        ValueError,
        HalfstepError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ):
        raise _CannotRaiseError from None


class _Raiser:
    def __init__(self, graph: Graph) -> None:
        self._opset = graph.opsets[""]
        self._opsets = {**graph.opsets, "": OPSET}
        inner = (each for node in graph.nodes for each in inner_nodes(node))
        self._writer = GraphWriter(graph, (name for each in inner for name in (each.name, *each.output)))
        self._values = dict(graph.constants)

    def raise_all(self, nodes: Iterable[Node]) -> list[Node]:
        with self._writer.scope() as raised:
            for node in nodes:
                self._writer.keep(self._raise(with_bodies_rewritten(node, self._raise_body, self._opsets)))
        return raised

    def _raise_body(self, body: onnx.GraphProto) -> list[Node]:
        return self.raise_all(map(node_from_proto, body.node))

    def _raise(self, node: Node) -> Node:
        if node.domain or not node.inputs:
            if node.op == "Constant" and node.outputs and "value" in node.attributes:
                self._values[node.outputs[0]] = node.attributes["value"]
            return node
        since, keys = _BECAME_INPUTS.get(node.op, (0, ()))
        if self._opset < since:
            inputs = [self._as_input(node, key) for key in keys]
            while inputs and not inputs[-1]:
                inputs.pop()
            node = replace(node.with_attributes(**dict.fromkeys(keys)), inputs=(node.inputs[0], *inputs))
        since, change = _CHANGES.get(node.op, (0, None))
        if change and self._opset < since:
            return change(self, node)
        if node.op in _WITHDRAWN:
            raise _CannotRaiseError
        return node

    def _add(self, origin: Node, op: str, *inputs: str, **attributes: Attribute) -> str:
        self._writer.keep(part := self._writer.part_of(origin, op, *inputs, **attributes))
        return part.outputs[0]

    def _as_input(self, node: Node, key: str) -> str:
        value = node.attributes.get(key)
        if value is None or (value == () and node.op != "Slice") or (key == "value" and value == 0):
            return ""
        is_float = key in ("min", "max", "value", "ratio", "scales")
        array = np.array([value] if key == "k" else value, np.float32 if is_float else np.int64)
        self._values[name := self._add(node, "Constant", value=array)] = array
        return self._add(node, "CastLike", name, node.inputs[0]) if key in ("min", "max", "value") else name

    def softmax(self, node: Node) -> Node:
        """Softmax used to work on all axes from `axis` on, as one."""
        if (axis := node.attributes.get("axis", 1)) == -1:
            return node
        flat = self._add(node, "Flatten", node.inputs[0], axis=axis)
        rows = self._writer.fresh(f"{node.name}_rows")
        self._writer.keep(replace(node, inputs=(flat,), outputs=(rows,), attributes={"axis": -1}))
        inputs = rows, self._add(node, "Shape", node.inputs[0])
        return replace(self._writer.part_of(node, "Reshape", *inputs, allowzero=1), outputs=node.outputs)

    def resize(self, node: Node) -> Node:
        """Nearest used to round down when enlarging, and up when shrinking. Where it may do both, it is two nodes."""
        mode = node.attributes.get("mode", "nearest").replace("bilinear", "linear")
        attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
        source, scales = node.inputs[0], node.inputs[-1]
        if mode == "nearest":
            known = self._values.get(scales)
            may_shrink = node.op == "Resize" and (known is None or (known < 1).any())
            may_enlarge = known is None or (known > 1).any()
            if may_shrink and may_enlarge:
                one = self._add(node, "Constant", value=np.array(1, np.float32))
                shrinking, scales = (self._add(node, op, scales, one) for op in ("Min", "Max"))
                source = self._add(node, "Resize", source, "", shrinking, nearest_mode="ceil", **attributes)
            attributes["nearest_mode"] = "ceil" if may_shrink and not may_enlarge else "floor"
        return replace(node, op="Resize", inputs=(source, "", scales), attributes=attributes)

    def resize_inputs(self, node: Node) -> Node:
        if self._opset < 11:
            return self.resize(node)
        if node.attributes.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            return node  # Dropped from the standard, but runtimes still take it.
        is_empty = [name in self._values and self._values[name].size == 0 for name in node.inputs[1:]]
        kept = ("" if empty else name for name, empty in zip(node.inputs[1:], is_empty, strict=True))
        return replace(node, inputs=(node.inputs[0], *kept))

    def split(self, node: Node) -> Node:
        return node if any(node.inputs[1:]) else node.with_attributes(num_outputs=len(node.outputs))

    def batch_norm(self, node: Node) -> Node:
        if node.attributes.get("spatial", 1) != 1 or any(node.outputs[1:]):
            raise _CannotRaiseError
        return replace(node.with_attributes(spatial=None), outputs=node.outputs[:1])

    def dropout(self, node: Node) -> Node:
        """Dropout's mask used to have the type of its data."""
        if not any(node.outputs[1:]):
            return node
        flags = self._writer.fresh(f"{node.name}_mask")
        self._writer.keep(replace(node, outputs=(node.outputs[0], flags)))
        return replace(self._writer.part_of(node, "CastLike", flags, node.inputs[0]), outputs=node.outputs[1:])

    def grid_sample(self, node: Node) -> Node:
        return node.with_attributes(mode=node.attributes.get("mode", "linear").removeprefix("bi"))

    def dft(self, node: Node) -> Node:
        axis = self._add(node, "Constant", value=np.array(node.attributes.get("axis", 1), np.int64))
        return replace(node.with_attributes(axis=None), inputs=(*(*node.inputs, "")[:2], axis))

    def group_norm(self, node: Node) -> Node:
        """The scale and the bias used to have one value for each group, and now have one for each channel."""
        channels = self._add(node, "Shape", node.inputs[0], start=1, end=2)
        groups = self._add(node, "Constant", value=np.array([node.attributes.get("num_groups", 1)], np.int64))
        last = self._add(node, "Constant", value=np.array([-1], np.int64))
        width = self._add(node, "Div", channels, groups)
        columns = [self._add(node, "Unsqueeze", name, last) for name in node.inputs[1:]]
        repeated = [self._add(node, "Reshape", self._add(node, "Expand", name, width), last) for name in columns]
        return replace(node, inputs=(node.inputs[0], *repeated))

    def refuse(self, node: Node) -> Node:
        raise _CannotRaiseError


# The opset in which each operator changed, and how to write its older form in the newer.
_CHANGES: dict[str, tuple[int, Callable[[_Raiser, Node], Node] | None]] = {
    "BatchNormalization": (14, _Raiser.batch_norm),
    "DFT": (20, _Raiser.dft),
    "Dropout": (10, _Raiser.dropout),
    "GridSample": (20, _Raiser.grid_sample),
    "GroupNormalization": (21, _Raiser.group_norm),
    "Hardmax": (13, _Raiser.softmax),
    "LogSoftmax": (13, _Raiser.softmax),
    "Resize": (13, _Raiser.resize_inputs),
    "RoiAlign": (16, lambda _, node: node.with_attributes(coordinate_transformation_mode="output_half_pixel")),
    "Scan": (9, _Raiser.refuse),
    "Scatter": (OPSET, lambda _, node: replace(node, op="ScatterElements")),
    "Softmax": (13, _Raiser.softmax),
    "Split": (18, _Raiser.split),
    "Upsample": (OPSET, _Raiser.resize),
}
