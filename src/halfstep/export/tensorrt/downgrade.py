"""A graph's nodes as an older opset writes them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from halfstep.ir.graph import Attribute, Graph, Node
from halfstep.ir.onnx.nodes import find_schema, node_from_proto, node_to_proto
from halfstep.ir.onnx.proto import with_bodies_rewritten
from halfstep.ir.quantization import QDQ_OPS
from halfstep.ir.structure import live_nodes, without_dead_nodes
from halfstep.ir.tensors import to_array
from halfstep.ir.writer import GraphWriter

Shapes = Mapping[str, Sequence[object] | None]

_ATTRIBUTE_NAMES = {"constant_value": "value", "K": "k"}
"""Of the inputs that were attributes under another name."""
_SINGLE_NUMBERS = ("axis", "k", "max", "min", "ratio", "value")
"""Of those attributes. The rest are lists."""
_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_VALUES_SINCE = {
    ("reduction", "min"): 18,
    ("reduction", "max"): 18,
    ("mode", "wrap"): 19,
    ("coordinate_transformation_mode", "half_pixel_symmetric"): 19,
}


class _NoOlderFormError(Exception):
    pass


def at_opset(graph: Graph, opset: int, shapes: Shapes) -> tuple[Graph, list[Node]]:
    """The graph, and the nodes that have no form at that opset. Types are left for ONNX's checker to judge."""
    downgrader = _Downgrader(graph, opset, shapes)
    nodes = downgrader.downgrade_all(graph.nodes)
    older = without_dead_nodes(replace(downgrader.writer.graph(), nodes=tuple(nodes), opsets=downgrader.opsets))
    return older, [node for node in older.nodes if node in downgrader.obstacles]


