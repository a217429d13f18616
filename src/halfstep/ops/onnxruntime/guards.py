"""Rewrites a graph so that ONNX Runtime fails cleanly, or not at all, where it would end the process or err."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from numpy.typing import DTypeLike

from halfstep.errors import ModelError
from halfstep.ir.graph import Attribute, Graph, Node
from halfstep.ir.onnx.nodes import describe
from halfstep.ir.onnx.proto import body_graph, with_bodies_rewritten
from halfstep.ir.writer import GraphWriter
from halfstep.ops.onnxruntime.known_faults import fragile_inputs
from halfstep.ops.shapes import Walk

_GUARD = "halfstep_guard"
_POOLS = ("AveragePool", "MaxPool")
_DIVISIONS = ("Div", "Mod")
_WHERE_OPSET = 9
_INVALID_SIZE = -2


def guarded(graph: Graph) -> tuple[Graph, bool]:
    """The safe graph, and whether ONNX Runtime's blocked layout for images is safe for it.

    A fragile input that may be empty first passes a tripwire: a Reshape that fails on it and copies nothing.
    """
    guard = _Guard(graph)
    nodes = guard.rewrite(graph, Walk(graph, {}))
    return replace(graph, nodes=nodes), guard.block_channels


def is_tripped(error: Exception) -> bool:
    return _GUARD in str(error)


def _may_need_guard(node: Node) -> bool:
    return node.op in (*_POOLS, *_DIVISIONS, "LpPool", "Resize") or bool(fragile_inputs(node) or node.bodies)


class _Guard:
    def __init__(self, graph: Graph) -> None:
        self.block_channels = True
        self._opset = graph.opsets[""]
        self._writer = GraphWriter(graph)

    def rewrite(self, graph: Graph, known: Walk) -> tuple[Node, ...]:
        last = max((at for at, node in enumerate(graph.nodes) if _may_need_guard(node)), default=-1)
        with self._writer.scope() as nodes:
            for node in graph.nodes[: last + 1]:
                known.visit_if_valid(node)
                self.block_channels &= _suits_blocked_layout(node, known)
                node = with_bodies_rewritten(node, partial(self._guarded_body, node, known), graph.opsets)
                node = _with_dilated_padding(self._with_tripwires(node, known), known)
                is_division = node.op in _DIVISIONS and not node.domain and len(node.inputs) == 2
                self._writer.keep(self._without_overflow(node, known) if is_division else node)
        return (*nodes, *graph.nodes[last + 1 :])

    def _guarded_body(self, owner: Node, outer: Walk, body: onnx.GraphProto) -> tuple[Node, ...] | None:
        graph = body_graph(owner, body, outer.opsets)
        known, captures = Walk(graph, {}), set(owner.captures) - graph.tensor_names
        known.types |= {name: outer.types[name] for name in captures if name in outer.types}
        known.values |= {name: outer.values[name] for name in captures if name in outer.values}
        nodes = self.rewrite(graph, known)
        return None if nodes == graph.nodes else nodes

    def _with_tripwires(self, node: Node, known: Walk) -> Node:
        inputs = list(node.inputs)
        for at in fragile_inputs(node):
            if (shape := known.shape(inputs[at])) is None or not all(shape):
                inputs[at] = self._tripwire(inputs[at])
        return node if tuple(inputs) == node.inputs else replace(node, inputs=tuple(inputs))

    def _tripwire(self, tensor: str) -> str:
        sizes, invalid = self._add("Shape", tensor), self._constant(_INVALID_SIZE, np.int64)
        is_zero = self._add("Equal", sizes, self._constant(0, np.int64))
        if self._opset >= _WHERE_OPSET:
            return self._add("Reshape", tensor, self._add("Where", is_zero, invalid, sizes))
        changes = self._add("Mul", self._add("Cast", is_zero, to=onnx.TensorProto.INT64), invalid)
        return self._add("Reshape", tensor, self._add("Add", sizes, changes))

    def _without_overflow(self, node: Node, known: Walk) -> Node:
        """x86 traps when the least integer is divided by -1."""
        dividend, divisor = node.inputs
        dtype = next((known.types[name].dtype for name in node.inputs if name in known.types), None)
        is_safe = divisor in known.values and not (known.values[divisor] == -1).any()
        if dtype is None or dtype not in (np.int32, np.int64) or is_safe or self._opset < _WHERE_OPSET:
            return node
        is_negation = self._add("Equal", divisor, self._constant(-1, dtype))
        if node.op == "Div":
            dividend = self._add("Where", is_negation, self._add("Neg", dividend), dividend)
        return replace(node, inputs=(dividend, self._add("Where", is_negation, self._constant(1, dtype), divisor)))

    def _constant(self, value: int, dtype: DTypeLike) -> str:
        return self._add("Constant", value=np.array(value, dtype))

    def _add(self, op: str, *inputs: str, **attributes: Attribute) -> str:
        return self._writer.insert(op, _GUARD, *inputs, **attributes)


def _with_dilated_padding(node: Node, known: Walk) -> Node:
    """ONNX Runtime finds a pool's SAME padding without its dilation."""
    mode, dilations = node.attributes.get("auto_pad", ""), node.attributes.get("dilations", ())
    if node.op not in (*_POOLS, "LpPool") or not mode.startswith("SAME") or max(dilations, default=1) == 1:
        return node
    sizes = (known.shape(node.inputs[0]) or (None,) * (2 + len(dilations)))[2:]
    strides, totals = node.attributes.get("strides", (1,) * len(dilations)), []
    for size, kernel, stride, dilation in zip(sizes, node.attributes["kernel_shape"], strides, dilations, strict=True):
        if size is None and stride > 1:
            raise ModelError(
                f"Node {describe(node)} has auto_pad={mode}, a stride and a dilation, which ONNX Runtime pads wrongly "
                "where the image's size is free. Export the model with explicit pads, or with a fixed size."
            )
        totals.append(max((kernel - 1) * dilation - ((size or 1) - 1) % stride, 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = (*less, *more) if mode == "SAME_UPPER" else (*more, *less)
    return node.with_attributes(auto_pad="NOTSET", pads=pads, ceil_mode=0)


def _suits_blocked_layout(node: Node, known: Walk) -> bool:
    """In the blocked layout, a pool with an empty result divides by zero, and a Resize ignores two attributes."""
    if node.op == "Resize":
        return "axes" not in node.attributes and node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return node.op not in _POOLS or ((shape := known.shape(node.outputs[0])) is not None and all(shape[2:]))
