"""The opset of an export: the user's own, but at most the newest that TensorRT 8 reads, unless a node needs more."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from halfstep.errors import DataError, ModelError
from halfstep.export.tensorrt.downgrade import at_opset
from halfstep.ir.graph import Graph, Node, Shape, TensorSpec
from halfstep.ir.onnx.definitions import leave_to_tensorrt
from halfstep.ir.onnx.proto import free_dimension, to_file_form
from halfstep.ir.onnx.stored import StoredModel, all_nodes
from halfstep.ops.onnxruntime.session import Session
from halfstep.ops.shapes import declared_shapes, default_shapes, infer
from halfstep.ops.types import TensorType
from halfstep.runtime.synthetic_inputs import guessed_feeds

OLD_OPSET = 17
_OLDEST_OPSET = 7
_USUAL_OPSET = 13
"""For an engine that does not record its model's. Every TensorRT 8 reads it."""
_MOST_CHECKED_ELEMENTS = 4096
_OLDEST_IR_VERSION = 4
"""The first in which a weight need not be an input."""


def valid_at_oldest_opset(graph: Graph, name: str) -> tuple[Graph, list[Node]]:
    """A graph that passes ONNX's full checker, and the nodes that keep it above `OLD_OPSET`."""
    own, shapes = graph.opsets[""], declared_shapes(graph)
    wanted = min(max(graph.header.opset or _USUAL_OPSET, _OLDEST_OPSET), OLD_OPSET, own)
    too_new: list[Node] = []
    problem = None
    for opset in range(wanted, own + 1):
        older, obstacles = at_opset(graph, opset, shapes)
        if (opset == own or not obstacles) and not (problem := _checker_problem(older)):
            return older, too_new
        too_new = obstacles if opset == OLD_OPSET else too_new
    raise ModelError(
        f"{name} cannot be exported, as ONNX's checker would refuse it: {problem} "
        "Make the original model pass `onnx.checker.check_model(model, full_check=True)`, and build it again."
    )


def with_ranks(graph: Graph, tuned: Mapping[str, Shape]) -> Graph:
    """The checker wants the rank of every input and output. An unknown one is as it is at the tuned shapes."""
    if all(spec.shape is not None or spec.onnx_type for spec in graph.inputs + graph.outputs):
        return graph
    shapes = default_shapes(graph, tuned)
    if unknown := [spec.name for spec in graph.inputs if spec.name not in shapes and spec.dtype != object]:
        raise ModelError(
            f"The model does not say what rank the input {unknown[0]!r} has, which ONNX's checker and TensorRT need. "
            "Build it with --shapes, and export that engine."
        )
    types = infer(graph, shapes).types
    if unranked := [spec.name for spec in graph.outputs if spec.shape is None and spec.name not in types]:
        types |= _types_in_a_run(graph, shapes, unranked)

    def ranked(spec: TensorSpec) -> TensorSpec:
        if spec.shape is not None or spec.name not in types:
            return spec
        dtype, sizes = types[spec.name]
        shape = tuple(free_dimension(spec.name, axis) for axis in range(len(sizes)))
        return replace(spec, dtype=dtype, shape=shape, onnx_type=None)

    return replace(graph, inputs=tuple(map(ranked, graph.inputs)), outputs=tuple(map(ranked, graph.outputs)))


def _types_in_a_run(graph: Graph, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> dict[str, TensorType]:
    """Empty if the model fails on synthetic inputs."""
    with suppress(DataError, ModelError):
        session = Session(graph, outputs, threads=1, optimize=False)
        for feed in guessed_feeds(graph, shapes, seed=0):
            with suppress(DataError):
                results = session.run(feed).items()
                return {
                    name: TensorType(value.dtype, value.shape)
                    for name, value in results
                    if isinstance(value, np.ndarray)
                }
    return {}


def plain_model(graph: Graph) -> StoredModel:
    """With none of an engine's metadata, and with TensorRT's plugins left to it."""
    stored = to_file_form(replace(graph, nodes=tuple(replace(node, origins=None) for node in graph.nodes)))
    model = stored.proto
    model.ClearField("functions")
    leave_to_tensorrt(all_nodes(model.graph.node))
    domains = {"", *(node.domain for node in all_nodes(model.graph.node))}
    imports = [entry for entry in model.opset_import if entry.domain in domains]
    model.ClearField("opset_import")
    model.opset_import.extend(imports)
    model.ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR_VERSION)
    return stored


def _checker_problem(graph: Graph) -> str | None:
    """Large weights are checked as inputs of their type and shape, which spares two copies of them."""
    large = {name: value for name, value in graph.constants.items() if value.size > _MOST_CHECKED_ELEMENTS}
    inputs = (*graph.inputs, *(TensorSpec(name, value.dtype, value.shape) for name, value in large.items()))
    constants = {name: value for name, value in graph.constants.items() if name not in large}
    model, raw = plain_model(replace(graph, inputs=inputs, constants=constants))
    for tensor in model.graph.initializer:
        if tensor.name in raw:
            tensor.raw_data = raw[tensor.name].tobytes()
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return f"{str(error).strip().splitlines()[0].rstrip('. ')}."
    return None
