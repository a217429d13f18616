"""Refuse nodes that nothing can run, and correct the types and shapes that an exporter got wrong."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from halfstep.errors import ModelError
from halfstep.ir.graph import Attribute, Graph, Node, TensorSpec
from halfstep.ir.onnx import deformable
from halfstep.ir.onnx.definitions import TENSORRT_PLUGINS
from halfstep.ir.onnx.nodes import describe, schema_of, standard_domain
from halfstep.ir.onnx.proto import free_dimension, inner_nodes
from halfstep.ir.plugins import is_standard, operator_name
from halfstep.ir.structure import downstream
from halfstep.ops.onnxruntime.session import known_operators
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import Walk
from halfstep.ops.types import PartialType
from halfstep.passes.editor import Editor
from halfstep.passes.trt_quantisers import is_trt_quantiser

_KINDS = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": np.ndarray, "GRAPH": onnx.GraphProto}
_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_DOUBLE, _FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype")


def check_operators(graph: Graph) -> None:
    for node in graph.nodes:
        if is_trt_quantiser(node) or (node.plugins and node.plugins.may_serve(node.domain, node.op)):
            continue
        if schema := schema_of(node, graph.opsets):
            declared: dict[str, Any] = schema.attributes
            required = [name for name, attribute in declared.items() if attribute.required]
            if missing := [name for name in required if name not in node.attributes]:
                raise _invalid(node, f"lacks the attribute {missing[0]!r}")
            for key in node.attributes.keys() & declared.keys():
                if not _is_of_kind(node.attributes[key], declared[key].type.name):
                    raise _invalid(node, f"has the wrong kind of value for the attribute {key!r}")
            if not schema.min_input <= len(node.inputs) <= schema.max_input:
                raise _invalid(node, f"cannot take {len(node.inputs)} inputs")
            if not schema.min_output <= len(node.outputs) <= schema.max_output:
                raise _invalid(node, f"cannot give {len(node.outputs)} outputs")
        elif node.op not in TENSORRT_PLUGINS and (node.domain, node.op) not in known_operators():
            raise ModelError(
                f"Nothing can run node {describe(node)}: neither Halfstep nor ONNX Runtime has that operator. "
                f"Give a plugin for {operator_name(node.domain, node.op)} with --plugin or plugins=, "
                "cut the model before it with --outputs, or export the model with standard ONNX operators in its place."
            )


def check_plugins_given(graph: Graph, name: str) -> None:
    """For an engine, whose operators were all known when it was built."""
    nodes = [each for node in graph.nodes for each in (node, *_inner(node))]
    unknown = [node for node in nodes if not (op_of(node).name or is_standard(node.domain, node.op))]
    missing = [node for node in unknown if not _is_in_library(node) and (node.domain, node.op) not in known_operators()]
    if names := list(dict.fromkeys(operator_name(node.domain, node.op) for node in missing)):
        raise ModelError(
            f"{name} needs a plugin for {', '.join(names)}, first at node {missing[0].name!r}. "
            "Give the Python function or operator library that it was built with, by --plugin or plugins=."
        )


def _inner(owner: Node) -> list[Node]:
    """With only what tells their operators."""
    return [
        Node(each.op_type, each.name, (), (), domain=standard_domain(each.domain), plugins=owner.plugins)
        for each in inner_nodes(owner)
    ]


def _is_in_library(node: Node) -> bool:
    """Only ONNX Runtime can tell for sure, as it opens the node's session."""
    return bool(node.plugins and node.plugins.libraries)


def _is_of_kind(value: object, kind: str) -> bool:
    if kind.endswith("S"):
        return isinstance(value, tuple) and all(_is_of_kind(item, kind[:-1]) for item in value)
    return isinstance(value, _KINDS.get(kind, object))


def _invalid(node: Node, problem: str) -> ModelError:
    return ModelError(f"Node {describe(node)} is not valid: it {problem}. Export the model again.")


def with_true_outputs(graph: Graph, known: Walk) -> Graph:
    """A declared size becomes free if inference finds another, or if it depends on the data."""
    sized_by_data = (name for node in graph.nodes if node.op in _SIZED_BY_DATA for name in node.outputs)
    varying = downstream(graph.nodes, sized_by_data)
    outputs = (_true_output(spec, known.types.get(spec.name), spec.name in varying) for spec in graph.outputs)
    return replace(graph, outputs=tuple(outputs))


def _true_output(spec: TensorSpec, found: PartialType | None, varies: bool) -> TensorSpec:
    if spec.onnx_type or (spec.onnx_type is not None and found is None):
        return spec
    dtype, inferred = found or (spec.dtype, None)
    if inferred is None:
        if spec.shape is None:
            return TensorSpec(spec.name, dtype, None)
        inferred = (None,) * len(spec.shape)
    declared = spec.shape if spec.shape is not None and len(spec.shape) == len(inferred) else (None,) * len(inferred)
    shape: list[int | str] = []
    for axis, (size, said) in enumerate(zip(inferred, declared, strict=True)):
        free = free_dimension(spec.name, axis)
        if isinstance(said, int):
            shape.append(said if size == said or (size is None and not varies) else free)
        else:
            shape.append((said or free) if size is None else size)
    return TensorSpec(spec.name, dtype, tuple(shape))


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
    constants = {name: _as_float32(value) if _is_double(value) else value for name, value in graph.constants.items()}
    return replace(graph, nodes=nodes, outputs=outputs, constants=constants)


def _is_double(value: Attribute, key: str = "") -> bool:
    return value.dtype == np.float64 if isinstance(value, np.ndarray) else key in _TYPE_ATTRIBUTES and value == _DOUBLE


def _narrowed(value: Attribute, key: str) -> Attribute:
    if not _is_double(value, key):
        return value
    return _as_float32(value) if isinstance(value, np.ndarray) else _FLOAT


def _as_float32(value: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return value.astype(np.float32)


def _mentions_doubles(graph: Graph) -> bool:
    attributes = (_is_double(value, key) for node in graph.nodes for key, value in node.attributes.items())
    return any(map(_is_double, graph.constants.values())) or any(attributes)


def _mixes_floats(editor: Editor, node: Node) -> bool:
    """ONNX lets a GridSample's two inputs differ, and ONNX Runtime does not."""
    names = {dtype.name for name in node.inputs if (dtype := editor.dtype(name)) is not None}
    return names >= {"float32", "float64"} and (node.op in ("GridSample", deformable.OP) or not editor.learn(node))
