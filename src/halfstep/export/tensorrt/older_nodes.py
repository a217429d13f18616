"""A graph's nodes as an older opset writes them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.nodes import find_schema, node_from_proto, node_to_proto
from halfstep.ir.structure import Names, without_dead_nodes
from halfstep.ir.tensors import to_array

Shapes = Mapping[str, tuple[Any, ...] | None]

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
    lowerer = _Lowerer(graph, opset, shapes)
    nodes = lowerer.lower_all(graph.nodes)
    constants = {**graph.constants, **lowerer.added}
    lowered = without_dead_nodes(replace(graph, nodes=tuple(nodes), constants=constants, opsets=lowerer.opsets))
    return lowered, [node for node in lowered.nodes if node in lowerer.obstacles]


class _Lowerer:
    def __init__(self, graph: Graph, opset: int, shapes: Shapes) -> None:
        self._graph, self._opset, self._shapes = graph, opset, shapes
        self._users_opset = graph.header.opset or graph.opsets[""]
        self._values: ChainMap[str, np.ndarray] = ChainMap(dict(graph.constants))
        self._empty = Names([*graph.constants, *graph.producers, *(spec.name for spec in graph.inputs)]).fresh("empty")
        self.added = {self._empty: np.empty(0, np.float32)}
        self.opsets = {**graph.opsets, "": opset}
        self.obstacles: set[Node] = set()

    def lower_all(self, nodes: Iterable[Node]) -> list[Node]:
        lowered = []
        for node in nodes:
            if node.op == "Constant" and "value" in node.attributes:
                self._values[node.outputs[0]] = node.attributes["value"]
            elif node.op == "CastLike" and node.inputs[0] in self._values:  # Raising an opset writes Clip's bounds so.
                self._values[node.outputs[0]] = self._values[node.inputs[0]]
            try:
                node = self._with_lowered_bodies(replace(node, origins=None))
                node = node if node.domain else self._lower(node)
            except _NoOlderFormError:
                self.obstacles.add(node)
            lowered.append(node)
        return lowered

    def _with_lowered_bodies(self, node: Node) -> Node:
        bodies = {key: self._body(each) for key, each in node.attributes.items() if isinstance(each, onnx.GraphProto)}
        return node_from_proto(node_to_proto(node.with_attributes(**bodies), self.opsets)) if bodies else node

    def _body(self, original: onnx.GraphProto) -> onnx.GraphProto:
        self._values = self._values.new_child({tensor.name: to_array(tensor) for tensor in original.initializer})
        nodes = self.lower_all(map(node_from_proto, original.node))
        self._values = self._values.parents
        needed = {value.name for value in original.output}
        live: list[Node] = []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                live.append(node)
        if not self.obstacles.isdisjoint(live):
            raise _NoOlderFormError
        body = onnx.GraphProto()
        body.CopyFrom(original)
        body.ClearField("node")
        body.node.extend(node_to_proto(node, self.opsets) for node in reversed(live))
        return body

    def _lower(self, node: Node) -> Node:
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
        attributes: dict[str, Any] = {}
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
        """It used to work on all axes from `axis` on, as one."""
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


def _is_idle(schema: onnx.defs.OpSchema, key: str, value: Any) -> bool:
    if key == "dilations":
        return set(value) <= {1}
    if key not in schema.attributes or not (default := schema.attributes[key].default_value).type:
        return False
    usual = helper.get_attribute_value(default)
    return bool(value == (usual.decode() if isinstance(usual, bytes) else usual))


# The opset in which each operator changed by more than new attributes, and how to write its newer form in the older.
_CHANGES: dict[str, tuple[int, Callable[[_Lowerer, Node], Node] | None]] = {
    "DequantizeLinear": (13, _Lowerer.quantisation),
    "DFT": (20, _Lowerer.dft),
    "GridSample": (20, _Lowerer.grid_sample),
    "GroupNormalization": (21, _Lowerer.refuse),
    "Hardmax": (13, _Lowerer.softmax),
    "LogSoftmax": (13, _Lowerer.softmax),
    "Mod": (28, _Lowerer.mod),
    "QuantizeLinear": (13, _Lowerer.quantisation),
    "Reshape": (14, _Lowerer.reshape),
    "Resize": (13, _Lowerer.resize),
    "RoiAlign": (16, _Lowerer.roi_align),
    "Scan": (9, _Lowerer.refuse),
    "ScatterElements": (11, _Lowerer.scatter),
    "Softmax": (13, _Lowerer.softmax),
    "Split": (18, _Lowerer.split),
}
