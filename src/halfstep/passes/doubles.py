"""Mend an FP32 model in which tracing left a few FP64 tensors."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx import deformable
from halfstep.passes.editor import Editor

_DOUBLE, _FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype")


def narrow_stray_doubles(graph: Graph) -> Graph:
    """Where FP64 meets FP32 in a node that needs them alike, FP64 was never meant, and all of it becomes FP32.

    A model that takes FP64, or that keeps the two apart with casts, is left alone.
    """
    if any(spec.dtype == np.float64 for spec in graph.inputs) or not _mentions_doubles(graph):
        return graph
    editor = Editor(graph)
    editor.apply(lambda editor, node: None)
    if not any(_mixes_floats(editor, node) for node in graph.nodes):
        return graph
    nodes = tuple(
        replace(node, attributes={key: _narrowed(value, key) for key, value in node.attributes.items()})
        for node in graph.nodes
    )
    outputs = tuple(
        replace(spec, dtype=np.dtype(np.float32)) if spec.dtype == np.float64 else spec for spec in graph.outputs
    )
    constants = {name: _narrowed(value) for name, value in graph.constants.items()}
    return replace(graph, nodes=nodes, outputs=outputs, constants=constants)


def _is_double(value: Any, key: str = "") -> bool:
    return value.dtype == np.float64 if isinstance(value, np.ndarray) else key in _TYPE_ATTRIBUTES and value == _DOUBLE


def _narrowed(value: Any, key: str = "") -> Any:
    if not _is_double(value, key):
        return value
    with np.errstate(over="ignore"):
        return value.astype(np.float32) if isinstance(value, np.ndarray) else _FLOAT


def _mentions_doubles(graph: Graph) -> bool:
    attributes = (_is_double(value, key) for node in graph.nodes for key, value in node.attributes.items())
    return any(map(_is_double, graph.constants.values())) or any(attributes)


def _mixes_floats(editor: Editor, node: Node) -> bool:
    """ONNX lets a GridSample's two inputs differ, and ONNX Runtime does not."""
    names = {dtype.name for name in node.inputs if (dtype := editor.dtype(name)) is not None}
    return names >= {"float32", "float64"} and (node.op in ("GridSample", deformable.OP) or not editor.learn(node))
