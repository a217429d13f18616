"""A `Graph` as an ONNX model, and back. So too the bodies of If, Loop and Scan."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from halfstep.errors import ModelError
from halfstep.ir.default_inputs import overridable
from halfstep.ir.graph import OPSET, Graph, Header, Node, TensorSpec
from halfstep.ir.limits import check_node_count, check_tensor_size
from halfstep.ir.onnx.definitions import PLUGIN_DOMAIN, TENSORRT_PLUGINS, define
from halfstep.ir.onnx.nodes import node_from_proto, node_to_proto, standard_domain
from halfstep.ir.onnx.stored import StoredModel, all_nodes, split_proto
from halfstep.ir.plugins import given_plugins
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.ir.structure import name_nodes, sort_nodes
from halfstep.ir.tensors import numpy_type, onnx_type, to_array, to_dense, to_levels, to_raw

_NODE_METADATA_IR_VERSION = 10
_DEFAULTS_IR_VERSION = 4
"""Before it, every initializer had to be listed as an input."""
_OWN_KEYS = "halfstep."
_ANONYMOUS_DIMENSIONS = ("", "?", "-1", "None", "none", "*")


def from_proto(model: onnx.ModelProto, folder: str | os.PathLike[str] | None = None) -> Graph:
    """The model as it is, but with its functions inlined and its nodes named and sorted. `folder` has external data."""
    return from_stored(split_proto(model, folder))


def to_proto(graph: Graph) -> onnx.ModelProto:
    return _model(graph, apart=())


def from_stored(stored: StoredModel) -> Graph:
    model = stored.proto
    if any(function.name not in TENSORRT_PLUGINS for function in model.functions):
        from halfstep.ir.onnx.functions import inline_functions

        model = inline_functions(model)
    domains = [_domain(node) for node in all_nodes(model.graph.node)]
    check_node_count(len(domains))
    constants = _read_constants(model.graph, stored.raw)
    inputs = {value.name: _read_input(value) for value in model.graph.input if value.name not in constants}
    outputs = {value.name: declared_spec(value) for value in model.graph.output}
    nodes = name_nodes([node_from_proto(node, given_plugins()) for node in model.graph.node])
    order = sort_nodes(nodes, {*inputs, *constants}, outputs)
    opsets = _opsets(model, domains)
    listed = model.graph.input if stored.proto.ir_version >= _DEFAULTS_IR_VERSION else ()
    defaults = {value.name: _read_default(value, constants[value.name]) for value in listed if value.name in constants}
    header = replace(
        _read_header(stored.proto),
        opset=opsets[""],
        operators=tuple(sorted({node.op_type for node in all_nodes(model.graph.node)})),
        inputs_with_defaults=tuple(defaults),
    )
    ends = tuple(inputs.values()), tuple(outputs.values())
    return Graph(order, *ends, constants, opsets, tuple(defaults.values()), header)


def to_stored(graph: Graph, apart: Collection[str]) -> StoredModel:
    """The constants named in `apart` are kept out of the message, and are not copied."""
    return StoredModel(_model(graph, apart), {name: to_raw(graph.constants[name]) for name in apart})


def to_file_form(graph: Graph) -> StoredModel:
    """With what only a file needs: the header, and the inputs that have defaults."""
    stored = to_stored(graph, {name for name, value in graph.constants.items() if value.dtype != object})
    model, header = stored.proto, graph.header
    model.graph.input.extend(map(_write_spec, overridable(graph)))
    helper.set_model_props(model, dict(header.properties))
    for message, fields in (
        (model, {"doc_string": header.doc_string, "domain": header.domain, "model_version": header.model_version}),
        (model.graph, {"name": header.graph_name, "doc_string": header.graph_doc_string}),
    ):
        for name, value in fields.items():
            if value:
                setattr(message, name, value)
    return stored


def untyped(name: str) -> TensorSpec:
    """An output whose type the runtime is left to work out."""
    return TensorSpec(name, np.dtype(object), None, onnx_type=b"")


def inner_nodes(node: Node) -> Iterator[onnx.NodeProto]:
    """The nodes of a node's bodies, at any depth."""
    for body in node.bodies.values():
        yield from all_nodes(body.node)


def with_bodies_rewritten(
    node: Node, rewrite: Callable[[onnx.GraphProto], Iterable[Node] | None], opsets: Mapping[str, int]
) -> Node:
    """`rewrite` gives a body's new nodes, or None to leave it alone. Deeper bodies are its own business."""
    changed = {}
    for key, body in node.bodies.items():
        if (nodes := rewrite(body)) is not None:
            changed[key] = copy = onnx.GraphProto()
            copy.CopyFrom(body)
            copy.ClearField("node")
            copy.node.extend(node_to_proto(each, opsets) for each in nodes)
    return node.with_attributes(**changed) if changed else node


def body_graph(owner: Node, body: onnx.GraphProto, opsets: Mapping[str, int]) -> Graph:
    """The body also reads the owner's captures. Its inputs have no types, as runtimes do not hold them to any."""
    constants = _read_constants(body, {})
    inputs = [value.name for value in body.input if value.name not in constants]
    outputs = [value.name for value in body.output]
    nodes = name_nodes([node_from_proto(node, owner.plugins) for node in body.node])
    captures = set(owner.captures).difference(*(node.outputs for node in nodes))
    order = sort_nodes(nodes, {*captures, *inputs, *constants}, outputs)
    return Graph(order, tuple(map(untyped, inputs)), tuple(map(untyped, outputs)), constants, opsets)


