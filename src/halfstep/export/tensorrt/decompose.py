"""Fused operators in the plain ones that every TensorRT 8 reads."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.ir.graph import Graph, Header, Node
from halfstep.ir.tensors import onnx_type
from halfstep.passes.editor import Editor, Steps

_LAYER_NORM_OPSET = 17


def decompose(graph: Graph) -> tuple[Graph, dict[Node, list[str]]]:
    """Also gives the names of the nodes that each fused one became. The last of them keeps its name."""
    parts: dict[Node, list[str]] = {}

    def rule(editor: Editor, node: Node) -> Sequence[Node] | None:
        if (dtype := editor.dtype(node.inputs[0]) if node.inputs else None) is None or any(node.outputs[1:]):
            return None
        steps = Steps(editor, node)
        if node.op == "Gelu":
            _gelu(steps, node, dtype)
        elif node.op == "HardSwish":
            _hard_swish(steps, node, dtype, graph.header)
        elif node.op == "LayerNormalization" and not _was_fused(node, graph.header) and (axes := _axes(editor, node)):
            _layer_norm(steps, node, dtype, axes)
        else:
            return None
        nodes = steps.finish()
        parts[node] = [each.name for each in nodes]
        return nodes

    editor = Editor(graph)
    editor.apply(rule)
    return editor.finish(), parts


def _was_fused(norm: Node, header: Header) -> bool:
    """In the user's model. Such a norm stays fused, as TensorRT then keeps its statistics in FP32."""
    if header.opset is None:
        return len(norm.user_names) == 1
    return header.opset >= _LAYER_NORM_OPSET and norm.op in header.operators


def _axes(editor: Editor, norm: Node) -> range | None:
    axis, rank = norm.attributes.get("axis", -1), editor.rank(norm.inputs[0])
    if rank is None:
        return range(axis, 0) if axis < 0 else None
    return range(axis % rank, rank)


def _gelu(steps: Steps, node: Node, dtype: np.dtype) -> None:
    def step(op: str, *operands: str | float) -> str:
        return steps.add(op, *(each if isinstance(each, str) else steps.constant(each, dtype) for each in operands))

    x = node.inputs[0]
    if node.attributes.get("approximate") == "tanh":
        cubic = step("Add", x, step("Mul", step("Pow", x, 3), 0.044715))
        gate = step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = step("Erf", step("Div", x, math.sqrt(2)))
    step("Mul", step("Mul", x, step("Add", gate, 1)), 0.5)


def _hard_swish(steps: Steps, node: Node, dtype: np.dtype, header: Header) -> None:
    x = node.inputs[0]
    if "Clip" in header.operators and {"HardSigmoid", "HardSwish"}.isdisjoint(header.operators):
        zero, three, six = (steps.constant(each, dtype) for each in (0, 3, 6))
        gate = steps.add("Clip", steps.add("Add", x, three), zero, six)
        steps.add("Mul", steps.add("Mul", x, gate), steps.constant(1 / 6, dtype))
    else:
        steps.add("Mul", x, steps.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _layer_norm(steps: Steps, node: Node, dtype: np.dtype, axes: range) -> None:
    """As PyTorch writes it before opset 17. The squares of half-precision values are taken in FP32."""
    x, scale, bias = (*node.inputs, "")[:3]
    wide = np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    if wide != dtype:
        x = steps.add("Cast", x, to=onnx_type(wide))
    along = steps.integers(*axes)
    centred = steps.add("Sub", x, steps.add("ReduceMean", x, along))
    variance = steps.add("ReduceMean", steps.add("Pow", centred, steps.constant(2, wide)), along)
    guarded = steps.add("Add", variance, steps.constant(node.attributes.get("epsilon", 1e-5), wide))
    normalised = steps.add("Div", centred, steps.add("Sqrt", guarded))
    if wide != dtype:
        normalised = steps.add("Cast", normalised, to=onnx_type(dtype))
    scaled = steps.add("Mul", normalised, scale)
    if bias:
        steps.add("Add", scaled, bias)