class _Downgrader:
    def __init__(self, graph: Graph, opset: int, shapes: Shapes) -> None:
        self._graph, self._opset, self._shapes = graph, opset, shapes
        self._users_opset = graph.header.opset or graph.opsets[""]
        self._values: ChainMap[str, np.ndarray] = ChainMap(dict(graph.constants))
        self.writer = GraphWriter(graph)
        self._empty = self.writer.new_constant("empty", (), np.float32)
        self.opsets = {**graph.opsets, "": opset}
        self.obstacles: set[Node] = set()

    def downgrade_all(self, nodes: Iterable[Node]) -> list[Node]:
        older = []
        for node in nodes:
            if node.op == "Constant" and "value" in node.attributes:
                self._values[node.outputs[0]] = node.attributes["value"]
            elif node.op == "CastLike" and node.inputs[0] in self._values:  # Raising an opset writes Clip's bounds so.
                self._values[node.outputs[0]] = self._values[node.inputs[0]]
            try:
                node = self._with_older_bodies(replace(node, origins=None))
                node = node if node.domain else self._downgrade(node)
            except _NoOlderFormError:
                self.obstacles.add(node)
            older.append(node)
        return older

    def _with_older_bodies(self, node: Node) -> Node:
        rewritten = with_bodies_rewritten(node, self._body, self.opsets)
        # Reading the node back updates its captures, as the bodies may now read other outer tensors.
        return node_from_proto(node_to_proto(rewritten, self.opsets), node.plugins) if node.bodies else node

    def _body(self, original: onnx.GraphProto) -> tuple[Node, ...]:
        self._values = self._values.new_child({tensor.name: to_array(tensor) for tensor in original.initializer})
        nodes = self.downgrade_all(map(node_from_proto, original.node))
        self._values = self._values.parents
        live = live_nodes(nodes, (value.name for value in original.output))
        _require(self.obstacles.isdisjoint(live))
        return live

    def _downgrade(self, node: Node) -> Node:
        since, change = _CHANGES.get(node.op, (0, None))
        new = find_schema(node.op, "", self._graph.opsets[""])
        if change and self._opset < since <= self._graph.opsets[""]:
            node = change(self, node)
        if new is None or (old := find_schema(node.op, "", self._opset)) is None:
            raise _NoOlderFormError
        node = self._with_inputs_as_attributes(node, new, old)
        for key, value in node.attributes.items():
            if isinstance(value, str):
                _require(self._opset >= _VALUES_SINCE.get((key, value), 0))
            if key not in old.attributes:
                _require(_is_idle(new, key, value))
                node = node.with_attributes(**{key: None})
        if node.op == "Reshape" and "allowzero" in old.attributes:  # TensorRT 8.0 and 8.2 take no default for it.
            node = node.with_attributes(allowzero=node.attributes.get("allowzero", 0))
        _require(len(node.inputs) >= old.min_input)
        return node

    def _with_inputs_as_attributes(self, node: Node, new: onnx.defs.OpSchema, old: onnx.defs.OpSchema) -> Node:
        attributes: dict[str, Attribute | None] = {}
        for name, formal in list(zip(node.inputs, new.inputs, strict=False))[old.max_input :]:
            if not name:
                continue
            _require(name in self._values)
            value = self._values[name]
            key = "scales" if node.op == "Upsample" else _ATTRIBUTE_NAMES.get(formal.name, formal.name)
            if key not in old.attributes:
                _require(key == "steps" and (value == 1).all())
            elif key not in _SINGLE_NUMBERS:
                attributes[key] = tuple(value.ravel().tolist()) or None
            else:
                attributes[key] = value.item()
        return replace(node.with_attributes(**attributes), inputs=node.inputs[: old.max_input])

    def softmax(self, node: Node) -> Node:
        """Softmax used to work on all axes from `axis` on, as one."""
        axis, shape = node.attributes.get("axis", -1), self._shapes.get(node.inputs[0])
        if shape:
            axis %= len(shape)
        _require(all(size == 1 for size in shape[axis + 1 :]) if shape else axis == -1)
        return node.with_attributes(axis=axis)

    def resize(self, node: Node) -> Node:
        """Absent inputs used to be empty ones. Before opset 11 there was one way to place and round pixels."""
        x, roi, scales, *sizes = (*node.inputs, "", "")[: max(len(node.inputs), 3)]
        if self._opset >= 11:
            return replace(node, inputs=(x, roi or self._empty, scales or self._empty, *sizes))
        mode, rounding = node.attributes.get("mode", "nearest"), node.attributes.get("nearest_mode")
        shrinks = scales in self._values and (self._values[scales] < 1).any()
        _require(scales and node.attributes.get("coordinate_transformation_mode") == "asymmetric")
        _require(mode == "linear" or (mode, rounding) == ("nearest", "ceil" if shrinks else "floor"))
        _require(self._opset == 10 or not shrinks)
        return replace(
            node, op="Resize" if self._opset == 10 else "Upsample", inputs=(x, scales), attributes={"mode": mode}
        )

    def reshape(self, node: Node) -> Node:
        """A model that is older than `allowzero` has it only where a Softmax's result gets its input's shape back."""
        shape = self._values.get(node.inputs[1])
        return (
            node.with_attributes(allowzero=None)
            if self._users_opset < 14 or (shape is not None and shape.all())
            else node
        )

    def split(self, node: Node) -> Node:
        """The pieces used to have to be equal."""
        if count := node.attributes.get("num_outputs"):
            shape = self._shapes.get(node.inputs[0])
            size = shape[node.attributes.get("axis", 0)] if shape else None
            _require(size % count == 0 if isinstance(size, int) else self._users_opset < 18)
        return node.with_attributes(num_outputs=None)

    def quantisation(self, node: Node) -> Node:
        _require(node.inputs[1] in self._values and self._values[node.inputs[1]].ndim == 0)
        return node.with_attributes(axis=None)

    def roi_align(self, node: Node) -> Node:
        _require(node.attributes.get("coordinate_transformation_mode") == "output_half_pixel")
        return node.with_attributes(coordinate_transformation_mode=None)

    def grid_sample(self, node: Node) -> Node:
        mode = node.attributes.get("mode", "linear")
        return node.with_attributes(mode=_GRID_MODES.get(mode, mode))

    def dft(self, node: Node) -> Node:
        return node if any(node.inputs[2:]) else node.with_attributes(axis=-2)

    def mod(self, node: Node) -> Node:
        """Floats used to need `fmod`."""
        _require(node.attributes.get("fmod"))
        return node

    def scatter(self, node: Node) -> Node:
        return replace(node, op="Scatter")

    def refuse(self, node: Node) -> Node:
        raise _NoOlderFormError


def _require(condition: object) -> None:
    if not condition:
        raise _NoOlderFormError


def _is_idle(schema: onnx.defs.OpSchema, key: str, value: Attribute) -> bool:
    if key == "dilations":
        return bool((np.array(value) == 1).all())
    if key not in schema.attributes or not (default := schema.attributes[key].default_value).type:
        return False
    usual = helper.get_attribute_value(default)
    return bool(value == (usual.decode() if isinstance(usual, bytes) else usual))


# The opset in which each operator changed by more than new attributes, and how to write its newer form in the older.
_CHANGES: dict[str, tuple[int, Callable[[_Downgrader, Node], Node] | None]] = {
    **dict.fromkeys(QDQ_OPS, (13, _Downgrader.quantisation)),
    "DFT": (20, _Downgrader.dft),
    "GridSample": (20, _Downgrader.grid_sample),
    "GroupNormalization": (21, _Downgrader.refuse),
    "Hardmax": (13, _Downgrader.softmax),
    "LogSoftmax": (13, _Downgrader.softmax),
    "Mod": (28, _Downgrader.mod),
    "Reshape": (14, _Downgrader.reshape),
    "Resize": (13, _Downgrader.resize),
    "RoiAlign": (16, _Downgrader.roi_align),
    "Scan": (9, _Downgrader.refuse),
    "ScatterElements": (11, _Downgrader.scatter),
    "Softmax": (13, _Downgrader.softmax),
    "Split": (18, _Downgrader.split),
}