def _read_constants(graph: onnx.GraphProto, raw: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    levels = {name for node in graph.node if node.op_type == DEQUANTIZE for name in node.input[:1]}
    dense = {
        tensor.name: (to_levels if tensor.name in levels else to_array)(tensor, raw.get(tensor.name))
        for tensor in graph.initializer
    }
    return dense | {sparse.values.name: to_dense(sparse) for sparse in graph.sparse_initializer}


def _domain(node: onnx.NodeProto) -> str:
    return PLUGIN_DOMAIN if node.op_type in TENSORRT_PLUGINS else standard_domain(node.domain)


def _opsets(model: onnx.ModelProto, used: Collection[str]) -> dict[str, int]:
    declared = {standard_domain(entry.domain): entry.version for entry in model.opset_import}
    if "" not in declared and "" in used and model.ir_version >= 3:
        raise ModelError("The model does not say which opset it uses. Export it again.")
    opsets = {"": declared.get("", 1 if "" in used else OPSET)} | {domain: declared.get(domain, 1) for domain in used}
    if not all(0 < version < 1000 for version in opsets.values()):
        raise ModelError(f"The model's opsets, {opsets}, do not exist. Export it again.")
    return opsets


def _read_header(model: onnx.ModelProto) -> Header:
    def text(value: str | bytes) -> str:
        """Protobuf gives bytes for a string that is not UTF-8, and refuses to write them."""
        return value if isinstance(value, str) else value.decode(errors="replace")

    properties = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    return Header(
        properties={key: value for key, value in properties.items() if not key.startswith(_OWN_KEYS)},
        doc_string=text(model.doc_string),
        domain=text(model.domain),
        model_version=model.model_version,
        graph_name=text(model.graph.name),
        graph_doc_string=text(model.graph.doc_string),
    )


def _read_default(value: onnx.ValueInfoProto, default: np.ndarray) -> TensorSpec:
    """Tools that edit weights often leave their declarations as they were, and then the value is right."""
    shape = declared_spec(value).shape
    fits = shape is not None and len(shape) == default.ndim
    if not fits or any(
        isinstance(said, int) and said != size for said, size in zip(shape or (), default.shape, strict=True)
    ):
        shape = default.shape
    return TensorSpec(value.name, default.dtype, shape)


def _read_input(value: onnx.ValueInfoProto) -> TensorSpec:
    spec = declared_spec(value)
    if spec.onnx_type == b"":
        raise ModelError(f"Input {value.name!r} has no type. Export the model again.")
    check_tensor_size(spec.name, spec.dtype, [size if isinstance(size, int) else 1 for size in spec.shape or ()])
    return spec


def declared_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        return TensorSpec(value.name, np.dtype(object), None, onnx_type=value.type.SerializeToString())
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return untyped(value.name)
    shape = tuple(_read_dimension(dimension, value.name, axis) for axis, dimension in enumerate(tensor.shape.dim))
    return TensorSpec(value.name, numpy_type(tensor.elem_type), shape if tensor.HasField("shape") else None)


def free_dimension(tensor: str, axis: int) -> str:
    """The name of a free dimension that is tied to no other."""
    return f"{tensor}_dim{axis}"


def with_dimensions_untied(graph: Graph) -> Graph:
    """Each free dimension of the inputs gets a name of its own."""

    def untied(spec: TensorSpec) -> TensorSpec:
        axes = enumerate(spec.shape or ())
        shape = tuple(size if isinstance(size, int) else free_dimension(spec.name, axis) for axis, size in axes)
        return replace(spec, shape=spec.shape and shape)

    return replace(graph, inputs=tuple(map(untied, graph.inputs)))


def _read_dimension(dimension: onnx.TensorShapeProto.Dimension, tensor: str, axis: int) -> int | str:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return free_dimension(tensor, axis) if dimension.dim_param in _ANONYMOUS_DIMENSIONS else str(dimension.dim_param)


def _write_spec(spec: TensorSpec) -> onnx.ValueInfoProto:
    if spec.onnx_type is None:
        return helper.make_tensor_value_info(spec.name, onnx_type(spec.dtype), spec.shape)
    return onnx.ValueInfoProto(
        name=spec.name, type=onnx.TypeProto.FromString(spec.onnx_type) if spec.onnx_type else None
    )


def _model(graph: Graph, apart: Collection[str]) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.graph.name = "main"
    model.graph.node.extend(node_to_proto(node, graph.opsets) for node in graph.nodes)
    model.graph.input.extend(map(_write_spec, graph.inputs))
    model.graph.output.extend(map(_write_spec, graph.outputs))
    for name, value in graph.constants.items():
        if name in apart:
            model.graph.initializer.add(name=name, data_type=onnx_type(value.dtype), dims=value.shape)
        else:
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(value), name))
    model.functions.extend(define(all_nodes(model.graph.node), graph.opsets.get("", OPSET)))
    opsets = {**graph.opsets, **{function.domain: 1 for function in model.functions}}
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
    model.ir_version = _ir_version(opsets)
    return model


def _ir_version(opsets: Mapping[str, int]) -> int:
    """The lowest that fits: ONNX Runtime refuses the newest, which onnx writes by default."""
    fitting = (row[1] for row in helper.VERSION_TABLE if row[2] >= opsets.get("", 1))
    return max(_NODE_METADATA_IR_VERSION, next(fitting, onnx.IR_VERSION))
