"""The exported model, and the trtexec line that builds it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnx import helper

from halfstep.errors import OutputError
from halfstep.files import atomic_write
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.onnx import deformable
from halfstep.ir.onnx.proto import to_file_form
from halfstep.ir.onnx.stored import StoredModel, all_nodes
from halfstep.ir.onnx.wire import write_model
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import default_shapes
from halfstep.quantize.formats.table import FORMATS
from halfstep.quantize.plan import Plan

_OLDEST_IR_VERSION = 4
"""The first in which a weight need not be an input."""
_MOST_BYTES = 2**31 - 2**24


def plain_model(graph: Graph) -> StoredModel:
    """With none of an engine's metadata, and with deformable attention left to TensorRT's plugin."""
    stored = to_file_form(replace(graph, nodes=tuple(replace(node, origins=None) for node in graph.nodes)))
    model = stored.proto
    model.ClearField("functions")
    for node in model.graph.node:
        if node.op_type == deformable.OP:
            identity = {"name": deformable.OP, "namespace": "", "version": "1"}
            node.attribute.extend(helper.make_attribute(key, value) for key, value in identity.items())
    domains = {"", *(node.domain for node in all_nodes(model.graph.node))}
    imports = [entry for entry in model.opset_import if entry.domain in domains]
    model.ClearField("opset_import")
    model.opset_import.extend(imports)
    model.ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR_VERSION)
    return stored


def write_plain_model(graph: Graph, path: str | os.PathLike[str]) -> None:
    if sum(value.nbytes for value in graph.constants.values()) > _MOST_BYTES:
        raise OutputError(f"Cannot write {path}: its float weights exceed the 2 GB of one ONNX file. Split the model.")
    with atomic_write(path) as file:
        write_model(file, *plain_model(graph))


def shape_flags(graph: Graph, tuned: Mapping[str, Shape]) -> Iterator[str]:
    """TensorRT needs limits, so a dimension that has none is held at the size that was tuned for."""
    usual = default_shapes(graph, tuned)
    free = [spec for spec in graph.inputs if spec.name in usual and spec.shape != usual[spec.name]]
    profiles: dict[str, list[Shape | None]] = {
        "minShapes": [spec.min_shape for spec in free],
        "optShapes": [None for _ in free],
        "maxShapes": [spec.max_shape for spec in free],
    }
    for flag, limits in profiles.items() if free else ():
        sizes = ("x".join(map(str, limit or usual[spec.name])) for spec, limit in zip(free, limits, strict=True))
        yield f"--{flag}=" + ",".join(f"{spec.name}:{size}" for spec, size in zip(free, sizes, strict=True))


def layer_precisions(graph: Graph, plan: Plan) -> dict[str, str]:
    """Of the convolutions and GEMMs, and of whatever the user set. TensorRT fuses the rest into those."""
    precisions = {}
    for node in graph.nodes:
        decision = plan.nodes.get(node.name)
        if decision and (op_of(node).has_weights or "layer pattern" in decision.reason):
            precision = FORMATS.get(decision.precision)
            if precision and precision.tensorrt_type:
                precisions[node.name] = precision.tensorrt_type
    return precisions


def with_parts(precisions: Mapping[str, str], parts: Mapping[Node, Sequence[str]]) -> dict[str, str]:
    """A decomposed node's parts have its precision. A norm's are FP32 beside FP16 layers, or its squares overflow."""
    extended = dict(precisions)
    for node, names in parts.items():
        if node.op == "LayerNormalization" and "fp16" in precisions.values():
            extended |= dict.fromkeys(names, "fp32")
        elif node.name in precisions:
            extended |= dict.fromkeys(names, precisions[node.name])
    return extended


def precision_flags(precisions: Mapping[str, str]) -> Iterator[str]:
    """A flag cannot hold a comma in a name, but its one wildcard can stand for it."""
    if not precisions:
        return
    yield from (f"--{name}" for name, each in FORMATS.items() if each.is_narrow and name in precisions.values())
    yield "--precisionConstraints=prefer"
    patterns = (f"{name.split(',')[0]}*{name.split(',')[-1]}" if "," in name else name for name in precisions)
    yield "--layerPrecisions=" + ",".join(map(":".join, zip(patterns, precisions.values(), strict=True)))
