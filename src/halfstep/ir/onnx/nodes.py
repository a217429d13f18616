"""One node as a `NodeProto`, and back."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from halfstep.errors import ModelError
from halfstep.ir.graph import Attribute, Node
from halfstep.ir.onnx import bounded
from halfstep.ir.onnx.definitions import PLUGIN_DOMAIN, TENSORRT_PLUGINS, settings_of
from halfstep.ir.onnx.stored import all_nodes, subgraphs
from halfstep.ir.plugins import Plugins
from halfstep.ir.tensors import to_array, to_dense

_LISTS = (AttributeProto.FLOATS, AttributeProto.STRINGS, AttributeProto.TENSORS, AttributeProto.GRAPHS)
_ORIGINS_KEY = "halfstep.origins"


@lru_cache(maxsize=4096)
def find_schema(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def schema_of(node: Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    return find_schema(node.op, node.domain, opsets.get(node.domain, 1))


def describe(node: Node) -> str:
    """How a message names a node. One that lowering wrote goes by the model's operator."""
    if node.domain == bounded.DOMAIN and node.op in (bounded.NON_ZERO, bounded.NMS):
        return f"{node.name!r} ({node.op.removeprefix('Bounded')})"
    return f"{node.name!r} ({node.domain + '.' if node.domain else ''}{node.op})"


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def node_from_proto(proto: onnx.NodeProto, plugins: Plugins | None = None) -> Node:
    op, name, inputs, outputs = proto.op_type, proto.name, tuple(proto.input), tuple(proto.output)
    if not all(isinstance(text, str) for text in (op, name, proto.domain, *inputs, *outputs)):
        raise ModelError(f"Node {name!r} has a name that is not UTF-8, so the model is damaged. Export it again.")
    origins = next((_read_origins(entry.value) for entry in proto.metadata_props if entry.key == _ORIGINS_KEY), None)
    if op in TENSORRT_PLUGINS:
        return Node(op, name, _trimmed(inputs), outputs, settings_of(proto), PLUGIN_DOMAIN, origins=origins)
    attributes = {attribute.name: _read_attribute(attribute, name) for attribute in proto.attribute}
    captures = tuple(dict.fromkeys(name for graph in subgraphs(proto) for name in _outer_names(graph)))
    if plugins and not any(plugins.may_serve(each.domain, each.op_type) for each in all_nodes([proto])):
        plugins = None
    domain = standard_domain(proto.domain)
    return Node(op, name, _trimmed(inputs), outputs, attributes, domain, captures, origins, plugins)


def node_to_proto(node: Node, opsets: Mapping[str, int]) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op, name=node.name, input=node.inputs, output=node.outputs)
    if node.domain:
        proto.domain = node.domain
    if node.attributes:
        declared = _attribute_types(node.op, node.domain, opsets.get(node.domain, 1))
        proto.attribute.extend(
            _write_attribute(key, value, declared.get(key)) for key, value in node.attributes.items()
        )
    if node.origins is not None:
        proto.metadata_props.add(key=_ORIGINS_KEY, value=json.dumps(node.origins))
    return proto


def _trimmed(names: tuple[str, ...]) -> tuple[str, ...]:
    while len(names) > 2 and not names[-1]:  # Loop needs its first two, even when absent.
        names = names[:-1]
    return names


def _read_origins(text: str) -> tuple[str, ...] | None:
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, TypeError, RecursionError):
        return None


def _outer_names(graph: onnx.GraphProto) -> list[str]:
    own = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    read = [value.name for value in graph.output]
    for node in graph.node:
        own.update(node.output)
        read += node.input
        for inner in subgraphs(node):
            read += _outer_names(inner)
    return [name for name in read if name not in own]


def _read_attribute(attribute: AttributeProto, node: str) -> Attribute:
    if attribute.type == AttributeProto.UNDEFINED or attribute.ref_attr_name or not isinstance(attribute.name, str):
        raise ModelError(f"Attribute {attribute.name!r} of node {node!r} has no value. Export the model again.")
    value = helper.get_attribute_value(attribute)
    return tuple(map(_plain, value)) if isinstance(value, list) else _plain(value)


def _plain(value: Attribute | onnx.TensorProto | onnx.SparseTensorProto) -> Attribute:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, onnx.TensorProto):
        return to_array(value)
    return to_dense(value) if isinstance(value, onnx.SparseTensorProto) else value


@lru_cache(maxsize=4096)
def _attribute_types(op: str, domain: str, version: int) -> dict[str, AttributeProto.AttributeType]:
    schema: Any = find_schema(op, domain, version)
    return {name: attribute.type.value for name, attribute in schema.attributes.items()} if schema else {}


def _write_attribute(key: str, value: Attribute, declared: AttributeProto.AttributeType | None) -> AttributeProto:
    if key == "sparse_value":
        key, declared = "value", None
    if isinstance(value, tuple | list):
        if declared == AttributeProto.FLOATS and all(isinstance(item, int) for item in value):
            value = [float(item) for item in value]
        empty_type = None if value else declared if declared in _LISTS else AttributeProto.INTS
        return helper.make_attribute(key, [_stored(item) for item in value], attr_type=empty_type)
    if declared == AttributeProto.FLOAT and isinstance(value, int):
        value = float(value)
    return helper.make_attribute(key, _stored(value))


def _stored(value: Attribute) -> Attribute | onnx.TensorProto:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
